"""One request's way through a trial, read back from the record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.analysis.metrics import left_queue_ns, running_spans
from harness.analysis.runs import Run, typical_run
from harness.analysis.summary import Summary
from harness.core.errors import InputError
from harness.core.request import NS_PER_MS
from harness.records.plan import PolicyInfo

Release = Literal["full", "wait_limit", "arrival", "worker", "own_time"]
"""What let a held request's batch go. A record has no policy's reasons, so times tell it."""

_SAME_INSTANT_NS = NS_PER_MS
"""A measured batch leaves a little after the event that lets it go."""


@dataclass(frozen=True)
class Story:
    """Batches and requests go by their places in the trial."""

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
    """Under each policy at each load, in the run with the median p95."""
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
        during_pauses=[started(p.start_ns, p.end_ns, mine.worker) for p in mine.pauses]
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
