"""What a report is made of: tables and sentences, in sections from which every format is drawn."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec

from harness.report.chart import Chart
from harness.report.text import NOTHING
from harness.system.messages import without_flags

T = TypeVar("T")
Tone = Literal["plain", "heading", "warning", "failure", "note", "step", "command", "listing"]
GridColumns = Mapping[str, Callable[[T], str]]
"""From each header to what makes its cells."""
Facts = dict[tuple[str, str], str]
"""From a topic and a name to a value."""
_LONGEST_FACT = 200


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

    def without_empty_columns(self) -> "Grid":
        kept = [n for n in range(len(self.headers)) if any(r[n] != NOTHING for r in self.rows)]
        headers, *rows = ([row[n] for n in kept] for row in (self.headers, *self.rows))
        return replace(self, headers=headers, rows=rows, left=sum(n < self.left for n in kept))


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


def grid(title: str, items: Iterable[T], columns: GridColumns[T], left: int = 1) -> Grid:
    """Make a table with a row for each item."""
    rows = [[cell(item) for cell in columns.values()] for item in items]
    return Grid(title, list(columns), rows, left)


def warn(text: str) -> Sentence:
    return Sentence(f"Warning: {text}", "warning")


@dataclass(frozen=True)
class Tab:
    """One scenario's charts."""

    name: str
    description: str
    charts: list[Chart]
    slowest: Grid


@dataclass(frozen=True)
class Gallery:
    overall: list[Chart]
    tabs: list[Tab]
    colours: dict[str, str]
    """By each policy's label."""


def flat_facts(topics: Mapping[str, object]) -> Facts:
    return {
        (topic, name): value
        for topic, tree in topics.items()
        for name, value in _leaves("", msgspec.to_builtins(tree))
    }


def _leaves(name: str, tree: object) -> Iterator[tuple[str, str]]:
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            if key != "format":
                yield from _leaves(f"{name}.{key}" if name else key, branch)
    elif tree not in (None, "", [], ()):
        yield name, _spell(tree)


def _spell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Place(Flag):
    """Where a section shows. The first two are the terminal, and the others parts of a page."""

    BRIEF = auto()
    FULL = auto()
    VERDICT = auto()
    SUMMARY = auto()
    GATES = auto()
    WARNINGS = auto()
    SLOWEST = auto()
    ADVICE = auto()
    FIGURES = auto()

    TERMINAL = BRIEF | FULL
    FIRST_SCREEN = BRIEF | SUMMARY
    DETAIL = FULL | FIGURES


class Fields(NamedTuple):
    """A verdict. `next` is a sentence, or a command to paste."""

    run: str
    why: str
    how_sure: str
    cost: str
    next: str

    def labelled(self) -> list[tuple[str, str, bool]]:
        """Each field's label, its text, and whether that is a command."""
        commands = [False] * 4 + [self.next.startswith("batch-budget ")]
        return list(zip(("Run", "Why", "How sure", "Cost", "Next"), self, commands, strict=True))


@dataclass(frozen=True)
class Section(Generic[T]):
    make: Callable[[T], Iterable[Block]]
    places: Place
    when: Callable[[T], object] = lambda _: True


@dataclass(frozen=True, kw_only=True)
class Page(Generic[T]):
    subject: T
    sections: Sequence[Section[T]]
    charts: Callable[[T], Gallery] = lambda _: Gallery([], [], {})
    title: str
    subtitle: str
    basis: str
    source: str = ""
    """The trace, model, engine and machine, for the foot of a saved chart."""
    verdict: Fields | str
    """A comparison of two results has a sentence alone."""
    mood: Literal["settled", "open", "failed"]
    facts: Facts
    words: Sequence[str]
    """Of the command that made it."""

    def at(self, place: Place) -> list[Block]:
        """Make the blocks for a place, in the sections' order, without empty tables."""
        return [
            block
            for section in self.sections
            if place in section.places and section.when(self.subject)
            for block in section.make(self.subject)
            if isinstance(block, Sentence) or block.rows
        ]

    @property
    def provenance(self) -> dict[str, list[tuple[str, str]]]:
        """The facts' names and values, by topic."""
        topics: dict[str, list[tuple[str, str]]] = {}
        for (topic, name), value in self.facts.items():
            cut = f"{value[:_LONGEST_FACT]}…" if len(value) > _LONGEST_FACT else value
            topics.setdefault(topic, []).append((name, cut))
        return topics

    @property
    def command(self) -> str:
        """The command to repeat it, without the flags that would resume or replace this result."""
        kept = without_flags(self.words, {"--out": True, "--force": False, "--resume": False})
        named = kept[:1] in (["batch-budget"], ["python"])
        return shlex.join(kept if named else ["batch-budget", *kept])
