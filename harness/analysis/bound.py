"""How far each policy is from the latency that none could beat."""

from collections.abc import Sequence

from harness.analysis.metrics import Objective
from harness.analysis.runs import Run, typical
from harness.records.bound import Bound
from harness.records.result import Result


def bound_of(result: Result, run: Run) -> Bound | None:
    trial = run.trial
    own = (b for b in result.bounds if b.scenario == trial.scenario and trial.policy in b.policies)
    return next(own, None)


def least_ms(bound: Bound | None, figure: Objective) -> float | None:
    """None for a figure that has no bound, such as one class's."""
    return None if figure.class_name else getattr(bound, f"{figure.figure}_ms", None)


def distance(result: Result, runs: Sequence[Run], figure: Objective) -> float | None:
    """The figure of one policy's runs at one load, as a multiple of its bound."""
    least, reached = least_ms(bound_of(result, runs[0]), figure), typical(runs, figure.of)
    return reached / least if reached and least else None
