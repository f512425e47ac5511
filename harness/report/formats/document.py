"""The `--json` document of a result, and of a comparison. Keys are only ever added."""

from typing import Any

import msgspec

from harness.analysis.changes import Changes
from harness.analysis.choice import choice
from harness.analysis.comparison import Comparison
from harness.analysis.coverage import coverage
from harness.analysis.gates import Check
from harness.analysis.queueing import queue_series
from harness.analysis.reproduction import LOAD, LONGEST_WAIT_MS, Replication, replicate
from harness.analysis.runs import Run, method_of
from harness.analysis.summary import Summary
from harness.analysis.verdict import worst_verification
from harness.records.plan import Plan
from harness.report.sections import changes
from harness.report.sections.bound import bound_document
from harness.report.sections.story import time_spent
from harness.report.sections.sweep import sweep_document
from harness.report.words.advice import tell
from harness.report.words.checks import evidence
from harness.report.words.comparison import note, why_unknown
from harness.report.words.reproduction import load_in_words, tell_claims
from harness.report.words.verdict import rollback, verdict
from harness.report.words.verification import case_in_words, gaps
from harness.report.words.warnings import doubt, warning

FORMAT = 1
_QUEUE_POINTS = 50
_SCENARIO = ("name", "role", "trace", "trace_digest", "inputs_digest", "origin", "load")


def document(summary: Summary) -> dict[str, Any]:
    result = summary.result
    optional = {
        "rollback": rollback(summary),
        "decided_by": summary.ruling.lead and _comparison(summary.ruling.lead),
        "reproduction": (found := replicate(summary)) and _reproduction(found),
        "retrieval": result.retrieval,
        "predictions": result.predictions or None,
        "bound": bound_document(summary),
        "capacity": result.capacity,
        "tuning": result.tuning,
        "choice": choice(summary) if result.tuning else None,
    }
    return {
        "format": FORMAT,
        "kind": result.kind,
        "basis": result.basis,
        **dict(zip(("method", "clock"), method_of(result), strict=True)),
        "finished": result.finished,
        "policies": [_policy(summary, number) for number in range(len(summary.contenders))],
        "verdict": verdict(summary),
        "gates": list(map(_check, summary.shared_checks)),
        "warnings": list(map(warning, summary.caveats)),
        "advice": list(map(tell, summary.advice)),
        "next_steps": list(map(tell, summary.next_steps)),
        **{
            key: _with_specs(msgspec.to_builtins(value), result.plan)
            for key, value in optional.items()
            if value is not None
        },
        **sweep_document(summary, _run),
        **_verification(summary),
        "scenarios": [{key: getattr(s, key) for key in _SCENARIO} for s in result.scenarios],
        "plan": result.plan,
        "provenance": result.provenance,
        "command": result.command,
    }


def _verification(summary: Summary) -> dict[str, Any]:
    if (covered := coverage(summary)) is None:
        return {}
    keys: dict[str, Any] = {
        "tested": covered.tested,
        "not_tested": [gap.topic for gap in covered.not_tested],
        "why_not_tested": {gap.topic: next(gaps([gap])) for gap in covered.not_tested},
    }
    if found := summary.result.verifications:
        keys["verifications"] = _with_specs(msgspec.to_builtins(found), summary.result.plan)
    if (worst := worst_verification(summary.result)) and (case := worst.reproducer):
        keys["reproducer"] = msgspec.to_builtins(case) | {"sentence": case_in_words(case, worst)}
    return keys


def changes_document(found: Changes) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **vars(found),
        "changes": [vars(each) | {"note": changes.note(each)} for each in found.changes],
        "warnings": list(map(changes.warning, found.warnings)),
        "verdict": {"decision": found.decision, "sentence": changes.conclusion(found)},
    }


def _check(check: Check) -> dict[str, Any]:
    told = evidence(check)
    return {"gate": check.gate, "name": check.name, "status": check.status, "evidence": told}


def _reproduction(found: Replication) -> dict[str, Any]:
    keys = ("claim", "held", "evidence")
    return {
        "exact": found.exact,
        "published_longest_wait_ms": LONGEST_WAIT_MS,
        "longest_wait_ms": found.longest_wait_ms,
        "full_batch_ms": found.full_batch_ms,
        "burst_gap_ms": found.burst_gap_ms,
        "load": found.load,
        "published_load": LOAD,
        "load_in_words": load_in_words(found),
        "findings": [dict(zip(keys, told, strict=True)) for told in tell_claims(found)],
    }


def _with_specs(value: Any, plan: Plan) -> Any:
    """A record names a policy by its place in the plan. Here, `policy` is always the spec."""
    if isinstance(value, dict):
        return {
            key: plan.policies[item].spec if key == "policy" else _with_specs(item, plan)
            for key, item in value.items()
        }
    return [_with_specs(item, plan) for item in value] if isinstance(value, list) else value


def _policy(summary: Summary, number: int) -> dict[str, Any]:
    contender, capacity = summary.contenders[number], summary.result.capacity
    compared = contender.comparison
    holds = capacity is None or any(row.load for row in capacity.policies if row.policy == number)
    return {
        "policy": contender.info.spec,
        "label": contender.info.label,
        "engine": summary.result.engine_of(number),
        "passed": holds and not contender.failures,
        "gates": list(map(_check, contender.checks)),
        "comparison": compared and _comparison(compared),
        "runs": [_run(run) for run in contender.timed_runs],
        "checks": [_run(run) for run in contender.runs if run.scenario.role == "check"],
    }


def _comparison(found: Comparison) -> dict[str, Any]:
    traffic = found.traffic_interval
    return {
        "figure": found.figure.name,
        "standing": found.standing,
        "interval": found.interval,
        "note": note(found),
        "traffic_interval": traffic and {"low": traffic.low, "high": traffic.high},
        "traffic_note": why_unknown(found),
        "worse": found.worse,
    }


def _slow_request(run: Run, index: int) -> dict[str, Any]:
    scenario, trial = run.scenario, run.trial
    return {
        "id": scenario.id[index],
        "class": scenario.class_name[index],
        "outcome": trial.outcome[index],
        "batch": trial.batch[index],
        **time_spent(run, index),
    }


def _run(run: Run) -> dict[str, Any]:
    return {
        "scenario": run.scenario.name,
        "round": run.trial.round,
        "valid": run.valid,
        "invalid_because": list(map(doubt, run.doubts)),
        **vars(run.metrics),
        "equality": run.trial.equality,
        "health": run.trial.health,
        "yardstick_ns": run.trial.yardstick_ns,
        "restarts": run.trial.restarts,
        "engine_waits": run.trial.engine_waits,
        "engine_threads": run.trial.engine_threads,
        "from_float32": run.trial.from_float32,
        "slowest": [_slow_request(run, index) for index in run.slowest],
        "queue": queue_series(run.scenario, run.trial, _QUEUE_POINTS),
    }
