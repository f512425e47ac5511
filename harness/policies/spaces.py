"""What `tune` may set for each family of policies."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

DEFAULT_FAMILIES = ("single", "longest", "buckets", "token-budget", "packed", "adaptive")
PACKING = ("packed", "adaptive")
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_WAITS_MS = (0, 0.5, 1, 2, 3, 5, 8, 15, 30, 60)
_BUDGETS = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_LANES = (2, 3, 4, 5, 6)
_STRETCHES = (0.7, 0.85, 1, 1.2, 1.4)
_MOST_LENGTHS = 128


class Pick(Protocol):
    def __call__(self, name: str, options: Sequence[Any], start: Any = None) -> Any:
        """One of `options`, which are in order. A search begins with `start`."""


@dataclass(frozen=True)
class Space:
    pick: Pick
    bounds: Callable[[int], tuple[int, ...]]
    """The best lane bounds for the traffic, for a number of lanes."""

    def settings(self, family: str, parameters: Iterable[str]) -> dict[str, Any]:
        """A family of the user's own has its batch limit and its wait searched."""
        if family == "single":
            return {}
        pick = self.pick
        makers: dict[str, Callable[[], Any]] = {
            "max_batch": lambda: pick("max_batch", _SIZES, 32),
            "max_wait_ms": lambda: pick("max_wait_ms", _WAITS_MS, 0),
        }
        own: dict[str, dict[str, Callable[[], Any]]] = {
            "buckets": {"bounds": self._bounds},
            "token-budget": {"max_tokens": lambda: pick("max_tokens", _BUDGETS, 1024)},
            "packed": {"max_tokens": lambda: pick("max_tokens", _BUDGETS, 512)},
            "adaptive": {
                "max_tokens": lambda: pick("max_tokens", _BUDGETS, 512),
                "patience": lambda: pick("patience", (0, 0.5, 1, 2, 3, 5, 8, 12), 3),
            },
            # Its ONNX back end overrides --max-batch-requests, so that is not searched.
            "tei": {
                "max_batch_tokens": lambda: pick("max_batch_tokens", (*_BUDGETS[5:], 16384), 16384)
            },
            "infinity": {"batch_size": lambda: pick("batch_size", _SIZES, 32)},
            "triton": {
                "max_batch_size": lambda: pick("max_batch_size", _SIZES, 8),
                "max_queue_delay_microseconds": lambda: round(1000 * pick("wait", _WAITS_MS, 0)),
            },
            "ray-serve": {
                "max_batch_size": lambda: pick("max_batch_size", _SIZES, 8),
                "batch_wait_timeout_s": lambda: pick("wait", _WAITS_MS, 8) / 1000,
            },
        }
        makers |= own.get(family, {})
        return {name: makers[name]() for name in parameters if name in makers}

    def _bounds(self) -> tuple[int, ...]:
        *inner, last = self.bounds(self.pick("lanes", _LANES, 3))
        stretch = self.pick("stretch", _STRETCHES, 1)
        return tuple(
            sorted({last, *(min(max(round(bound * stretch), 1), last) for bound in inner)})
        )


def optimal_bounds(lengths: Iterable[int], lanes: int) -> tuple[int, ...]:
    """The bounds that occupy the fewest positions, were each request padded to its lane's bound."""
    counts = Counter(lengths)
    step = max(counts) // _MOST_LENGTHS + 1 if len(counts) > 2 * _MOST_LENGTHS else 1
    coarse: Counter[int] = Counter()
    for length, count in counts.items():
        coarse[-(-length // step) * step] += count
    values = sorted(coarse)
    below = [0, *accumulate(coarse[value] for value in values)]
    # best[end] covers values[:end] with the lanes so far: its positions, and its bounds.
    best: list[tuple[int, tuple[int, ...]]] = [(0, ())]
    best += [(below[end] * value, (value,)) for end, value in enumerate(values, 1)]
    for _ in range(lanes - 1):
        best = [(0, ())] + [
            min(
                (best[start][0] + (below[end] - below[start]) * value, (*best[start][1], value))
                for start in range(end)
            )
            for end, value in enumerate(values, 1)
        ]
    return best[-1][1]
