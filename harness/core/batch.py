"""A batch, and the shape in which the encoder runs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.core.request import Request

LayoutKind = Literal["own", "longest", "fixed", "packed"]


@dataclass(frozen=True, slots=True)
class Layout:
    """How a batch is shaped. Make one with `own`, `longest`, `fixed` or `packed`."""

    kind: LayoutKind
    width: int | None = None

    @staticmethod
    def own() -> "Layout":
        """Each member at its own length, one encoder call after another."""
        return _OWN

    @staticmethod
    def longest() -> "Layout":
        """One rectangle, padded to the longest member."""
        return _LONGEST

    @staticmethod
    def fixed(width: int | None = None) -> "Layout":
        """One rectangle, padded to `width`: by default, the manifest's maximum length."""
        return Layout("fixed", width)

    @staticmethod
    def packed() -> "Layout":
        """All members end to end in one row, with no padding."""
        return _PACKED

    def padded_width(self, lengths: Sequence[int]) -> int | None:
        """The rectangle's width, or None where nothing is padded."""
        if self.kind in ("own", "packed"):
            return None
        return self.width or max(lengths)

    def occupied_positions(self, lengths: Sequence[int]) -> int:
        width = self.padded_width(lengths)
        return sum(lengths) if width is None else width * len(lengths)


_OWN, _LONGEST, _PACKED = Layout("own"), Layout("longest"), Layout("packed")


@dataclass(frozen=True, slots=True, init=False)
class Batch:
    """Requests that run together. The policy's `layout` method shapes them."""

    requests: tuple[Request, ...]

    def __init__(self, requests: Iterable[Request]) -> None:
        object.__setattr__(self, "requests", tuple(requests))


@dataclass(frozen=True, slots=True)
class Job:
    """A batch that the scheduler has checked and shaped: what a worker is given."""

    requests: tuple[Request, ...]
    layout: Layout

    @property
    def lengths(self) -> list[int]:
        return [request.length for request in self.requests]
