"""What the `trace` commands are told. Each field is a flag, with its help and its placeholder."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from harness.scheduling.request import NS_PER_S
from harness.system.checks import check_range
from harness.system.errors import InputError
from harness.traces.trace import MAX_REQUESTS, MAX_TIME_NS

Pattern = Literal["poisson", "gamma", "constant", "burst"]
Unit = Literal["s", "ms", "us", "ns"]
DateOrder = Literal["day-first", "month-first"]


@dataclass(frozen=True)
class Recipe:
    """The requests to make, apart from their contents."""

    arrivals: Annotated[Pattern, "The pattern of the arrival times."] = "poisson"
    rate: Annotated[float, "Requests a second, on average."] = 20
    requests: Annotated[int | None, "End after this many; 500 if there is no --duration-s."] = None
    duration_s: Annotated[float | None, "End after this many seconds."] = None
    cv: Annotated[float, "Gamma's burstiness; Poisson's is 1."] = 2.0
    burst_size: Annotated[int, "Requests in a burst."] = 8
    burst_spacing_ms: Annotated[float, "The gap within a burst."] = 1.0
    call_size: Annotated[
        str | None,
        "Texts in each call, which arrive together: 32, or a distribution written like --lengths.",
    ] = None
    utilisation: Annotated[
        float | None, "Have each run scale the times so that the baseline is this busy, as in 0.9."
    ] = None
    deadline_ms: Annotated[float | None, "Give each request this deadline."] = None
    output_lengths: Annotated[
        str | None, "Tokens to generate, for generation simulate; written like --lengths."
    ] = None

    def __post_init__(self) -> None:
        check_range("--rate", self.rate, 1e-6, 1e9)
        check_range("--requests", self.requests, 1, MAX_REQUESTS)
        check_range("--duration-s", self.duration_s, 1e-6, MAX_TIME_NS // NS_PER_S)
        check_range("--cv", self.cv, 0.01, 100)
        check_range("--burst-size", self.burst_size, 1, 1e7)
        check_range("--burst-spacing-ms", self.burst_spacing_ms, 0, 1e9)
        check_range("--utilisation", self.utilisation, 0.001, 100)
        check_range("--deadline-ms", self.deadline_ms, 0, 1e9)
        if self.arrivals == "burst" and self.burst_spacing_ms * self.rate > 1000:
            raise InputError(
                f"at --rate {self.rate:g}, bursts with --burst-spacing-ms "
                f"{self.burst_spacing_ms:g} run into each other. Lower one of the two."
            )
        if self.requests is None and (self.duration_s or 0) * self.rate > MAX_REQUESTS:
            raise InputError(
                f"a trace holds at most {MAX_REQUESTS:,} requests. Give --requests, or lower "
                "--duration-s or --rate."
            )

    def __str__(self) -> str:
        details = {
            "gamma": f",cv={self.cv:g}",
            "burst": f",size={self.burst_size},spacing_ms={self.burst_spacing_ms:g}",
        }
        return f"{self.arrivals}:rate={self.rate:g}{details.get(self.arrivals, '')}"


@dataclass(frozen=True)
class LogOptions:
    """What the user says about a log."""

    pattern: Annotated[
        str | None, "Read any log of lines. The named groups are the columns.", "REGEX"
    ] = None
    time_column: Annotated[str | None, "The column of arrival times."] = None
    time_unit: Annotated[
        Literal[Unit, "days"] | None,
        "The unit of times that are numbers. A spreadsheet's dates, such as 45670.5, are days.",
    ] = None
    duration_column: Annotated[
        str | None, "How long each request took. The time column then marks its end."
    ] = None
    duration_unit: Annotated[Unit | None, "The unit of those durations."] = None
    spread: Annotated[bool, "Spread whole-second times at random within their second."] = False
    where: Annotated[
        list[str] | None,
        "Keep only such rows; != leaves them out. Repeat it for more columns or values.",
        "COLUMN=VALUE",
    ] = None
    length_column: Annotated[
        str | None, "The column of lengths in tokens; usage.tokens reaches into JSON."
    ] = None
    text_column: Annotated[str | None, "The column of texts."] = None
    class_column: Annotated[str | None, "The column of classes."] = None
    id_column: Annotated[str | None, "The column of request IDs."] = None
    call_column: Annotated[str | None, "The column that a call's rows share."] = None
    output_column: Annotated[str | None, "The column of generated tokens."] = None
    renumber: Annotated[bool, "Drop the log's IDs for row numbers."] = False
    decimal: Annotated[
        Literal["point", "comma"] | None, "The decimal mark, where 1,234 is ambiguous."
    ] = None
    date_order: Annotated[DateOrder | None, "Where 01/02/2024 is ambiguous."] = None
    encoding: Annotated[str | None, "The log's and --texts' encoding, such as cp1250.", "NAME"] = (
        None
    )

    def __post_init__(self) -> None:
        if self.renumber and self.id_column:
            raise InputError("--renumber drops the IDs that --id-column reads. Give one of them.")


@dataclass(frozen=True)
class Window:
    """The part of a log to keep. Its seconds count from the first arrival."""

    start_s: Annotated[float | None, "Skip this many seconds of the log."] = None
    duration_s: Annotated[float | None, "Keep this many seconds of the log."] = None
    limit: Annotated[int | None, "Keep at most this many requests, the earliest."] = None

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
