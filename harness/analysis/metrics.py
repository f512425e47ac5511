"""A trial's figures.

Percentiles and the error share count every offered request but two kinds that no policy can help:
those that the caller cancelled, and those that the manifest refuses. Any other request that never
completed is infinitely late, so overload cannot look fast.
"""

import math
from dataclasses import dataclass

from harness.core.errors import InputError
from harness.core.percentiles import Spread
from harness.core.request import NS_PER_MS, REFUSED_BY_MANIFEST, Outcome
from harness.records.limits import LATENCIES
from harness.records.plan import Limits, PolicyInfo
from harness.records.result import Scenario
from harness.records.trial import BatchRecord, Trial

_MOST_CLASSES = 8


@dataclass(frozen=True)
class ClassMetrics:
    completed: int
    latency_ms: Spread
    oldest_age_ms: float
    """The longest that one of its requests waited, whether or not it ever ran."""
    call_latency_ms: Spread | None = None
    """Of the calls that hold one of its texts."""


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The field names are the keys of `--json`. None is what the trial could not see."""

    offered: int
    outcomes: dict[str, int]
    reasons: dict[str, dict[str, int]]
    not_counted: dict[str, int]
    counted: int
    errors: int
    error_share: float
    truncated: int
    latency_ms: Spread
    call_latency_ms: Spread | None
    completed_only_latency_ms: Spread
    queue_age_ms: Spread | None
    classes: dict[str, ClassMetrics]
    elapsed_ms: float
    throughput_per_s: float
    reordered: bool
    peak_rss_mb: float | None
    resting_rss_mb: float | None
    graphs: list[str] | None = None
    batches: int | None = None
    used_positions: int | None = None
    occupied_positions: int | None = None
    padding_share: float | None = None
    mean_batch_size: float | None = None
    slot_occupancy: float | None = None
    busy_ms: float | None = None
    utilisation: float | None = None
    pauses: int | None = None
    paused_ms: Spread | None = None
    """Of each request that started: how long its batch was paused before its outcome."""

    def largest_classes(self) -> list[str]:
        """As many as a table has room for, the largest first."""
        return sorted(self.classes, key=lambda name: -self.classes[name].latency_ms.n)[
            :_MOST_CLASSES
        ]


def is_counted(outcome: Outcome, reason: str | None) -> bool:
    return outcome is not Outcome.CANCELLED and reason not in REFUSED_BY_MANIFEST


def counted_requests(scenario: Scenario, trial: Trial, class_name: str | None = None) -> list[int]:
    """The places of those that count: in one class, or in all."""
    counted = [i for i, ok in enumerate(map(is_counted, trial.outcome, trial.reason)) if ok]
    return [i for i in counted if class_name in (None, scenario.class_name[i])]


def has_slots(policy: PolicyInfo) -> bool:
    """False where tokens bound a batch: `max_batch` is then a safeguard, and no aim to fill."""
    return "max_tokens" not in policy.settings


def latencies_ms(scenario: Scenario, trial: Trial) -> list[float]:
    """For each request: from its scheduled arrival to its vector, or infinity."""
    return [
        (end_ns - arrival_ns) / NS_PER_MS if outcome is Outcome.COMPLETED else math.inf
        for arrival_ns, end_ns, outcome in zip(
            scenario.arrival_ns, trial.end_ns, trial.outcome, strict=True
        )
    ]


def left_queue_ns(trial: Trial) -> list[int]:
    """For each request: when a worker took it, or else when it got its outcome."""
    return [
        end_ns if dispatch_ns is None else dispatch_ns
        for dispatch_ns, end_ns in zip(trial.dispatch_ns, trial.end_ns, strict=True)
    ]


def waits_ms(scenario: Scenario, trial: Trial) -> list[float]:
    """For each request: from its scheduled arrival until it left the queue."""
    return [
        (left_ns - arrival_ns) / NS_PER_MS
        for left_ns, arrival_ns in zip(left_queue_ns(trial), scenario.arrival_ns, strict=True)
    ]


def paused_ns(trial: Trial) -> list[int | None]:
    """For each request: how long it was paused. None if it never started."""
    found: list[int | None] = [None] * len(trial.batch)
    for batch in trial.batches or ():
        # A request can outlast its batch's last step only by being paused until its outcome.
        last_ns = math.inf if batch.end_ns is None else batch.end_ns
        for index in batch.members:
            end_ns = trial.end_ns[index]
            total_ns = round(end_ns - last_ns) if end_ns > last_ns else 0
            for pause in batch.pauses:
                total_ns += max(min(pause.end_ns, end_ns) - pause.start_ns, 0)
            found[index] = total_ns
    return found


def running_spans(trial: Trial, batch: BatchRecord) -> list[tuple[int, int]]:
    """When it held its worker: once, and again after each pause."""
    if not batch.pauses:  # Nearly every batch of a long trace, so it is worth a short cut.
        return [(batch.dispatch_ns, max(batch.dispatch_ns, batch_end_ns(trial, batch)))]
    starts = [batch.dispatch_ns, *(pause.end_ns for pause in batch.pauses)]
    stops = [*(pause.start_ns for pause in batch.pauses), batch_end_ns(trial, batch)]
    return [(start, max(start, stop)) for start, stop in zip(starts, stops, strict=True)]


def batch_end_ns(trial: Trial, batch: BatchRecord) -> int:
    """A batch that the drain cut short held its worker until its last member's outcome."""
    if batch.end_ns is not None:
        return batch.end_ns
    return max(batch.dispatch_ns, *(trial.end_ns[index] for index in batch.members))


