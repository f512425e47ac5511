"""Telling the user things: wording that all messages share, and the progress of a long job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float, decimals: int = 0) -> str:
    for unit, unit_s, least in (("h", 3600, 2), ("min", 60, 2), ("s", 1, 1 if decimals else 0)):
        if seconds >= least * unit_s:
            return f"{seconds / unit_s:,.{1 if unit == 'h' else decimals}f} {unit}"
    return f"{seconds * 1000:.{decimals}f} ms"


def flag_values(words: Sequence[str], flag: str) -> list[str]:
    """What a command's words give for a flag, as `--flag value` or as `--flag=value`."""
    parts = [part for word in words for part in word.split("=", word.startswith("--"))]
    return [value for name, value in pairwise(parts) if name == flag]


class Tick(Protocol):
    def __call__(self, awaited: str = "", share: float | None = None, /) -> None:
        """Say that a job is alive, and what it awaits. `share` of it is done, if that is known."""


class Advance(Protocol):
    def __call__(self, done: float, total: float | None, awaited: str = "", /) -> None: ...


def unheard(*_progress: object) -> None:
    """Ignore progress, for a job that nobody watches."""


@dataclass(frozen=True)
class Observer:
    """Where a long job sends its remarks and its progress."""

    note: Callable[[str], None] = lambda _sentence: None
    advance: Advance = unheard

    def during(self, job: str) -> Tick:
        """Make a `Tick` for a side job, which is no part of the progress that is counted."""

        def tick(awaited: str = "", _share: float | None = None, /) -> None:
            self.advance(0, None, f"{job}: {awaited}" if awaited else job)

        return tick


def without_flags(words: Sequence[str], takes_value: Mapping[str, bool]) -> list[str]:
    """A command's words without these flags and their values."""
    left, kept = iter(words), []
    for word in left:
        flag, equals, _ = word.partition("=")
        if flag not in takes_value:
            kept.append(word)
        elif takes_value[flag] and not equals:
            next(left, None)
    return kept
