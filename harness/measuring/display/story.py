"""Telling what became of a request, and why it waited: in the slowest's table, or at length."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from harness.measuring.metrics.delays import PHASES, largest_part
from harness.measuring.metrics.metrics import batch_end_ns, left_queue_ns
from harness.measuring.metrics.runs import Run, ending, typical_run
from harness.measuring.records.result import PolicyInfo
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Grid, RequestLink, Sentence
from harness.report.text import NOTHING, joined, number, shorten
from harness.scheduling.request import NS_PER_MS, Outcome
from harness.scheduling.trial import Pause
from harness.system.errors import InputError
from harness.system.messages import counted

_LONGEST_ID, _LONGEST_CLASS = 40, 28
_NAMED, _NAMED_IN_DETAILS, _MOST_TOLD = 3, 64, 12
_SAME_INSTANT_NS = NS_PER_MS
"""A measured batch leaves a little after the event that lets it go."""
_RELEASES = {
    "full": "until its batch was full",
    "wait_limit": "until its batch's oldest request had waited max_wait_ms",
    "arrival": "until another request came",
    "worker": "and then had to wait for a worker again",
    "own_time": "until a time that the policy chose",
    None: "and never let it go",
}


def _listed(places: Sequence[int], name: Callable[[int], str], most: int = _NAMED) -> str:
    more = [f"{len(places) - most:,} more"] if len(places) > most else []
    return joined([*map(name, places[:most]), *more])


def _requests(run: Run, requests: Sequence[int], most: int = _NAMED) -> str:
    ids = _listed(requests, lambda index: shorten(run.scenario.id[index], _LONGEST_ID), most)
    return f"requests {ids}" if len(requests) > 1 else f"request {ids}"


def describe_size(run: Run, requests: Sequence[int]) -> str:
    """Give the requests' classes and their tokens together, as in `query, 12 tokens`."""
    classes = "/".join(dict.fromkeys(run.scenario.class_name[index] for index in requests))
    return f"{shorten(classes, _LONGEST_CLASS)}, {counted(run.tokens(requests), 'token')}"


def _batches(run: Run, places: Sequence[int]) -> str:
    """Name batches with their members. They count from 0, as in the CSV."""

    def name(place: int) -> str:
        members = run.batches[place].members
        return f"batch #{place} ({_requests(run, members)}: {describe_size(run, members)})"

    return _listed(places, name)


def _company(run: Run, index: int, most: int = _NAMED) -> str:
    if (batch := run.trial.batch_of(index)) is None:
        return NOTHING
    others = [member for member in batch.members if member != index]
    company = f"with {_requests(run, others, most)}" if others else "alone"
    return f"#{run.trial.batch[index]}, {company}"


def describe_outcome(run: Run, index: int) -> str:
    ended = ending(run.trial.outcome[index], run.trial.reason[index])
    return f"{ended} after {number(run.took_ms(index))} ms"


def describe_pause(run: Run, place: int, pause: Pause) -> str:
    """Say for how long the batch at `place` paused, and which batches had its worker meanwhile."""
    started = _started(run, pause.start_ns, pause.end_ns, place)
    passing = [n for n in started if run.batches[n].worker == run.batches[place].worker]
    told = f"After layer {pause.layers_done}, {_batches(run, [place])} paused for "
    told += _ms(pause.end_ns - pause.start_ns)
    return f"{told}, while {_batches(run, passing)} ran." if passing else f"{told}."


def _started(run: Run, since_ns: int, until_ns: int, own: int | None) -> list[int]:
    """List the batches, other than `own`, that started or resumed in this stretch."""
    first, last = (bisect_left(run.spans, (time_ns,)) for time_ns in (since_ns, until_ns))
    return list(dict.fromkeys(place for *_, place in run.spans[first:last] if place != own))


def _ms(ns: int) -> str:
    return f"{number(ns / NS_PER_MS)} ms"


def _times_ms(run: Run, index: int) -> list[float | None]:
    return [run.took_ms(index), *run.parts_ms(index).values()]


def time_spent(run: Run, index: int) -> dict[str, float | None]:
    """Give a request's total and its parts, as `--json` has them."""
    keys = [f"{part.replace(' ', '_')}_ms" for part in ("total", *PHASES)]
    return dict(zip(keys, _times_ms(run, index), strict=True))


def slowest_table(summary: Summary, scenario: int, title: str = "Slowest requests, ms") -> Grid:
    """Tabulate each policy's slowest requests, from the runs that the timeline draws."""
    rows, links = [], []
    for each in summary.at(scenario):
        run = typical_run(each.runs)
        for index in run.slowest:
            name = shorten(run.scenario.id[index], _LONGEST_ID)
            class_name = shorten(run.scenario.class_name[index], _LONGEST_ID)
            cause = ending(run.trial.outcome[index], run.trial.reason[index])
            if run.trial.outcome[index] is Outcome.COMPLETED:
                delays = run.delays_ns
                cause = "the server" if delays is None else largest_part(delays, [index])[0]
            times = map(number, _times_ms(run, index))
            rows.append([each.label, name, class_name, _company(run, index), cause, *times])
            ended = describe_outcome(run, index)
            parts = [f"{number(ms)} ms {part}" for part, ms in run.parts_ms(index).items() if ms]
            told = f"Request {name} ({describe_size(run, [index])}): {ended}."
            told += f" It spent {joined(parts)}." if parts else ""
            if run.trial.batch_of(index):
                told += f" It ran in batch {_company(run, index, _NAMED_IN_DETAILS)}."
            links.append(RequestLink(each.number, index, told))
    headers = ("policy", "request", "class", "batch", "cause", "total", *PHASES)
    return Grid(title, headers, rows, left=5, links=links).without_empty_columns()


