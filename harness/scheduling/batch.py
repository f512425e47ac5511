"""A batch, and the shape in which the encoder runs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.scheduling.request import Request

LayoutKind = Literal["own", "longest", "fixed", "packed"]
LONG_TOKENS, BLOCK_TOKENS = 512, 128
"""A longer text goes through each layer a block at a time, and can pause after any block."""
_set = object.__setattr__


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
    note: Any
    """Whatever the policy wants to see again, as `Started.note`. A result keeps it as text."""

    def __init__(self, requests: Iterable[Request], note: Any = None) -> None:
        _set(self, "requests", tuple(requests))
        _set(self, "note", note)


@dataclass(frozen=True, slots=True, eq=False)
class Started:
    """A packed batch that is running or paused, as a policy that pauses sees it."""

    requests: tuple[Request, ...]
    layers: int
    layers_done: int
    """At `since_ns`. A running batch does not report each layer, since that would slow it."""
    since_ns: int
    """When it last started, resumed or paused."""
    note: Any


@dataclass(slots=True, eq=False)
class Job:
    """A batch that the scheduler has checked and shaped: what a worker is given."""

    requests: tuple[Request, ...]
    layout: Layout
    note: Any = None
    worker: int = 0
    is_rerun: bool = False
    """Its one member was in a batch that raised."""
    layers: int = 0
    """0 for a job that runs whole. The fields from here on are for one that can pause."""
    number: int = 0
    layers_done: float = 0
    """With a fraction, if it paused within a layer."""
    since_ns: int = 0
    spent_ns: int = 0
    """How long it has held its worker, up to `since_ns`."""
    kept: list[int] | None = None
    """On resuming with fewer members: their places among the earlier ones."""
    beside: tuple[int, ...] = ()
    """The numbers of the jobs that stay paused on its worker. The worker forgets any other."""
    one_step: bool = False
    """It is to pause after its next step: a layer, or a block of one."""

    @property
    def lengths(self) -> list[int]:
        return [request.length for request in self.requests]

    @property
    def is_large(self) -> bool:
        """It may rightly take any time, so it is stalled only if its worker stops working."""
        return self.layout.occupied_positions(self.lengths) > LONG_TOKENS

    @property
    def steps_a_layer(self) -> int:
        blocks = [-(-n // BLOCK_TOKENS) for n in self.lengths if n > LONG_TOKENS]
        return sum(blocks) + (len(blocks) < len(self.requests))

    def view(self) -> Started:
        return Started(self.requests, self.layers, int(self.layers_done), self.since_ns, self.note)
