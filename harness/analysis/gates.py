"""The four release gates. A gate for which the result holds no evidence says so."""

import math
from collections.abc import Sequence
from typing import Literal

from harness.analysis import evidence
from harness.analysis.disruptions import disruptions
from harness.analysis.equality import excuses
from harness.analysis.findings import Finding
from harness.analysis.metrics import Objective, latency_limits
from harness.analysis.runs import Run, by_load, equalities, trusted, typical
from harness.core.request import OVERLONG, Outcome
from harness.records.plan import Limits
from harness.records.result import Result
from harness.records.verification import ROUNDING, SCALE

PROBES = "probes"
"""The name of the trace that `verify` sends by default."""
RECALL_LOSS = 0.005
"""How far a policy's recall may fall below the baseline's: ties may break otherwise, no more."""
_NUMERIC = ("different", "wrong_size", "not_finite", "zero", "depends_on_its_batch",
            "silently_truncated", "overlong_yet_answered", SCALE, ROUNDING)  # fmt: skip


class Check(Finding, frozen=True):
    gate: int
    name: str
    """As `--json` has it."""
    passed: bool | None
    """None where the result holds nothing to judge by."""
    evidence: Finding | evidence.Plain

    @property
    def status(self) -> Literal["pass", "fail", "not_applicable"]:
        return "not_applicable" if self.passed is None else "pass" if self.passed else "fail"


def failures(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.passed is False]


def shared_checks(result: Result, runs: Sequence[Run]) -> list[Check]:
    """Gates 1 and 2, which judge a review as a whole."""
    if result.kind != "review":
        return []
    return [
        Check(1, "provenance", *_provenance(result)),
        Check(2, "coverage", *_coverage(result, runs)),
    ]


def policy_checks(result: Result, policy: int, runs: Sequence[Run]) -> list[Check]:
    """Gates 3 and 4, from one policy's runs."""
    checks = [
        *_vectors(runs),
        Check(3, "overlong input", *_overlong(result, policy, runs)),
        Check(3, "retrieval quality", *_retrieval(result, policy)),
    ]
    if result.kind == "verify":
        return [*checks, Check(3, "answered", *_answered(runs))]
    if result.kind == "review":
        checks.append(Check(3, "answered", *_answered(probes(runs))))
        checks += [Check(3, *found) for found in disruptions(runs)]
    return [*checks, _starvation(runs), *_limits(result.plan.limits, runs)]


def probes(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.scenario.trace == PROBES]


def first_failure(limits: Limits | None, runs: Sequence[Run]) -> Check | None:
    """For a search: the first of the checks that timing decides to fail."""
    return next(iter(failures([*_limits(limits, runs), _starvation(runs)])), None)


def against_limits(
    limits: Limits | None, runs: Sequence[Run]
) -> list[tuple[Objective, float, float]]:
    """Each latency limit that applies: its figure, the median run's value, and the limit, in ms."""
    return [
        (figure, value, limit_ms)
        for figure, limit_ms in latency_limits(limits).items()
        if (value := typical(runs, figure.of)) is not None
    ]


_Judged = tuple[bool | None, Finding | evidence.Plain]


def _provenance(result: Result) -> _Judged:
    provenance, policies = result.provenance, result.plan.policies
    manifest = provenance.manifest or {}
    wanted: dict[evidence.Item, object] = {
        "model": manifest.get("model", {}).get("sha256"),
        "tokenizer": manifest.get("tokenizer", {}).get("sha256"),
        "overlong": manifest.get("overlong"),
        "traces": all(s.trace_digest and s.inputs_digest for s in result.scenarios),
        "versions": provenance.versions.get("onnxruntime"),
        "cpu": provenance.cpu,
        "sources": all(policy.source_sha256 for policy in policies),
    }
    if missing := [item for item, value in wanted.items() if not value]:
        return False, evidence.Unrecorded(missing)
    return True, evidence.Recorded(provenance, result.scenarios[0].trace_digest, policies[0])


def _coverage(result: Result, runs: Sequence[Run]) -> _Judged:
    labels = [policy.label for policy in result.plan.policies]
    loads = {n: s for n, s in enumerate(result.scenarios) if s.role == "load"}
    timed = [run for run in runs if run.scenario.role == "load"]
    wanted = {
        (number, policy): (label, scenario.name)
        for number, scenario in loads.items()
        for policy, label in enumerate(labels)
    }
    ran = [(run.trial.scenario, run.trial.policy) for run in timed]
    valid = [slot for slot, run in zip(ran, timed, strict=True) if run.valid]
    gaps = [names for slot, names in wanted.items() if slot not in ran]
    same_inputs = len({scenario.inputs_digest for scenario in loads.values()}) <= 1
    if gaps or not same_inputs:
        return False, evidence.NotRun(gaps, same_inputs)
    if unseen := [slot for slot in ran if slot not in valid]:
        return None, evidence.NoValidTrial(*wanted[unseen[0]])
    return True, evidence.Covered(labels, [s.name for s in loads.values()], len(valid), len(ran))


