"""The `--json` document of a result, and of a comparison. Keys are only ever added."""

from typing import Any

import msgspec

from harness.measuring.display.story import time_spent
from harness.measuring.metrics.delays import queue_series
from harness.measuring.metrics.runs import Run, describe_invalid
from harness.measuring.records.provenance import method_of
from harness.measuring.records.result import Plan, Result
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.answer import fields, verdict
from harness.measuring.verdict.comparison import Comparison
from harness.measuring.verdict.gates import Check
from harness.measuring.verdict.ranking import Assessment
from harness.measuring.verdict.summary import Summary
from harness.measuring.verdict.warnings import caveats

FORMAT = 1
_QUEUE_POINTS = 50
_SCENARIO = (
    "name",
    "role",
    "trace",
    "trace_digest",
    "inputs_digest",
    "origin",
    "load",
    "rate_per_s",
)


def document(summary: Summary) -> dict[str, Any]:
    result, lead = summary.result, summary.answer.lead
    optional = {"decided_by": lead and _comparison(lead)}
    for tool in summary.tools:
        optional |= tool.document(summary)
    return {
        "format": FORMAT,
        "kind": result.kind,
        "basis": result.basis,
        **dict(zip(("method", "clock"), method_of(result), strict=True)),
        "finished": result.finished,
        "policies": [_policy(result, contender) for contender in summary.contenders],
        "ranking": [contender.info.spec for contender in summary.answer.ranking],
        "verdict": verdict(summary),
        "answer": fields(summary)._asdict(),
        "gates": list(map(_check, summary.shared_checks)),
        "warnings": [caveat.text for caveat in caveats(summary)],
        "advice": advice(summary),
        "next_steps": next_steps(summary),
        **{key: value for key, value in optional.items() if value is not None},
        "scenarios": [{key: getattr(s, key) for key in _SCENARIO} for s in result.scenarios],
        "plan": result.plan,
        "provenance": result.provenance,
        "command": result.command,
    }


def _check(check: Check) -> dict[str, Any]:
    status = {True: "pass", False: "fail", None: "not_applicable"}[check.passed]
    return {"gate": check.gate, "name": check.name, "status": status, "evidence": check.evidence}


def with_specs(value: Any, plan: Plan) -> Any:
    """Make plain values of a record, with each policy's spec for its place in the plan."""
    match value := msgspec.to_builtins(value):
        case dict():
            return {
                key: plan.policies[item].spec if key == "policy" else with_specs(item, plan)
                for key, item in value.items()
            }
        case list() | tuple():
            return [with_specs(item, plan) for item in value]
    return value


def _policy(result: Result, contender: Assessment) -> dict[str, Any]:
    return {
        "policy": contender.info.spec,
        "label": contender.label,
        "engine": result.engine_of(contender.number),
        "passed": not contender.failures,
        "gates": [_check(check) for check in contender.checks if check.gate],
        "comparison": contender.comparison and _comparison(contender.comparison),
        "runs": [run_document(run) for run in contender.timed_runs],
        "checks": [run_document(run) for run in contender.runs if run.scenario.role == "check"],
    }


def _comparison(found: Comparison) -> dict[str, Any]:
    traffic = found.traffic_interval
    return {
        "figure": found.figure.name,
        "standing": found.standing,
        "interval": found.interval,
        "note": found.note,
        "traffic_interval": traffic and {"low": traffic.low, "high": traffic.high},
        "traffic_note": found.traffic_note,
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


def run_document(run: Run) -> dict[str, Any]:
    return {
        "scenario": run.scenario.name,
        "round": run.trial.round,
        "valid": run.valid,
        "invalid_because": list(map(describe_invalid, run.invalid_because)),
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
