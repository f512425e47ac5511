"""The `--json` document of a result. Keys are only ever added."""

from typing import Any

from harness.analysis.queueing import queue_series
from harness.analysis.reproduction import replicate
from harness.analysis.runs import Run
from harness.analysis.summary import Summary
from harness.analysis.verdict import Contender, rollback_criterion

FORMAT = 1
_QUEUE_POINTS = 50


def document(summary: Summary) -> dict[str, Any]:
    result = summary.result
    optional = {
        "rollback": rollback_criterion(result) if result.kind == "review" else None,
        "reproduction": replicate(summary),
        "retrieval": result.retrieval,
        "predictions": result.predictions or None,
        "capacity": result.capacity,
        "tuning": result.tuning,
    }
    return {
        "format": FORMAT,
        "kind": result.kind,
        "basis": result.basis,
        "finished": result.finished,
        "policies": [_policy(contender) for contender in summary.contenders],
        "verdict": summary.verdict,
        "gates": summary.shared_checks,
        "warnings": summary.warnings,
        "advice": summary.advice,
        **{key: value for key, value in optional.items() if value is not None},
        "scenarios": [
            {
                key: getattr(scenario, key)
                for key in (
                    "name",
                    "role",
                    "trace",
                    "trace_digest",
                    "inputs_digest",
                    "origin",
                    "load",
                )
            }
            for scenario in result.scenarios
        ],
        "plan": result.plan,
        "provenance": result.provenance,
        "command": result.command,
    }


def _policy(contender: Contender) -> dict[str, Any]:
    return {
        "policy": contender.info.spec,
        "label": contender.info.label,
        "passed": not contender.failures,
        "gates": contender.checks,
        "comparison": contender.comparison,
        "runs": [_run(run) for run in contender.timed_runs],
        "checks": [_run(run) for run in contender.runs if run.scenario.role == "check"],
    }


def _run(run: Run) -> dict[str, Any]:
    return {
        "scenario": run.scenario.name,
        "round": run.trial.round,
        "valid": run.valid,
        "invalid_because": run.invalid_because,
        **vars(run.metrics),
        "equality": run.trial.equality,
        "health": run.trial.health,
        "restarts": run.trial.restarts,
        "queue": queue_series(run.scenario, run.trial, _QUEUE_POINTS),
    }
