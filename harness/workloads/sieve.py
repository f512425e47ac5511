"""A window applied while a log is read, so that memory does not grow with the log.

The sieve keeps every row that the window may need, and a few more. The exact cut comes later.
"""

import math
from dataclasses import dataclass

from harness.core.request import NS_PER_S
from harness.files.table import ROWS_PER_STEP
from harness.workloads.generate import check_range
from harness.workloads.trace import MAX_REQUESTS, MAX_TIME_NS

ROWS_PER_SIFT = 2 * ROWS_PER_STEP


@dataclass(frozen=True)
class Window:
    start_s: float | None = None
    """Counted from the first arrival."""
    duration_s: float | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        check_range("--start-s", self.start_s, 0, MAX_TIME_NS // NS_PER_S)
        check_range("--duration-s", self.duration_s, 1e-6, MAX_TIME_NS // NS_PER_S)
        check_range("--limit", self.limit, 1, MAX_REQUESTS)

    @property
    def start_ns(self) -> int:
        return round((self.start_s or 0) * NS_PER_S)

    @property
    def end_ns(self) -> float:
        return self.start_ns + round(self.duration_s * NS_PER_S) if self.duration_s else math.inf


@dataclass
class Sieve:
    window: Window
    margin_ns: int
    """How far a time may still move after the sieve has seen it."""
    can_read_again: bool
    lead_ns: int = 0
    """By how much the earliest arrival that is known precedes that of the first row."""
    assumed_lead_ns: float = math.inf
    """The same when rows before the window were first let go."""

    def lost_rows(self, times_ns: list[int]) -> bool:
        """Whether an earlier arrival has moved the window, so that the log must be read again."""
        self.lead_ns = max(self.lead_ns, times_ns[0] - min(times_ns))
        return self.lead_ns > self.assumed_lead_ns

    def sift(self, times_ns: list[int]) -> list[int]:
        """Choose the rows to keep."""
        self.lost_rows(times_ns)
        times = [time - times_ns[0] + self.lead_ns for time in times_ns]
        margin, start, end = self.margin_ns, self.window.start_ns, self.window.end_ns
        within = sorted(time for time in times if time >= start + (margin if start else 0))
        if self.window.limit and len(within) >= self.window.limit:
            end = min(end, within[self.window.limit - 1])
        start = start if self.can_read_again else 0
        if any(margin < time < start - margin for time in times):
            self.assumed_lead_ns = min(self.assumed_lead_ns, self.lead_ns)
        # The first row and the first and last arrivals stay, since times count from them.
        ends = (0, times.index(max(times)))
        return [
            row
            for row, time in enumerate(times)
            if time <= margin or start - margin <= time <= end + margin or row in ends
        ]
