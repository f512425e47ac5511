"""Lane bounds that suit a set of lengths."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

_MOST_LENGTHS = 128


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
