"""What `--lengths` takes: a distribution to draw from, or a rule for the lengths that a log has."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import cast

from harness.system.checks import check_range
from harness.system.errors import InputError, suggest
from harness.traces.tables.reading import read_table
from harness.traces.tables.table import Query, is_number, shown
from harness.traces.trace import MAX_TOKENS

DEFAULT_LENGTHS = "mixed:8-24=0.8,80-220=0.2"
"""Four queries to each passage."""
_DISTRIBUTIONS = {
    "fixed": "fixed:32",
    "lognormal": "lognormal:median=40,sigma=0.8,max=256",
    "mixed": "mixed:8-24=0.8,160=0.2",
    "histogram": "histogram:lengths.csv",
}
_RULES = {"keep": "keep", "clip": "clip:256", "scale": "scale:0.1,max=256"} | _DISTRIBUTIONS
# Room for two special tokens and a short prefix, so that common models can make such a text.
_LEAST = 4
_LENGTH_KEYS = ("tokens", "length", "mintokens", "min", "from", "bin")
_UPPER_KEYS = ("maxtokens", "max", "to")
_WEIGHT_KEYS = ("count", "requests", "weight", "share", "frequency", "probability")


@dataclass(frozen=True)
class Lognormal:
    median: float
    sigma: float
    least: int
    most: int
    """Draws beyond the bounds are moved onto them."""

    def draw(self, rng: Random) -> int:
        length = round(rng.lognormvariate(math.log(self.median), self.sigma))
        return min(max(length, self.least), self.most)

    def __str__(self) -> str:
        bounds = f"min={self.least},max={self.most}"
        return f"lognormal:median={self.median:g},sigma={self.sigma:g},{bounds}"


@dataclass(frozen=True)
class Bin:
    least: int
    most: int
    weight: float

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"


@dataclass(frozen=True)
class LengthHistogram:
    """Draws a bin by its weight, then a length in it. Fixed and mixed lengths are histograms."""

    bins: tuple[Bin, ...]

    @cached_property
    def _cumulative(self) -> list[float]:
        return list(accumulate(each.weight for each in self.bins))

    def draw(self, rng: Random) -> int:
        (chosen,) = rng.choices(self.bins, cum_weights=self._cumulative)
        least, most = chosen.least, chosen.most
        return least if least == most else rng.randint(least, most)

    def __str__(self) -> str:
        if len(self.bins) == 1 and self.bins[0].least == self.bins[0].most:
            return f"fixed:{self.bins[0]}"
        return "mixed:" + ",".join(f"{each}={each.weight:.10g}" for each in self.bins)


Lengths = Lognormal | LengthHistogram
"""`str` of one is a spec that gives it back."""


@dataclass(frozen=True)
class Rescale:
    """Multiply each length, then move it into the bounds. With a factor of 1, it clips."""

    factor: float
    least: int
    most: int

    def apply(self, length: int) -> int:
        return min(max(round(length * self.factor), self.least), self.most)

    def __str__(self) -> str:
        if self.factor == 1:
            return f"clip:{self.most},min={self.least}"
        most = f",max={self.most}" if self.most < MAX_TOKENS else ""
        return f"scale:{self.factor:g},min={self.least}{most}"


def parse_lengths(spec: str, flag: str = "--lengths", least: int = _LEAST) -> Lengths:
    """Parse a distribution. A number is a fixed length; `least` is a lognormal's default bound."""
    return cast(Lengths, parse_rule(spec, flag, least, _DISTRIBUTIONS))


def parse_rule(
    spec: str, flag: str = "--lengths", least: int = _LEAST, kinds: dict[str, str] = _RULES
) -> Lengths | Rescale | None:
    """Parse a distribution, or a change to the given lengths; None keeps them."""
    kind, _, rest = spec.strip().partition(":")
    if kind.isdecimal() and not rest:
        kind, rest = "fixed", kind
    if kind not in kinds:
        raise InputError(f"{flag} {spec}: {kind} is unknown. {suggest(kind, kinds)}")
    if kind == "histogram" and rest:
        return read_histogram(Path(rest).expanduser())
    try:
        if kind == "keep":
            _settings(rest)
            return None
        if kind == "clip":
            return Rescale(1, *_bounds(_settings(rest, max=None, min=least)))
        if kind == "scale":
            given = _settings(rest, factor=None, min=least, max=MAX_TOKENS)
            check_range(f"{flag}: factor", given["factor"], 1e-6, 1e6)
            return Rescale(given["factor"], *_bounds(given))
        if kind == "lognormal":
            given = _settings(rest, median=None, sigma=0.6, min=least, max=MAX_TOKENS)
            check_range(f"{flag}: median", given["median"], 1, MAX_TOKENS)
            check_range(f"{flag}: sigma", given["sigma"], 0, 10)
            return Lognormal(given["median"], given["sigma"], *_bounds(given))
        shares = parse_shares(rest) if kind == "mixed" else {rest: 1}
        return LengthHistogram(tuple(Bin(*_span(span), share) for span, share in shares.items()))
    except ValueError as error:
        raise InputError(f"{flag} {spec}: {error}. Write it like {kinds[kind]}.") from None


