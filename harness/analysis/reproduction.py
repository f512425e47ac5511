"""The published experiment's figures and findings, beside a result's own."""

from dataclasses import dataclass
from typing import Literal

from harness.analysis.comparison import Comparison
from harness.analysis.findings import Finding
from harness.analysis.metrics import Metrics
from harness.analysis.runs import Run, runs_of, typical, typical_run
from harness.analysis.summary import Summary
from harness.core.request import OVERLONG, Outcome

POLICIES = ("single", "fixed", "longest", "buckets")
BURST_GAP_MS = 400.0
FULL_BATCH_MS = 692.0
"""The article's time for 8 × 256, which follows from its longest wait of 2,047 ms."""
LOAD = FULL_BATCH_MS / BURST_GAP_MS

# In the order of POLICIES. The article did not run `longest`: that column is our arithmetic.
EXACT = {
    "completed": (64, 64, 64, 64),
    "used_positions": (4208, 4208, 4208, 4208),
    "occupied_positions": (4208, 16384, 10368, 4288),
    "padding_share": (0.0, 0.7432, 0.5941, 0.0187),
    "mean_batch_size": (1.0, 8.0, 8.0, 2.67),
}
LONGEST_WAIT_MS = (141.16, 2047.20, None, 144.19)
LARGEST_DIFFERENCE = (None, 0.0, None, 0.0)


@dataclass(frozen=True)
class ExactFigure:
    """A figure that must match on any machine, for each policy."""

    name: str
    published: tuple[float, ...]
    virtual: list[float | None]
    measured: list[float | None]
    matches: bool


Claim = Literal[
    "padding", "buckets_pad_less", "p95", "wait_limit", "backlog", "order", "vectors", "overlong"
]


class Probe(Finding, frozen=True):
    """What became of the overlong input."""

    tokens: int
    outcome: Outcome
    refused: bool
    batches: int
    neighbours_completed: int


class Replication(Finding, frozen=True):
    """Each list is in the order of `POLICIES`."""

    exact: list[ExactFigure]
    fixed: Metrics
    buckets: Metrics
    longest_wait_ms: list[float]
    p95_ms: list[float]
    comparison: Comparison | None
    """Of buckets."""
    wait_limit_ms: float
    burst_gap_ms: float
    vectors_equal: bool
    largest_difference: float
    probe: Probe

    @property
    def full_batch_ms(self) -> float:
        return (self.fixed.busy_ms or 0) / (self.fixed.batches or 1)

    @property
    def load(self) -> float:
        return self.full_batch_ms / self.burst_gap_ms

    @property
    def held(self) -> dict[Claim, bool | None]:
        """For each of the article's claims. None where the runs cannot tell."""
        padding, waits = self.fixed.padding_share or 0, self.longest_wait_ms
        standing = self.comparison.standing if self.comparison else "open"
        return {
            "padding": self.fixed.slot_occupancy == 1 and padding > 0.5,
            "buckets_pad_less": (self.buckets.padding_share or 0) < padding / 10,
            "p95": self.p95_ms[-1] >= self.p95_ms[0]
            or {"wins": False, "loses": True}.get(standing),
            "wait_limit": waits[-1] > self.wait_limit_ms + 1,
            "backlog": waits[1] > self.full_batch_ms / 2,
            "order": self.buckets.reordered,
            "vectors": self.vectors_equal,
            "overlong": self.probe.refused and not self.probe.batches,
        }


def real_time_runs(summary: Summary) -> list[list[Run]]:
    """For each policy, the runs that stand beside the article's."""
    plain = [[run] for run in runs_of(summary.result, summary.result.real_time_trials)]
    return plain or [contender.timed_runs for contender in summary.contenders]


def replicate(summary: Summary) -> Replication | None:
    """None unless the result is a finished `reproduce`."""
    result = summary.result
    if result.reproduction is None or not result.finished:
        return None
    virtual = [run.metrics for run in runs_of(result, result.virtual_trials)]
    plain = real_time_runs(summary)
    measured = [typical_run(runs).metrics for runs in plain]
    exact = []
    for name, published in EXACT.items():
        ours = [_figure(metrics, name) for metrics in virtual]
        digits = 4 if name == "padding_share" else 2
        matches = [round(value or 0, digits) for value in ours] == list(published)
        exact.append(
            ExactFigure(name, published, ours, [_figure(m, name) for m in measured], matches)
        )
    checked = [t.equality for t in result.trials + result.real_time_trials if t.equality]
    contenders = summary.contenders
    return Replication(
        exact=exact,
        fixed=measured[1],
        buckets=measured[-1],
        longest_wait_ms=[typical(runs, _longest_wait_ms) or 0 for runs in plain],
        p95_ms=[typical(each.timed_runs, lambda m: m.latency_ms.p95) or 0 for each in contenders],
        comparison=contenders[-1].comparison,
        wait_limit_ms=contenders[-1].info.max_wait_ms or 0,
        burst_gap_ms=result.reproduction.burst_gap_ms,
        vectors_equal=all(equality.passed for equality in checked),
        largest_difference=max(equality.max_abs_diff or 0 for equality in checked),
        probe=_probe(next(run for run in contenders[0].runs if run.scenario.role == "check")),
    )


def _figure(metrics: Metrics, name: str) -> float | None:
    value: float | None = metrics.outcomes[name] if name == "completed" else getattr(metrics, name)
    return value


def _longest_wait_ms(metrics: Metrics) -> float | None:
    return max((found.oldest_age_ms for found in metrics.classes.values()), default=None)


def _probe(run: Run) -> Probe:
    index = run.scenario.length.index(tokens := max(run.scenario.length))
    batches = sum(index in batch.members for batch in run.trial.batches or ())
    refused, completed = run.trial.reason[index] == OVERLONG, run.metrics.outcomes["completed"]
    return Probe(tokens, run.trial.outcome[index], refused, batches, completed)
