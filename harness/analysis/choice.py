"""What a verdict names, as one would deploy it."""

from dataclasses import dataclass

from harness.analysis.gates import against_limits
from harness.analysis.runs import typical
from harness.analysis.summary import Summary
from harness.records.findings import Sizing, finite


@dataclass(frozen=True)
class Headroom:
    class_name: str | None
    statistic: str
    measured_ms: float | None
    limit_ms: float
    share: float | None
    """Of the limit, how much is left in the replays, which have no front process."""
    served_ms: float | None = None
    """As a client of the real server saw it."""
    predicted_ms: float | None = None
    """For the whole replica."""


@dataclass(frozen=True)
class Choice:
    """The field names are the keys of `--json`."""

    spec: str
    workers: int
    threads: int
    manifest: str | None
    headroom: list[Headroom]
    peak_rss_mb: float | None
    """Of all its workers together."""
    replica_rss_mb: float | None
    """With the front process, where that was measured."""


def choice(summary: Summary) -> Choice | None:
    if (number := summary.chosen) is None:
        return None
    result, contender = summary.result, summary.contenders[number]
    conditions, runs = result.plan.conditions_of(number), contender.timed_runs
    sizing = sizing_of(summary)
    served = iter(sizing.served.latency_ms if sizing and sizing.served else ())
    predicted = iter(sizing.predicted_ms if sizing else ())
    workers_mb = typical(runs, lambda metrics: metrics.peak_rss_mb)
    front_mb = sizing.front_rss_mb if sizing else None
    return Choice(
        contender.info.spec,
        conditions.workers,
        conditions.threads,
        (result.provenance_of(number).manifest or {}).get("name"),
        [
            Headroom(
                figure.class_name,
                figure.figure,
                finite(ms),
                limit_ms,
                finite(ms) and 1 - ms / limit_ms,
                next(served, None),
                next(predicted, None),
            )
            for figure, ms, limit_ms in against_limits(result.plan.limits, runs)
        ],
        workers_mb,
        workers_mb + front_mb if workers_mb and front_mb else None,
    )


def sizing_of(summary: Summary) -> Sizing | None:
    """None also where a later release's rules choose another contender than was sized."""
    sizing = summary.result.tuning.sizing if summary.result.tuning else None
    return sizing if sizing and sizing.policy == summary.chosen else None
