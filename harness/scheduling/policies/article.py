"""The published experiment's three policies, and the fourth that it recommends trying."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from harness.scheduling.batch import Layout
from harness.scheduling.policy import Policy, Ranges, require_count
from harness.scheduling.request import Request

_MOST_LENGTHS = 128


@dataclass(frozen=True)
class Single(Policy):
    """One by one, each at its own length, as soon as a worker is free."""

    max_batch: int = 1
    max_wait_ms: float = 0

    def layout(self, requests: Sequence[Request]) -> Layout:
        return Layout.own()

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {}


@dataclass(frozen=True)
class Fixed(Policy):
    """Batches padded to one width: the manifest's maximum length, unless `width` is given."""

    width: int | None = None

    def layout(self, requests: Sequence[Request]) -> Layout:
        return Layout.fixed(self.width)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width is not None:
            require_count("width", self.width)


@dataclass(frozen=True)
class Longest(Policy):
    """Batches in arrival order, padded to their longest member."""


@dataclass(frozen=True)
class Buckets(Policy):
    """A lane for each length bound; batches are padded to their longest member."""

    bounds: tuple[int, ...] = (32, 128, 256)

    def lane(self, request: Request) -> int:
        return bisect_left(self.bounds, request.length)

    def tuning_ranges(self, lengths: Sequence[int]) -> Ranges:
        return {**super().tuning_ranges(lengths), "bounds": bounds_to_try(lengths)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.bounds or any(low >= high for low, high in pairwise((0, *self.bounds))):
            raise ValueError("bounds must be positive and rising, as in bounds=32/128/256")


def bounds_to_try(lengths: Sequence[int]) -> list[tuple[int, ...]]:
    """The best for two to six lanes, each also a little tighter and wider."""
    options = []
    for lanes in range(2, 7):
        *inner, last = optimal_bounds(lengths, lanes)
        for stretch in (0.7, 0.85, 1, 1.2, 1.4):
            moved = {min(max(round(bound * stretch), 1), last) for bound in inner}
            options.append(tuple(sorted({last, *moved})))
    return list(dict.fromkeys(options))


def optimal_bounds(lengths: Iterable[int], lanes: int) -> tuple[int, ...]:
    """The bounds that occupy the fewest positions, were each request padded to its lane's bound."""
    counts = Counter(lengths)
    step = max(counts) // _MOST_LENGTHS + 1 if len(counts) > 2 * _MOST_LENGTHS else 1
    coarse: Counter[int] = Counter()
    for length, count in counts.items():
        coarse[-(-length // step) * step] += count
    *_, (bounds, _positions) = islice(best_bounds(coarse), lanes)
    return tuple(bounds)


def best_bounds(counts: Mapping[int, int]) -> Iterator[tuple[list[int], int]]:
    """For one lane, two and so on: the best bounds, and the positions that they occupy.

    `counts` is by length. A best bound is always some request's length.
    """
    import numpy as np  # Only here, so that a policy loads without it.

    values = np.array(sorted(counts), dtype=np.int64)
    below = np.cumsum([0, *(counts[value] for value in values.tolist())])
    # For the shortest `end` lengths: the fewest positions with the lanes so far, and the bounds.
    fewest = below * np.array([0, *values])
    bounds: list[list[int]] = [[], *([value] for value in values.tolist())]
    for _ in values:
        yield bounds[-1], int(fewest[-1])
        for end in range(len(values), 0, -1):
            positions = fewest[:end] + (below[end] - below[:end]) * values[end - 1]
            start = int(positions.argmin())
            fewest[end], bounds[end] = positions[start], [*bounds[start], int(values[end - 1])]
