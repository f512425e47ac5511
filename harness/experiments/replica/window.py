"""The stretch of traffic that a search offers again and again, faster and slower."""

import dataclasses
import math
from bisect import bisect_right
from statistics import fmean

from harness.analysis.metrics import latency_limits
from harness.execution.workload import TokenisedTrace, Workload, stage
from harness.experiments.runners.base import Runner
from harness.records.plan import Plan
from harness.workloads.trace import Trace
from harness.workloads.windows import part

_WEIGHED = 32


def window_of(runner: Runner, plan: Plan, whole: TokenisedTrace, size: int) -> Trace:
    """About `size` requests in whole calls, with each class that has a limit, and usual lengths."""
    trace = whole.trace
    requests, total = trace.requests, len(trace.requests)
    if 3 * size > 2 * total:
        return _repeated(trace, max(round(size / total), 1))
    near = runner.admit(part(trace, 0, total := min(total, 8 * size)))
    classes = stage(near, plan.conditions).scenario.class_name
    judged = {figure.class_name for figure in latency_limits(plan.limits)} & set(classes)
    calls = [request.call or n for n, request in enumerate(requests[:total])]
    cuts = [0, *(n for n in range(1, total) if calls[n] != calls[n - 1]), total]
    spans = [
        (start, stop)
        for start in cuts[:: len(cuts) // _WEIGHED + 1]
        if (stop := next((n for n in cuts if n >= start + size), 0))
        and judged <= set(classes[start:stop])
        and requests[start].arrival_ns < requests[stop - 1].arrival_ns
    ]
    if not spans:
        return window_of(runner, plan, whole, 2 * size)
    usual = fmean(whole.lengths)
    return part(trace, *min(spans, key=lambda s: abs(fmean(near.lengths[slice(*s)]) - usual)))


def opening(runner: Runner, workload: Workload, duration_ns: float) -> Workload:
    """The whole, if its opening would lack one of its classes."""
    scenario = workload.scenario
    size = bisect_right(scenario.arrival_ns, duration_ns)
    if size == len(scenario.id) or set(scenario.class_name[:size]) != set(scenario.class_name):
        return workload
    tokenised = runner.admit(part(workload.tokenised.trace, 0, size))
    return stage(tokenised, workload.conditions, load=scenario.load)


def _repeated(trace: Trace, times: int) -> Trace:
    instants = len(set(trace.arrival_ns))
    period_ns = math.ceil(trace.duration_ns * instants / (instants - 1))
    requests = (
        dataclasses.replace(
            each,
            id=f"{turn} {each.id}",
            arrival_ns=each.arrival_ns + turn * period_ns,
            call=each.call and f"{turn} {each.call}",
        )
        for turn in range(times)
        for each in trace.requests
    )
    return dataclasses.replace(trace, requests=tuple(requests))
