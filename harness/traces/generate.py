"""Seeded arrival times and lengths. Each piece draws from the generator that it is handed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from random import Random
from typing import Literal

from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.system.errors import InputError

Pattern = Literal["poisson", "gamma", "constant", "burst"]


@dataclass(frozen=True)
class Arrivals:
    pattern: Pattern
    rate: float
    """The mean number of requests a second."""
    cv: float = 2.0
    """For gamma: the gaps' standard deviation over their mean. Poisson's is 1."""
    burst_size: int = 8
    burst_spacing_ms: float = 1.0

    def __post_init__(self) -> None:
        check_range("--rate", self.rate, 1e-6, 1e9)
        check_range("--cv", self.cv, 0.01, 100)
        check_range("--burst-size", self.burst_size, 1, 1e7)
        check_range("--burst-spacing-ms", self.burst_spacing_ms, 0, 1e9)
        if self.pattern == "burst" and self.burst_spacing_ms * self.rate > 1000:
            raise InputError(
                f"at --rate {self.rate:g}, bursts with --burst-spacing-ms "
                f"{self.burst_spacing_ms:g} run into each other. Lower one of the two."
            )

    def times_ns(self, rng: Random) -> Iterator[int]:
        """Without end, from zero."""
        gap_ns = NS_PER_S / self.rate
        if self.pattern == "constant":
            return (round(index * gap_ns) for index in count())
        if self.pattern == "burst":
            return (
                round(first * gap_ns + member * self.burst_spacing_ms * NS_PER_MS)
                for first in count(step=self.burst_size)
                for member in range(self.burst_size)
            )
        shape = 1.0 if self.pattern == "poisson" else self.cv**-2
        gaps_ns = (round(rng.gammavariate(shape, gap_ns / shape)) for _ in count())
        return accumulate(gaps_ns, initial=0)

    def __str__(self) -> str:
        details = {
            "gamma": f",cv={self.cv:g}",
            "burst": f",size={self.burst_size},spacing_ms={self.burst_spacing_ms:g}",
        }
        return f"{self.pattern}:rate={self.rate:g}{details.get(self.pattern, '')}"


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
class Histogram:
    """A bin by its weight, then any length in it. Fixed and mixed lengths are small histograms."""

    bins: tuple[Bin, ...]

    @cached_property
    def _cumulative(self) -> list[float]:
        return list(accumulate(each.weight for each in self.bins))

    def draw(self, rng: Random) -> int:
        (chosen,) = rng.choices(self.bins, cum_weights=self._cumulative)
        return (
            chosen.least if chosen.least == chosen.most else rng.randint(chosen.least, chosen.most)
        )

    def __str__(self) -> str:
        if len(self.bins) == 1 and self.bins[0].least == self.bins[0].most:
            return f"fixed:{self.bins[0]}"
        return "mixed:" + ",".join(f"{each}={each.weight:.10g}" for each in self.bins)


Lengths = Lognormal | Histogram
"""`str` of one is a spec that gives it back."""


def stream(seed: int, purpose: str) -> Random:
    """A generator for each purpose, so that other lengths leave the arrival times as they were."""
    return Random(f"{purpose} {seed}")


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise InputError(f"{name} is {value}. Give a number from {least:,.10g} to {most:,.10g}.")
