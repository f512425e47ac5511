"""The figures that a limit or an objective can name."""

import math
from dataclasses import dataclass

from harness.measuring.metrics.metrics import Metrics
from harness.measuring.records.result import Scenario
from harness.report.text import milliseconds, number, percent
from harness.scheduling.limits import LATENCIES, Limits
from harness.system.errors import InputError
from harness.system.percentiles import Spread

_COSTS = {
    "encoder-time": ("busy_ms", "encoder time", "ms"),
    "peak-rss": ("peak_rss_mb", "peak RSS", "MB"),
    "padding": ("padding_share", "padding share", "share"),
    "occupied-positions": ("occupied_positions", "count of occupied positions", "positions"),
    "outcomes": ("error_share", "share of requests lost", "share"),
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
        """As `--json` has it: `query call_p95`."""
        return f"{self.class_name} {self.figure}" if self.class_name else self.figure

    @property
    def heading(self) -> str:
        """Its name with its unit."""
        name = "padding" if self.figure == "padding" else self.words
        return name if self.is_counted else f"{name}, {self.unit}"

    @property
    def unit(self) -> str:
        return "ms" if self.is_latency else _COSTS[self.figure][2]

    @property
    def is_counted(self) -> bool:
        """It is counted and not measured, so the machine's noise need not touch it."""
        return self.unit in ("share", "positions")

    @property
    def words(self) -> str:
        return self.name if self.is_latency else _COSTS[self.figure][1]

    @property
    def requests(self) -> str:
        """What it is a figure of, as in `query calls`."""
        return f"{self.class_name or ''} {'calls' if self.of_calls else 'requests'}".lstrip()

    def cell(self, value: float | None) -> str:
        """A value of it, as a table has it."""
        if self.unit == "share":
            return percent(value, 3 if 0 < (value or 0) < 0.001 else 1)
        return milliseconds(value) if self.is_latency else number(value, 0)

    def amount(self, value: float | None) -> str:
        """A value of it, as a sentence has it."""
        return self.cell(value) if self.is_counted else f"{self.cell(value)} {self.unit}"

    def statement(self, value: float | None, where: str = "", limit_ms: float | None = None) -> str:
        """A clause that gives its value, and says how that stands to its limit."""
        if value is None or (value == math.inf and not self.is_latency):
            return f"there is no {self.words}{where}"
        if value == math.inf:
            some = "some" if self.percent == 100 else f"over {100 - self.percent:g}% of the"
            return f"{some} {self.requests} are lost{where}, so there is no {self.figure}"
        if limit_ms is None:
            return f"the {self.words}{where} is {self.amount(value)}"
        # Rounded, a figure that is over its limit could read as if it were not.
        digits = next((n for n in range(1, 7) if round(value, n) != limit_ms), 1)
        shown = f"{value:,.{digits}f} ms" if abs(value - limit_ms) < 1 else self.amount(value)
        side = "over" if value > limit_ms else "within"
        return f"the {self.words}{where} is {shown}, {side} the limit of {limit_ms:,g} ms"

    def spread_in(self, metrics: Metrics) -> Spread | None:
        """The latencies that it is a statistic of."""
        own = metrics if self.class_name is None else metrics.classes.get(self.class_name)
        return None if own is None else own.call_latency_ms if self.of_calls else own.latency_ms

    def samples(self, metrics: Metrics) -> int:
        return found.n if (found := self.spread_in(metrics)) else 0

    def of(self, metrics: Metrics) -> float | None:
        """None where the run holds no such figure."""
        value: float | None = (
            getattr(self.spread_in(metrics), self.statistic, None)
            if self.is_latency
            else getattr(metrics, _COSTS[self.figure][0])
        )
        return value


LOST = Objective("outcomes")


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
