"""Telling why one request waited, under each policy, from the record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.measuring.metrics.delays import PHASES
from harness.measuring.metrics.metrics import batch_end_ns, left_queue_ns, running_spans
from harness.measuring.metrics.runs import Run, ending, typical_run
from harness.measuring.records.result import PolicyInfo
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Grid, Sentence
from harness.report.text import joined, number, shorten
from harness.scheduling.request import NS_PER_MS, Outcome
from harness.system.errors import InputError
from harness.system.messages import counted

Release = Literal["full", "wait_limit", "arrival", "worker", "own_time"]
"""What let a held request's batch go. A record has no policy's reasons, so times tell it."""
_SAME_INSTANT_NS = NS_PER_MS
"""A measured batch leaves a little after the event that lets it go."""
_NAMED, _MOST_TOLD = 4, 12
_RELEASES: dict[Release, str] = {
    "full": "until its batch was full",
    "wait_limit": "until its batch's oldest request had waited max_wait_ms",
    "arrival": "until another request came",
    "worker": "and then had to wait for a worker again",
    "own_time": "until a time that the policy chose",
}


@dataclass(frozen=True)
class Story:
    """What happened to one request. Batches and requests go by their places in the trial."""

    policy: PolicyInfo
    run: Run
    request: int
    running: list[int]
    """The batches that held a worker when it came."""
    queued: int
    """The requests that already waited."""
    ahead: list[int]
    """The batches that started or resumed while it waited."""
    overtakers: list[int]
    """The requests in those that came later than it did."""
    release: Release | None
    """None where the policy never held it back from a free worker."""
    during_pauses: list[list[int]]
    """For each pause of its batch, the batches that had the worker."""


def stories(summary: Summary, request_id: str) -> list[Story]:
    """Tell a request's story under each policy at each load, in the run with the median p95."""
    found = [
        _story(policy, typical_run(runs), scenario.id.index(request_id))
        for number, scenario in enumerate(summary.result.scenarios)
        if request_id in scenario.id and (scenario.role == "load" or not summary.loads)
        for policy, runs in summary.runs_at(number)
    ]
    if found:
        return found
    runs = [run for each in summary.contenders for run in each.timed_runs if run.slowest]
    if not runs:
        raise InputError("--request: this result keeps no record of each request.")
    raise InputError(
        f"--request {request_id}: the result has no request with this ID. "
        f"Its first is {runs[0].scenario.id[0]}, and a slow one is "
        f"{runs[0].scenario.id[runs[0].slowest[0]]}."
    )


def _story(policy: PolicyInfo, run: Run, index: int) -> Story:
    trial, arrival_ns = run.trial, run.scenario.arrival_ns
    batches, own = trial.batches or [], trial.batch[index]
    spans = [
        (start_ns, stop_ns, number)
        for number, batch in enumerate(batches)
        if number != own
        for start_ns, stop_ns in running_spans(trial, batch)
    ]

    def started(since_ns: int, until_ns: int, worker: int | None = None) -> list[int]:
        within = [n for start_ns, _, n in sorted(spans) if since_ns <= start_ns < until_ns]
        return [n for n in dict.fromkeys(within) if worker in (None, batches[n].worker)]

    came_ns, left_ns, mine = arrival_ns[index], left_queue_ns(trial), trial.batch_of(index)
    ahead = started(came_ns, left_ns[index])
    return Story(
        policy,
        run,
        index,
        running=[number for start_ns, stop_ns, number in spans if start_ns < came_ns < stop_ns],
        queued=sum(earlier_ns >= came_ns for earlier_ns in left_ns[:index]),
        ahead=ahead,
        overtakers=[i for n in ahead for i in batches[n].members if arrival_ns[i] > came_ns],
        release=_release(policy, run, index, [stop_ns for _, stop_ns, _ in spans]),
        during_pauses=[started(p.start_ns, p.end_ns, mine.worker) for p in mine.real_pauses]
        if mine
        else [],
    )


def _release(policy: PolicyInfo, run: Run, index: int, stops_ns: Sequence[int]) -> Release | None:
    batch, arrival_ns = run.trial.batch_of(index), run.scenario.arrival_ns
    slack_ns = 1 if run.trial.clock == "virtual" else _SAME_INSTANT_NS
    held_ms = run.parts_ms(index)["waiting for company"] or 0
    if batch is None or held_ms * NS_PER_MS < slack_ns:
        return None

    def just_before(*times_ns: float) -> bool:
        return any(0 <= batch.dispatch_ns - time_ns < slack_ns for time_ns in times_ns)

    came_ns = [arrival_ns[member] for member in batch.members]
    if len(came_ns) == policy.max_batch and just_before(max(came_ns)):
        return "full"
    if policy.max_wait_ms and just_before(min(came_ns) + round(policy.max_wait_ms * NS_PER_MS)):
        return "wait_limit"
    if just_before(*stops_ns):
        return "worker"
    return "arrival" if just_before(*arrival_ns) else "own_time"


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
    yield Grid("Where its time went, ms", ("policy", "total", *PHASES), rows)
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
        "pauses": batch and len(batch.real_pauses),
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
    for pause, between in list(zip(batch.real_pauses, story.during_pauses, strict=True))[
        :_MOST_TOLD
    ]:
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
