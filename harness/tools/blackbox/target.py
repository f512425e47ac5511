"""What a target is: cases of calls go in, and a reply to each call comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.measuring.metrics.equality import Vector
from harness.tools.blackbox.record import DIED, TIMEOUT, Call

Ending = Literal["answered", "left", "busy", "refused", "failed", "silent", "died", "unsent"]
"""`busy` and `refused` are on purpose, the first for load. `failed` is by accident."""

MALFORMED = "malformed_reply"
MISSING = "missing_result"
EXTRA = "extra_result"
NULL = "null_result"


@dataclass(frozen=True)
class Case:
    name: str
    calls: tuple[Call, ...]
    exact: bool = False
    """Its texts are sent as they are, even to a target that has a cache."""
    distinct: bool = False
    """Its texts must get different vectors, which is all that is asked of them."""
    ids: tuple[str, ...] = ()
    """One for each text, if they are the user's."""

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(text for call in self.calls for text in call.texts))


@dataclass
class Reply:
    ending: Ending
    error: str = ""
    """An exception's type, or a status."""
    place: str = ""
    rows: list[Vector | str] = field(default_factory=list)
    """For each text of an answered call: its vector as it was on arrival, or why it has none."""
    changed: int | None = None
    """The first row that was another by the end of the case."""
    start_ns: int = 0
    end_ns: int = 0
    read_again: Callable[[], list[Vector | str]] | None = None

    @property
    def is_error(self) -> bool:
        return self.ending in ("busy", "refused", "failed")

    @property
    def is_lost(self) -> bool:
        return self.ending in ("silent", "died")

    @property
    def loss(self) -> str:
        """The problem of one that is lost."""
        return DIED if self.ending == "died" else TIMEOUT

    @property
    def vector(self) -> Vector | None:
        """Of a call of one text."""
        return None if not self.rows or isinstance(self.rows[0], str) else self.rows[0]


@dataclass(frozen=True)
class Traits:
    kind: Literal["async", "plain", "protocol", "api"]
    """A function that is awaited or not, or a URL with a known or a home-made API."""
    one_text: bool = False

    @property
    def is_url(self) -> bool:
        return self.kind in ("protocol", "api")


class Target(ABC):
    traits: Traits
    last_error = ""
    """Why its last call failed, in its own words. They are shown only for a text of ours."""

    @abstractmethod
    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        """It returns at the latest once no call has begun or ended for `patience_s`."""

    def another(self) -> "Target | None":
        """A second one that has seen no call, if that can be had."""
        return None

    def restart(self) -> bool:
        """Whether it could be made as new."""
        return False

    def close(self) -> None:  # noqa: B027
        """Ends what was started for it, if anything was."""

    @abstractmethod
    def client(self) -> str:
        """Python that defines `connect()`, which returns a function to call this target."""


def by_position(rows: list[Vector | str], texts: int) -> list[Vector | str]:
    """With a row too few or too many, no row can be trusted to be at its place."""
    return rows if len(rows) == texts else [MISSING if len(rows) < texts else EXTRA] * texts