def slowest_tables(summary: Summary) -> Iterator[Block]:
    for place, scenario in summary.loads.items():
        yield slowest_table(summary, place, f"Slowest requests, ms: {scenario.name}")


class Story(NamedTuple):
    """One request, by its place in a run."""

    policy: PolicyInfo
    run: Run
    request: int


def stories(summary: Summary, request_id: str) -> list[Story]:
    """Find a request under each policy at each load, in the run with the median p95."""
    found = [
        Story(each.info, typical_run(each.runs), scenario.id.index(request_id))
        for number, scenario in enumerate(summary.result.scenarios)
        if request_id in scenario.id and (scenario.role == "load" or not summary.loads)
        for each in summary.at(number)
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


def story_blocks(stories: Sequence[Story], full: bool) -> Iterator[Block]:
    _, run, index = stories[0]
    basis = "Predicted" if run.trial.clock == "virtual" else "Measured"
    told = f"This is {_requests(run, [index])} ({describe_size(run, [index])})."
    yield Sentence(f"{told} {basis}, in each policy's run with the median p95.", "note")
    has_loads, rows = len({story.run.trial.scenario for story in stories}) > 1, []
    for place, (policy, run, index) in enumerate(stories):
        name = f"{policy.label}, {run.scenario.name}" if has_loads else policy.label
        rows.append([name, *map(number, _times_ms(run, index))])
        if full or place < _MOST_TOLD:
            yield Sentence(f"Under {name}", "heading")
            yield from map(Sentence, _tell(policy, run, index)["sentences"])
    yield Grid("Where its time went, ms", ("policy", "total", *PHASES), rows)
    if not full and len(stories) > _MOST_TOLD:
        yield Sentence(f"--full tells all {len(stories):,} stories.", "note")


def story_document(stories: Sequence[Story]) -> dict[str, Any]:
    _, run, index = stories[0]
    told = [_tell(*story) for story in stories]
    return {"format": 1, "request": run.scenario.id[index], "stories": told}


def _tell(policy: PolicyInfo, run: Run, index: int) -> dict[str, Any]:
    """Work out what a request met, as `--json` has it: in figures, and in sentences."""
    scenario, trial, own = run.scenario, run.trial, run.trial.batch[index]
    came_ns, left_ns = scenario.arrival_ns[index], left_queue_ns(trial)
    running = sorted(n for start, stop, n in run.spans if start < came_ns < stop and n != own)
    queued = counted(sum(earlier_ns >= came_ns for earlier_ns in left_ns[:index]), "request")
    ahead, batch = _started(run, came_ns, left_ns[index], own), trial.batch_of(index)
    later = [i for n in ahead for i in run.batches[n].members if scenario.arrival_ns[i] > came_ns]
    held_ms, release = run.parts_ms(index)["waiting for company"], _release(policy, run, index)

    met = f"{_batches(run, running) or 'nothing'} ran and {queued} waited"
    told = [f"It came at {_ms(came_ns)}, while {met}."]
    if trial.batches is None:
        told = [f"It came at {_ms(came_ns)}. A client cannot see what the server did with it."]
    if ahead:
        passed = f"It was passed by {_requests(run, later)}."
        told.append(f"Ahead of it went {_batches(run, ahead)}.")
        told[-1] += f" {passed}" if later else " No later request passed it."
    if release or (held_ms and not batch):
        held = f"The policy held it for {number(held_ms)} ms while a worker was free"
        told.append(f"{held}, {_RELEASES[release]}.")
    if batch and own is not None:
        shape = f"padded to {batch.width:,} tokens" if batch.width else "with no padding"
        span = f"from {_ms(batch.dispatch_ns)} to {_ms(batch_end_ns(trial, batch))}"
        told.append(f"It ran in batch {_company(run, index)}, {shape}, {span}.")
        told += [describe_pause(run, own, pause) for pause in batch.real_pauses[:_MOST_TOLD]]
        told += [] if batch.note is None else [f"The batch's note: {batch.note}"]
    return {
        "policy": policy.spec,
        "scenario": scenario.name,
        "round": trial.round,
        "outcome": trial.outcome[index],
        "arrival_ms": came_ns / NS_PER_MS,
        **time_spent(run, index),
        "batches_running": running,
        "batches_ahead": ahead,
        "overtaken_by": [scenario.id[other] for other in later],
        "released_by": release,
        "batch": own,
        "members": batch and [scenario.id[member] for member in batch.members],
        "pauses": batch and len(batch.real_pauses),
        "note": batch and batch.note,
        "sentences": [*told, f"Outcome: {describe_outcome(run, index)}."],
    }


def _release(policy: PolicyInfo, run: Run, index: int) -> str | None:
    """Find what let a held request's batch go. A record has no policy's reasons, so times tell it.

    None where the policy never held it back from a free worker.
    """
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
    if just_before(*(stop for _, stop, place in run.spans if place != run.trial.batch[index])):
        return "worker"
    return "arrival" if just_before(*arrival_ns) else "own_time"