_COSTS = {
    "encoder-time": ("busy_ms", "encoder time", "ms"),
    "peak-rss": ("peak_rss_mb", "peak RSS", "MB"),
    "padding": ("padding_share", "padding share", "share"),
    "occupied-positions": ("occupied_positions", "count of occupied positions", "positions"),
    "outcomes": ("error_share", "share of requests not completed", "share"),
}


@dataclass(frozen=True)
class Objective:
    figure: str
    class_name: str | None = None

    @staticmethod
    def parse(text: str) -> "Objective":
        class_name, colon, figure = text.rpartition(":")
        if figure in LATENCIES or (figure in _COSTS and not colon):
            return Objective(figure, class_name or None)
        raise InputError(
            f"--objective {text} is unknown. Choose from: {', '.join((*LATENCIES, *_COSTS))}, "
            "or a class's latency, as in short:p95."
        )

    @property
    def is_latency(self) -> bool:
        return self.figure in LATENCIES

    @property
    def of_calls(self) -> bool:
        return self.figure.startswith("call_")

    @property
    def statistic(self) -> str:
        return self.figure.removeprefix("call_")

    @property
    def percent(self) -> float:
        return 100 if self.statistic == "max" else float(self.statistic[1:])

    @property
    def name(self) -> str:
        """As a table heads it: `query call_p95`."""
        return f"{self.class_name} {self.figure}" if self.class_name else self.figure

    @property
    def unit(self) -> str:
        return "ms" if self.is_latency else _COSTS[self.figure][2]

    @property
    def is_counted(self) -> bool:
        """It is counted and not measured, so the machine's noise need not touch it."""
        return self.unit in ("share", "positions")

    @property
    def words(self) -> str:
        if not self.is_latency:
            return _COSTS[self.figure][1]
        return f"{self.figure} for class {self.class_name}" if self.class_name else self.figure

    def spread_in(self, metrics: Metrics) -> Spread | None:
        """The latencies that it is a statistic of."""
        own = metrics if self.class_name is None else metrics.classes.get(self.class_name)
        return None if own is None else own.call_latency_ms if self.of_calls else own.latency_ms

    def of(self, metrics: Metrics) -> float | None:
        """None where the run holds no such figure."""
        value: float | None = (
            getattr(self.spread_in(metrics), self.statistic, None)
            if self.is_latency
            else getattr(metrics, _COSTS[self.figure][0])
        )
        return value


def latency_limits(limits: Limits | None) -> dict[Objective, float]:
    """Each figure that has a limit, with that limit in ms."""
    return {
        Objective(statistic, name): limit_ms
        for name, wanted in ([(None, limits), *limits.classes.items()] if limits else [])
        for statistic, limit_ms in wanted.given().items()
    }


def limits_on(limits: Limits | None, scenario: Scenario) -> dict[Objective, float]:
    """Those of the latency limits that apply to some of these requests."""
    classes = {None, *scenario.class_name}
    return {each: ms for each, ms in latency_limits(limits).items() if each.class_name in classes}