def parse_shares(text: str) -> dict[str, float]:
    """Parse `a=0.8,b=0.2`, or raise ValueError. Shares need not sum to one."""
    shares: dict[str, float] = {}
    for item in text.split(","):
        name, equals, share = (part.strip() for part in item.rpartition("="))
        if not equals or name in shares:
            raise ValueError(f"{item!r} needs a name of its own and a share")
        shares[name] = _number(share)
    if not any(shares.values()):
        raise ValueError("all shares are zero")
    return shares


def read_histogram(path: Path) -> LengthHistogram:
    """Read a histogram, whose rows have a length or a range of lengths, and a count."""
    wanted = (*_LENGTH_KEYS, *_UPPER_KEYS, *_WEIGHT_KEYS)
    table = read_table(path, Query(wanted, unnamed=["tokens", "count"]))
    length, upper, weight = (
        next((key for key in keys if key in table.columns), None)
        for keys in (_LENGTH_KEYS, _UPPER_KEYS, _WEIGHT_KEYS)
    )
    if not (length and weight):
        remedy = "Give it tokens and count, or min_tokens, max_tokens and count."
        raise table.lacks("histogram of lengths", remedy)
    for key in filter(None, (weight, length, upper)):
        table.require(key)
    weights = table.read_numbers(weight, whole=weight in ("count", "requests"))
    ends = [
        map(str, table.read_tokens(key) if all(map(is_number, cells)) else cells)
        for key, cells in ((key, table.columns[key]) for key in (length, upper) if key)
    ]
    bins = []
    for row, span in enumerate(map("-".join, zip(*ends, strict=True))):
        try:
            # Histograms often start at zero, where no request can lie.
            moved, from_zero = re.subn(r"^\s*0\s*(?=[-–])", "1", span)
            least, most = _span(moved)
        except ValueError as error:
            remedy = "Give a length such as 32, or a range such as 33-64."
            raise table.fault(row, f"{error}. {remedy}") from None
        if weights[row]:
            bins.append(Bin(min(_LEAST, most) if from_zero else least, most, float(weights[row])))
    if not bins:
        raise InputError(f"{path} counts no requests. Give some length a count above zero.")
    return LengthHistogram(tuple(bins))


def _number(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1e18:
            return float(text)
    raise ValueError(f"{shown(text)} is not a number of zero or more")


def _span(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,12})\s*(?:[-–]\s*(\d{1,12})\s*)?", text)
    if not found:
        raise ValueError(f"{shown(text)} is not a length")
    return _bounds({"min": int(found[1]), "max": int(found[2] or found[1])})


def _bounds(given: dict[str, float]) -> tuple[int, int]:
    least, most = given["min"], given["max"]
    if least % 1 or most % 1 or not 1 <= least <= most <= MAX_TOKENS:
        raise ValueError(
            f"lengths from {least:g} to {most:g} are not whole numbers in rising order "
            f"between 1 and {MAX_TOKENS:,}"
        )
    return int(least), int(most)


def _settings(text: str, **defaults: float | None) -> dict[str, float]:
    """Parse `key=value,...`. The first key may be left out, and None marks a required one."""
    given = {key: value for key, value in defaults.items() if value is not None}
    for index, item in enumerate(filter(None, text.split(","))):
        key, equals, value = (part.strip() for part in item.rpartition("="))
        if not equals and index == 0:
            key = next(iter(defaults), "")
        if key not in defaults:
            raise ValueError(f"{item!r} sets none of: {', '.join(defaults) or '(no settings)'}")
        given[key] = _number(value)
    if missing := [key for key in defaults if key not in given]:
        raise ValueError(f"{missing[0]} is missing")
    return given
