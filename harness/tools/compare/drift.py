"""A trial as it would have gone on a machine of another speed, by the yardstick.

A queue magnifies a change of speed, so dividing its latencies would not do. The same batches run
again on paper, each for its scaled time. At another speed a policy would also have formed other
batches, so this is exact only for one that serves requests one by one, in order.
"""

import dataclasses
import heapq
import math

from msgspec.structs import replace

from harness.measuring.metrics.metrics import running_spans
from harness.measuring.metrics.runs import Run, assess
from harness.measuring.records.result import Plan
from harness.scheduling.request import NS_PER_MS, Outcome

_BACK_TO_BACK_NS = NS_PER_MS
_PIECES = 6
"""Under a policy that pauses, a batch can give way at about so many points."""


def at_speed(plan: Plan, run: Run, yardstick_ns: float) -> Run:
    """Its latencies and encoder time are corrected. Nothing else of it should be read."""
    trial, arrival_ns, info = run.trial, run.scenario.arrival_ns, plan.policies[run.trial.policy]
    assert trial.yardstick_ns and trial.batches is not None
    factor, end_ns = yardstick_ns / trial.yardstick_ns, list(trial.end_ns)
    pieces = _PIECES if run.metrics.pauses else 1
    for worker in {batch.worker for batch in trial.batches}:
        own = [batch for batch in trial.batches if batch.worker == worker]
        spans = sorted((*span, n) for n, b in enumerate(own) for span in running_spans(trial, b))
        steps, free_ns, ready_ns = [], -math.inf, dict[int, float]()
        for start_ns, stop_ns, number in spans:
            batch, queued = own[number], start_ns - free_ns < _BACK_TO_BACK_NS
            arrivals = [arrival_ns[index] for index in batch.members]
            wait_ms = 0 if len(arrivals) == info.max_batch else info.max_wait_ms or 0
            # A batch that only waited for its worker may have been ready sooner.
            soonest_ns = max(*arrivals, min(arrivals) + wait_ms * NS_PER_MS) if queued else start_ns
            ready_ns.setdefault(number, min(soonest_ns, start_ns))
            took_ns = (stop_ns - (free_ns if queued else start_ns)) * factor / pieces
            steps += [(ready_ns[number], start_ns, took_ns, number)] * pieces
            free_ns = stop_ns
        for number, done_ns in _run_again(steps).items():
            for index in own[number].members:
                if trial.outcome[index] is Outcome.COMPLETED:
                    end_ns[index] = round(done_ns)
    batches = [replace(batch, busy_ns=round(batch.busy_ns * factor)) for batch in trial.batches]
    corrected = assess(plan, run.scenario, replace(trial, end_ns=end_ns, batches=batches))
    return dataclasses.replace(run, trial=corrected.trial, metrics=corrected.metrics)


def _run_again(steps: list[tuple[float, int, float, int]]) -> dict[int, float]:
    """When each batch ends. Of the steps that are ready, the one that really ran first goes."""
    coming, ready = sorted(steps, reverse=True), list[tuple[int, float, int]]()
    now_ns, ends_ns = 0.0, {}
    while coming or ready:
        now_ns = now_ns if ready else max(now_ns, coming[-1][0])
        while coming and coming[-1][0] <= now_ns:
            heapq.heappush(ready, coming.pop()[1:])
        _, took_ns, number = heapq.heappop(ready)
        now_ns = ends_ns[number] = now_ns + took_ns
    return ends_ns
