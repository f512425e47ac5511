"""A report: a heading, a verdict, and one list of sections from which every format is drawn."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Generic, Literal

from harness.analysis.provenance import Facts
from harness.report.blocks import Block, Sentence, T
from harness.report.charts.gallery import Gallery

_LONGEST_FACT = 200


class Place(Flag):
    """The terminal has the first two, with and without --full. A page has the others."""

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


@dataclass(frozen=True)
class Section(Generic[T]):
    make: Callable[[T], Iterable[Block]]
    places: Place
    when: Callable[[T], object] = lambda _: True


@dataclass(frozen=True, kw_only=True)
class Page(Generic[T]):
    subject: T
    sections: Sequence[Section[T]]
    charts: Callable[[T], Gallery]
    title: str
    subtitle: str
    basis: str
    verdict: str
    mood: Literal["settled", "open", "failed"]
    facts: Facts
    words: Sequence[str]
    """Of the command that made it."""

    def at(self, place: Place) -> list[Block]:
        """In the order of the sections, and without tables that have no row."""
        return [
            block
            for section in self.sections
            if place in section.places and section.when(self.subject)
            for block in section.make(self.subject)
            if isinstance(block, Sentence) or block.rows
        ]

    @property
    def provenance(self) -> dict[str, list[tuple[str, str]]]:
        """Names and values, by topic."""
        topics: dict[str, list[tuple[str, str]]] = {}
        for (topic, name), value in self.facts.items():
            cut = value[:_LONGEST_FACT] + "…" * (len(value) > _LONGEST_FACT)
            topics.setdefault(topic, []).append((name, cut))
        return topics

    @property
    def command(self) -> str:
        """Without the flags that would make a repeat refuse, resume or replace this very result."""
        words, kept = iter(self.words), []
        for word in words:
            if word == "--out":
                next(words, None)
            elif word not in ("--force", "--resume") and not word.startswith("--out="):
                kept.append(word)
        named = kept[:1] in (["batch-budget"], ["python"])
        return shlex.join(kept if named else ["batch-budget", *kept])
