"""What a report is made of, whatever it is then printed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grid:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1
    """How many columns hold words. The rest hold figures."""


@dataclass(frozen=True)
class Sentence:
    text: str
    tone: Literal["plain", "heading", "warning", "failure"] = "plain"


Block = Grid | Sentence