def _vectors(runs: Sequence[Run]) -> list[Check]:
    checked = equalities(runs)
    compared = sum(equality.compared for equality in checked)
    mismatches = [mismatch for equality in checked for mismatch in equality.mismatches]
    if not compared and not mismatches:
        return [Check(3, name, None, "no_vectors") for name in ("ID mapping", "tolerance")]
    astray = next((found for found in mismatches if found.problem not in _NUMERIC), None)
    wrong = [found for found in mismatches if found.problem in _NUMERIC]
    found = evidence.Tolerance(
        max(equality.max_abs_diff or 0.0 for equality in checked),
        max(equality.tolerance for equality in checked),
        next((found for found in wrong if found.problem != ROUNDING), None),
        excuses(max(checked, key=lambda each: (each.rounding_tolerance or 0, each.failed))),
    )
    return [
        Check(3, "ID mapping", astray is None, evidence.Mapped(compared, astray)),
        Check(3, "tolerance", not wrong and found.largest <= found.tolerance, found),
    ]


def _answered(runs: Sequence[Run]) -> _Judged:
    """Only completed requests have vectors to compare, so the others must not slip by."""
    if not runs:
        return None, "no_probes"
    # What is not text has no length, and is owed no vector: a server may refuse it as it likes.
    lost = [
        run.scenario.id[index]
        for run in runs
        for index, outcome in enumerate(run.trial.outcome)
        if outcome in (Outcome.FAILED, Outcome.UNFINISHED) and run.scenario.length[index]
    ]
    completed = sum(run.metrics.outcomes[Outcome.COMPLETED] for run in runs)
    offered = sum(run.metrics.offered for run in runs)
    found = evidence.Answered(completed, offered, lost, runs[0].scenario.name)
    return completed > 0 and not lost, found


def _overlong(result: Result, policy: int, runs: Sequence[Run]) -> _Judged:
    limit = (result.provenance_of(policy).manifest or {}).get("max_length", math.inf)
    refused = truncated = 0
    for run in runs:
        scenario, trial = run.scenario, run.trial
        truncated += scenario.truncated
        for index in [i for i, length in enumerate(scenario.length) if length > limit]:
            if trial.outcome[index] is Outcome.COMPLETED or trial.batch[index] is not None:
                return False, evidence.OverlongRan(scenario.id[index], scenario.length[index])
            refused += trial.reason[index] == OVERLONG
    if truncated or refused:
        return True, evidence.OverlongStopped(truncated, refused)
    return None, "none_overlong"


def _retrieval(result: Result, policy: int) -> _Judged:
    scores = result.retrieval.scores if result.retrieval else []
    own = next((s for s in scores if s.policy == policy and not s.changes_contract), None)
    if own is None:
        return None, "no_retrieval"
    baseline, deepest = scores[0].recall, max(own.recall)
    lower = [k for k, recall in own.recall.items() if recall < baseline[k] - RECALL_LOSS]
    depth = max(lower, default=deepest)
    found = evidence.Recall(depth, own.recall[depth], baseline[depth], deepest, own.agreement)
    return not lower, found


def _starvation(runs: Sequence[Run]) -> Check:
    name = "no starved class"
    judged = [(run.starvation, run) for run in runs if run.starvation is not None]
    if not any(
        len(set(run.scenario.length)) > 1 or len(run.metrics.classes) > 1 for _, run in judged
    ):
        return Check(3, name, None, "no_mixed_batches")
    worst, run = max(judged, key=lambda pair: (pair[0].starved, pair[0].unserved_ms))
    if not worst.unserved_ms:
        return Check(3, name, True, "none_waited")
    overloads = run.scenario.role == "check" and not probes([run])
    return Check(3, name, not worst.starved, evidence.Unserved(worst, run.scenario.name, overloads))


def _limits(limits: Limits | None, runs: Sequence[Run]) -> list[Check]:
    """Gate 4. A limit holds when the median run holds it, at every load."""
    if limits is None:
        return [Check(4, "latency limits", None, "no_limits")]
    loads = [trusted(own) for own in by_load(runs)]
    checks = [
        Check(4, figure.name, *_latency_limit(loads, figure, limit_ms))
        for figure, limit_ms in latency_limits(limits).items()
    ]
    return [*checks, Check(4, "error budget", *_error_budget(loads, limits.error_budget))]


def _latency_limit(loads: list[Sequence[Run]], figure: Objective, limit_ms: float) -> _Judged:
    values = [(value, runs) for runs in loads if (value := typical(runs, figure.of)) is not None]
    if not values:
        return None, evidence.EmptyClass(figure.class_name) if figure.class_name else "none_counted"
    value, runs = max(values, key=lambda pair: pair[0])
    median_run = next(run for run in runs if figure.of(run.metrics) == value)
    classes = median_run.metrics.classes
    return value <= limit_ms, evidence.Latency(
        figure=figure,
        value_ms=value,
        limit_ms=limit_ms,
        load=runs[0].scenario.name if len(loads) > 1 else None,
        held=sum((figure.of(run.metrics) or 0) <= limit_ms for run in runs),
        runs=len(runs),
        oldest_age_ms=max(
            own.oldest_age_ms for name, own in classes.items() if figure.class_name in (None, name)
        ),
        median_run=median_run,
    )


def _error_budget(loads: list[Sequence[Run]], budget: float) -> _Judged:
    tallies = [
        (sum(run.metrics.errors for run in runs), total, runs[0].scenario.name)
        for runs in loads
        if (total := sum(run.metrics.counted for run in runs))
    ]
    if not tallies:
        return None, "none_counted"
    errors, total, load = max(tallies, key=lambda tally: tally[0] / tally[1])
    found = evidence.Errors(errors, total, budget, load if errors and len(loads) > 1 else None)
    return errors / total <= budget, found
