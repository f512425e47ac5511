"""What a report is made of, whatever it is then printed on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")
Tone = Literal["plain", "heading", "warning", "failure", "note", "step", "command", "listing"]


@dataclass(frozen=True)
class RequestLink:
    """A request that a page can show in its timeline."""

    policy: int
    request: int
    details: str


@dataclass(frozen=True)
class Grid:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1
    """How many columns hold words. The rest hold figures."""
    links: Sequence[RequestLink] = ()
    """One for each row, in a table of requests."""
    sketch: bool = False
    """Its cells draw a picture, and so need characters of one width."""


@dataclass(frozen=True)
class Sentence:
    text: str
    tone: Tone = "plain"
    """A command is for pasting, so it is never broken across lines. A listing keeps its lines."""
    why: str = ""
    """A step's reason, which follows it with less weight."""

    def __str__(self) -> str:
        return f"{self.text} {self.why}" if self.why else self.text


Block = Grid | Sentence
Columns = Mapping[str, Callable[[T], str]]
"""From each header to what makes its cells."""


def grid(title: str, items: Iterable[T], columns: Columns[T], left: int = 1) -> Grid:
    """A row for each item."""
    rows = [[cell(item) for cell in columns.values()] for item in items]
    return Grid(title, list(columns), rows, left)


def warn(text: str) -> Sentence:
    return Sentence(f"Warning: {text}", "warning")
