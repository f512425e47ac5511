"""Why one request waited, told under each policy."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.analysis.delays import PARTS
from harness.analysis.metrics import batch_end_ns
from harness.analysis.runs import Run
from harness.analysis.story import Release, Story
from harness.core.request import NS_PER_MS, Outcome
from harness.core.words import counted
from harness.report.blocks import Block, Grid, Sentence
from harness.report.text import joined, number, shorten
from harness.report.words.advice import ending

_NAMED, _MOST_TOLD = 4, 12
_RELEASES: dict[Release, str] = {
    "full": "until its batch was full",
    "wait_limit": "until its batch's oldest request had waited max_wait_ms",
    "arrival": "until another request came",
    "worker": "and then had to wait for a worker again",
    "own_time": "until a time that the policy chose",
}


def story_blocks(stories: Sequence[Story], full: bool) -> Iterator[Block]:
    run, index = stories[0].run, stories[0].request
    basis = "Predicted" if run.trial.clock == "virtual" else "Measured"
    yield Sentence(
        f"Request {shorten(run.scenario.id[index], 40)}: class "
        f"{shorten(run.scenario.class_name[index], 40)}, {run.scenario.length[index]:,} tokens. "
        f"{basis}, in each policy's run with the median p95.",
        "note",
    )
    loads = len({story.run.trial.scenario for story in stories}) > 1
    names = [s.policy.label + f", {s.run.scenario.name}" * loads for s in stories]
    for name, story in list(zip(names, stories, strict=True))[: None if full else _MOST_TOLD]:
        yield Sentence(f"Under {name}", "heading")
        yield from map(Sentence, _tell(story))
    rows = [
        [name, *map(number, (s.run.took_ms(s.request), *s.run.parts_ms(s.request).values()))]
        for name, s in zip(names, stories, strict=True)
    ]
    yield Grid("Where its time went, ms", ("policy", "total", *PARTS), rows)
    if not full and len(stories) > _MOST_TOLD:
        yield Sentence(f"--full tells all {len(stories):,} stories.", "note")


def story_document(stories: Sequence[Story]) -> dict[str, Any]:
    first = stories[0]
    return {
        "format": 1,
        "request": first.run.scenario.id[first.request],
        "stories": list(map(_document, stories)),
    }


def _document(story: Story) -> dict[str, Any]:
    run, index = story.run, story.request
    batch = run.trial.batch_of(index)
    return {
        "policy": story.policy.spec,
        "scenario": run.scenario.name,
        "round": run.trial.round,
        "outcome": run.trial.outcome[index],
        "arrival_ms": run.scenario.arrival_ns[index] / NS_PER_MS,
        **time_spent(run, index),
        "batches_running": story.running,
        "batches_ahead": story.ahead,
        "overtaken_by": [run.scenario.id[other] for other in story.overtakers],
        "released_by": story.release,
        "batch": run.trial.batch[index],
        "members": batch and [run.scenario.id[member] for member in batch.members],
        "pauses": batch and len(batch.pauses),
        "note": batch and batch.note,
        "sentences": list(_tell(story)),
    }


def time_spent(run: Run, index: int) -> dict[str, float | None]:
    """A request's total and its parts, as `--json` has them."""
    parts = {f"{part.replace(' ', '_')}_ms": ms for part, ms in run.parts_ms(index).items()}
    return {"total_ms": run.took_ms(index), **parts}


def _tell(story: Story) -> Iterator[str]:
    run, index = story.run, story.request
    came = f"It came at {_ms(run.scenario.arrival_ns[index])}"
    if run.trial.batches is None:
        yield f"{came}. A client cannot see what the server did with it."
    else:
        busy = _batches(run, story.running) if story.running else "nothing"
        busy += " were" if len(story.running) > 1 else " was"
        yield f"{came}, when {busy} running and {counted(story.queued, 'request')} waited."
        yield from _waiting(story)
        yield from _running(story)
    outcome, took = run.trial.outcome[index], f"{number(run.took_ms(index))} ms"
    how = outcome if outcome is Outcome.COMPLETED else ending(outcome, run.trial.reason[index])
    yield f"Outcome: {how}, after {took}."


def _waiting(story: Story) -> Iterator[str]:
    run, later = story.run, story.overtakers
    if story.ahead:
        passed = f"{len(later):,} of their requests came after it: {_ids(run, later)}."
        yield (
            f"Ahead of it went {_batches(run, story.ahead)}. "
            f"{passed if later else 'No later request passed it.'}"
        )
    held_ms = run.parts_ms(story.request)["waiting for company"]
    if story.release or (held_ms and run.trial.batch[story.request] is None):
        until = _RELEASES[story.release] if story.release else "and never let it go"
        yield f"The policy held it for {number(held_ms)} ms while a worker was free, {until}."


def _running(story: Story) -> Iterator[str]:
    run, trial, place = story.run, story.run.trial, story.run.trial.batch[story.request]
    if (batch := trial.batch_of(story.request)) is None:
        return
    others = [member for member in batch.members if member != story.request]
    company = f"with request{'s' * (len(others) > 1)} {_ids(run, others)}" if others else "alone"
    shape = f"padded to {batch.width:,} tokens" if batch.width else "with no padding"
    yield (
        f"It ran {company} in batch #{place}, {shape}, from {_ms(batch.dispatch_ns)} to "
        f"{_ms(batch_end_ns(trial, batch))}."
    )
    for pause, between in list(zip(batch.pauses, story.during_pauses, strict=True))[:_MOST_TOLD]:
        why = f", for {_batches(run, between)}" if between else ""
        took = _ms(pause.end_ns - pause.start_ns)
        yield f"After layer {pause.layers_done} it paused for {took}{why}."
    if batch.note is not None:
        yield f"The batch's note: {batch.note}"


def _ms(ns: int) -> str:
    return f"{number(ns / NS_PER_MS)} ms"


def _listed(names: Sequence[str], total: int) -> str:
    more = [f"{total - len(names):,} more"] * (total > len(names))
    return joined([*names, *more])


def _ids(run: Run, requests: Sequence[int]) -> str:
    return _listed([shorten(run.scenario.id[i], 40) for i in requests[:_NAMED]], len(requests))


def _batches(run: Run, places: Sequence[int]) -> str:
    def name(place: int) -> str:
        members = (run.trial.batches or [])[place].members
        tokens = counted(sum(run.scenario.length[member] for member in members), "token")
        return f"#{place} ({_ids(run, members)}: {tokens})"

    named = _listed(list(map(name, places[:_NAMED])), len(places))
    return f"batch{'es' * (len(places) > 1)} {named}"
