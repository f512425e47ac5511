"""From what slows or fails a policy to the one thing to change next."""

import math
import re
from collections import Counter

from harness.measuring.metrics.delays import largest_part
from harness.measuring.metrics.equality import excuses
from harness.measuring.metrics.metrics import counted_requests, latencies_ms
from harness.measuring.metrics.objective import LOST, Objective, latency_limits
from harness.measuring.metrics.runs import Run, by_load, ending, equalities, typical_run
from harness.measuring.records.result import PolicyInfo
from harness.measuring.verdict.gates import MAPPING, STARVATION, TOLERANCE, Check
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Advice, Summary
from harness.scheduling.request import QUEUE_FULL, TOO_MANY_INPUTS, WORKER_STALLED, Outcome
from harness.scheduling.trial import Conditions
from harness.system.messages import counted

_HIGH_PADDING = 0.3
_SATURATED = 0.9
_Step = tuple[str, str]
"""A mechanism, and the change that it calls for."""


def next_steps(summary: Summary) -> list[Advice]:
    """For each policy that fails: one step for each remedy, however many checks it fails."""
    if own := next((t.next_steps for t in reversed(summary.tools) if t.next_steps), None):
        return own(summary)
    steps: dict[tuple[str, str], Advice] = {}
    for each in summary.contenders:
        # Lost requests come first: no tuning of latency helps while they remain.
        for check in sorted(each.failures, key=lambda check: (check.gate, check.figure != LOST)):
            step = Advice(each.label, check.finding, *_remedy(summary, each, check))
            steps.setdefault((step.policy, step.change), step)
    return list(steps.values())


def advice(summary: Summary) -> list[Advice]:
    """For each policy that passes: why it loses requests, or else why it is not the fastest."""
    found = []
    for each in summary.contenders if summary.compares else ():
        if each.failures or not each.timed_runs:
            continue
        run, p95 = typical_run(by_load(each.runs)[-1]), Objective("p95")
        if each.lost:
            run = max(each.timed_runs, key=lambda run: run.metrics.errors)
            step = _for_requests(summary, each.info, run, None, math.inf)
            found.append(Advice(each.label, LOST.statement(each.lost), *step))
        elif each is not summary.answer.chosen and (ms := p95.of(run.metrics)) is not None:
            step = _for_requests(summary, each.info, run, None, ms)
            found.append(Advice(each.label, p95.statement(ms), *step))
    return found


def _remedy(summary: Summary, each: Assessment, check: Check) -> _Step:
    plan = summary.result.plan
    if plan.conditions.inject and check.gate == 3:
        return "the pipeline was broken on purpose", "run without --inject"
    if check.name == STARVATION:
        fair = _such_as(summary, each.info, "continuous")
        return "other requests keep overtaking it", f"give each call a share of the encoder{fair}"
    if check.run is not None:
        figure, limits = check.figure or LOST, latency_limits(plan.limits)
        late_ms = (
            limits[figure]
            if figure.of(check.run.metrics) != math.inf and figure in limits
            else math.inf
        )
        return _for_requests(summary, each.info, check.run, figure.class_name, late_ms)
    if check.name == TOLERANCE and not any(other.name == MAPPING for other in each.failures):
        if ways := [way for found in equalities(each.runs) for way in excuses(found).values()]:
            return "it may be doing this on purpose", ways[0]
        if summary.result.engine_of(each.number) is None:
            return "its answers are not the reference's", "check that both have the same model"
        change = "run one text at a time, or use a manifest that batching cannot affect"
        return "a vector changes with the batch that it runs in", change
    return "callers would get wrong vectors, or none", "fix that before you ship it"


def _for_requests(
    summary: Summary, policy: PolicyInfo, run: Run, class_name: str | None, late_ms: float
) -> _Step:
    """For the requests of a class that took at least so long. Infinity picks the lost ones."""
    latency, trial = latencies_ms(run.scenario, run.trial), run.trial
    slow = [i for i in counted_requests(run.scenario, trial, class_name) if latency[i] >= late_ms]
    if not slow:
        return "no request was accepted", "give texts that fit the manifest, or let it truncate"
    endings = Counter((trial.outcome[index], trial.reason[index]) for index in slow)
    (outcome, reason), count = endings.most_common(1)[0]
    if summary.result.plan.conditions.faults and outcome is not Outcome.REJECTED:
        return "a worker was broken on purpose", "run without --fault"
    if outcome in (Outcome.REJECTED, Outcome.FAILED):
        told = f"{counted(count, 'request')} ended as {ending(outcome, reason)}"
        return told, _for_refusals(summary.result.plan.conditions, policy, run, slow[0], reason)
    if run.delays_ns is None:
        return "the server answers too slowly at this rate", "lower the rate, or add replicas"
    part, share = largest_part(run.delays_ns, slow)
    which = "lost" if late_ms == math.inf else "slow"
    spent = f"its {which} requests spend {share:.0%} of their time {part}"
    if part == "waiting for company":
        return spent, f"lower {_setting(policy, 'wait', 'delay') or 'its wait'}"
    if (padding := run.metrics.padding_share or 0) >= _HIGH_PADDING:
        lean = _such_as(summary, policy, "packed", "buckets")
        return f"{padding:.0%} of its positions are padding", f"cut the padding{lean}"
    if part == "running":
        if all(len(batch.members) == 1 for batch in filter(None, map(trial.batch_of, slow))):
            return spent, "raise --threads, since even alone such a request takes that long"
        size = _setting(policy, "max_tokens", "batch_requests", "batch_size") or "max_batch"
        return spent, f"lower {size}"
    if run.metrics.pauses or (run.metrics.utilisation or 0) >= _SATURATED:
        return spent, "raise --workers, or lower the rate"
    return spent, f"let short requests pass long ones{_such_as(summary, policy, 'continuous')}"


def _for_refusals(
    conditions: Conditions, policy: PolicyInfo, run: Run, request: int, reason: str | None
) -> str:
    if reason == QUEUE_FULL:
        if conditions.max_bulk_queue and request in run.scenario.bulk:
            return "raise --max-bulk-queue"
        own = _setting(policy, "concurrent") or "its own limit on the queue"
        return f"raise {'--max-queue' if conditions.max_queue else own}"
    if reason == TOO_MANY_INPUTS:
        return f"raise {_setting(policy, 'client_batch') or 'its limit on the texts of a call'}"
    if reason == WORKER_STALLED:
        return "raise --batch-timeout-ms"
    return "look for the cause in the log of its server or engine"


def _setting(policy: PolicyInfo, *parts: str) -> str | None:
    """The name of a policy's parameter, found by a part of it."""
    return next((key for part in parts for key in policy.settings if part in key), None)


def _such_as(summary: Summary, policy: PolicyInfo, *names: str) -> str:
    """Name a built-in that does so, unless it is this policy, or fails in this result."""
    unfit = [each.info for each in summary.contenders if each.failures or each.lost]
    barred = {re.split("[:@]", info.spec)[0] for info in (policy, *unfit)}
    return next((f", as {name} does" for name in names if name not in barred), "")
