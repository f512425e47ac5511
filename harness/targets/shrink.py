"""From a case that shows a fault to the fewest calls and texts that still show it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from harness.records.verification import Call, rank
from harness.targets.bench import Bench, Played
from harness.targets.target import Case
from harness.targets.texts import is_ordinary, rewritten

_SHRINKING_S, _COUNTING_S = 6.0, 1.5
_LATENCIES = 200
"""A slow target gets the time of so many lone calls, if that is longer."""
_COUNTED, _MOST_COUNTED = 10, 400
_MOST_TRIES = 12

T = TypeVar("T")


@dataclass(frozen=True)
class Shrunk:
    played: Played
    repeats: int
    tries: int
    fit: bool
    """Whether the target can take further cases."""


class Shrinker:
    def __init__(self, bench: Bench, found: Played) -> None:
        self._bench, self._found, self._fit = bench, found, True
        self._rank = rank(found.breaches[0].problem)

    def shrink(self) -> Shrunk:
        bench, best = self._bench, self._found
        self._fit = bench.mend(best)
        repeats, tries, _ = self._count(best.case, enough=2)
        if not repeats:
            return Shrunk(best, 0, tries, self._fit)
        # A smaller case may show it less often, so it gets several chances.
        chances = min(2 * round(tries / repeats), _MOST_TRIES)
        until_s = time.monotonic() + max(_SHRINKING_S, _LATENCIES * bench.pace.latency_s)
        tried, smaller = {best.case.calls}, self._smaller(best)
        while self._fit and time.monotonic() < until_s and (calls := next(smaller, None)):
            if calls not in tried:
                tried.add(calls)
                attempts = (self._shows(replace(best.case, calls=calls)) for _ in range(chances))
                if (shown := next(filter(None, attempts), None)) is not None:
                    best, smaller = shown, self._smaller(shown)
        if bench.target.restart():  # What earlier cases left behind is not there for a script.
            self._fit = bench.warm_up()
        own_repeats, own_tries, shown = self._count(best.case, enough=_COUNTED)
        if own_tries and not own_repeats:
            return Shrunk(self._found, repeats, tries, self._fit)
        return Shrunk(shown or best, own_repeats, own_tries, self._fit)

    def _shows(self, case: Case) -> Played | None:
        if not self._fit:
            return None
        played = self._bench.attempt(case)
        if played.breaches:
            self._fit = self._bench.mend(played)
        shows = played.breaches and rank(played.breaches[0].problem) <= self._rank
        return played if shows else None

    def _count(self, case: Case, enough: int) -> tuple[int, int, Played | None]:
        """How often it shows, in how many tries. A rare fault gets more of them."""
        repeats, tries, shown, started_s = 0, 0, None, time.monotonic()
        while self._fit and tries < (enough if repeats else _MOST_COUNTED):
            spent_s = time.monotonic() - started_s
            if tries >= 2 and spent_s > _COUNTING_S * (1 if repeats else 2):
                break
            played = self._shows(case)
            repeats, tries, shown = repeats + bool(played), tries + 1, played or shown
        return repeats, tries, shown

    def _smaller(self, played: Played) -> Iterator[tuple[Call, ...]]:
        """The boldest cuts first."""
        calls, breach = played.case.calls, played.breaches[0]
        owners = [n for n, call in enumerate(played.sent) if breach.wrong.owner in call.texts]
        leavers = [n for n, call in enumerate(calls) if call.leaves_ms is not None]
        for others in (owners[:1], owners[:1] + leavers[:1], [*played.refused][:1]):
            involved = sorted({breach.call, *others} - {len(calls)})
            if 0 < len(involved) < len(calls):
                yield _tidy([calls[number] for number in involved])
        yield from map(_tidy, _without_parts(calls))

        def with_one(number: int, **changes: object) -> tuple[Call, ...]:
            changed = structs.replace(calls[number], **changes)
            return (*calls[:number], changed, *calls[number + 1 :])

        if len(calls) > 1:
            yield tuple(structs.replace(call, texts=call.texts[:1]) for call in calls)
        for number, call in enumerate(calls):
            yield from (with_one(number, texts=tuple(t)) for t in _without_parts(call.texts))
        for number, call in enumerate(calls):
            yield with_one(number, leaves_ms=None)
            if call.after_ms:
                yield with_one(number, after_ms=0)
        texts = played.case.texts
        spare = [text for text in self._bench.known if text not in texts]
        for text in texts if spare and not played.case.distinct else ():
            if not is_ordinary(text):
                yield rewritten(calls, lambda old: spare[0] if old == text else old)  # noqa: B023


def _without_parts(items: Sequence[T]) -> Iterator[list[T]]:
    """Less a half, then less a quarter, and so on. A long list loses only its ends."""
    size = len(items) // 2
    while size:
        starts = range(0, len(items), size)
        for start in (len(items) - size, *(starts if len(starts) <= 8 else starts[:1])):
            yield [*items[:start], *items[start + size :]]
        size //= 2


def _tidy(calls: Sequence[Call]) -> tuple[Call, ...]:
    steps = list(dict.fromkeys(call.step for call in calls))
    return tuple(structs.replace(call, step=steps.index(call.step)) for call in calls)
