"""From a case that shows a fault to the fewest calls and texts that still show it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from harness.tools.blackbox.bench import CaseRunner, PlayedCase
from harness.tools.blackbox.record import STOPPED, Call, rank
from harness.tools.blackbox.target import Case
from harness.tools.blackbox.texts import is_ordinary, is_regular, regular, rewritten

_SHRINKING_S, _COUNTING_S, _RARE_S = 4.0, 1.0, 3.0
_LATENCIES = 200
"""A slow target gets the time of so many lone calls, if that is longer."""
_COUNTED, _MOST_COUNTED = 10, 400
_MOST_TRIES = 12
FEW_CALLS = 4
_FEW_TEXTS = 12

T = TypeVar("T")


@dataclass(frozen=True)
class Shrunk:
    played: PlayedCase
    repeats: int
    tries: int
    fit: bool
    """Whether the target can take further cases."""


class Shrinker:
    def __init__(self, bench: CaseRunner, found: PlayedCase) -> None:
        self._bench, self._found, self._fit = bench, found, True
        self._rank = rank(found.breaches[0].problem)

    def shrink(self) -> Shrunk:
        bench, best = self._bench, self._found
        self._fit = bench.mend(best)
        repeats, tries, _ = self._count(best.case, enough=2)
        if repeats < max(tries, 1) and (worn := self._worn_down()) is not None:
            return worn
        if not repeats:
            return Shrunk(best, 0, tries, self._fit)
        # A smaller case may show it less often, so it gets several chances.
        chances = min(2 * round(tries / repeats), _MOST_TRIES)
        until_s = time.monotonic() + max(_SHRINKING_S, _LATENCIES * bench.pace.latency_s)
        tried, smaller = {best.case.calls}, self._smaller(best)
        while self._fit and time.monotonic() < until_s and (calls := next(smaller, None)):
            if calls not in tried:
                tried.add(calls)
                case, chance = replace(best.case, calls=calls), range(chances)
                attempts = (self._shows(case) for _ in chance if time.monotonic() < until_s)
                if (shown := next(filter(None, attempts), None)) is not None:
                    best, smaller = shown, self._smaller(shown)
        if bench.target.restart():  # What earlier cases left behind is not there for a script.
            self._fit = bench.warm_up()
        own_repeats, own_tries, shown = self._count(best.case, enough=_COUNTED)
        if own_tries and not own_repeats:
            return Shrunk(self._found, repeats, tries, self._fit)
        return Shrunk(shown or best, own_repeats, own_tries, self._fit)

    def _worn_down(self) -> Shrunk | None:
        """A target that stops may have lost a little with each caller who left or was refused."""
        found, calls = self._found, self._found.case.calls
        odd = [n for n, c in enumerate(calls) if c.leaves_ms is not None or n in found.refused]
        if not odd or self._rank != rank(STOPPED):
            return None
        if self._fit:
            for count, rare_s in ((1, _RARE_S), (FEW_CALLS - 1, 4 * _RARE_S)):
                few_calls = _tidy([calls[n] for n in odd[len(odd) // 2 :][:count]])
                repeats, tries, shown = self._count(replace(found.case, calls=few_calls), 1, rare_s)
                if shown is not None:
                    return Shrunk(shown, repeats, tries, self._fit)
            return None
        if len(odd) < len(calls) or len(calls) < FEW_CALLS:
            return None
        # It cannot be tried again. All these calls are alike, and the script repeats a few.
        kept, last = FEW_CALLS - 1, found.breaches[0]
        few = replace(
            found,
            case=replace(found.case, calls=calls[:kept]),
            sent=(*found.sent[:kept], found.sent[-1]),
            replies=[*found.replies[:kept], found.replies[last.call]],
            breaches=[replace(last, call=kept)],
            refused=found.refused & set(range(kept)),
        )
        return Shrunk(few, 0, 0, False)

    def _shows(self, case: Case) -> PlayedCase | None:
        if not self._fit:
            return None
        played = self._bench.attempt(case)
        if not played.breaches:
            return None
        self._fit = self._bench.mend(played)
        problem = played.breaches[0].problem
        stops = rank(problem) == self._rank == rank(STOPPED)  # In whichever way.
        same = stops or problem == self._found.breaches[0].problem
        return played if same or rank(problem) < self._rank else None

    def _count(
        self, case: Case, enough: int, rare_s: float = _RARE_S
    ) -> tuple[int, int, PlayedCase | None]:
        """How often it shows, in how many tries. A rare fault gets more of them."""
        repeats, tries, shown, started_s = 0, 0, None, time.monotonic()
        while self._fit and tries < (enough if repeats else _MOST_COUNTED):
            spent_s = time.monotonic() - started_s
            if tries >= 2 and spent_s > (_COUNTING_S if repeats else rare_s):
                break
            played = self._shows(case)
            repeats, tries, shown = repeats + bool(played), tries + 1, played or shown
        return repeats, tries, shown

    def _smaller(self, played: PlayedCase) -> Iterator[tuple[Call, ...]]:
        """The boldest cuts first."""
        calls, breach = played.case.calls, played.breaches[0]

        def with_one(number: int, **changes: object) -> tuple[Call, ...]:
            changed = structs.replace(calls[number], **changes)
            return (*calls[:number], changed, *calls[number + 1 :])

        owners = [n for n, call in enumerate(played.sent) if breach.wrong.owner in call.texts]
        leavers = [n for n, call in enumerate(calls) if call.leaves_ms is not None]
        for others in (owners[:1], owners[:1] + leavers[:1], [*played.refused][:1]):
            involved = sorted({breach.call, *others} - {len(calls)})
            if 0 < len(involved) < len(calls):
                yield _tidy([calls[number] for number in involved])
        # It may take a full batch, and not many callers.
        if len(calls) > FEW_CALLS and not self._bench.target.traits.one_text:
            for parts in (1, 2):
                shares = (calls[start::parts] for start in range(parts))
                yield tuple(Call(tuple(t for c in share for t in c.texts)) for share in shares)
        for number, call in enumerate(calls):  # Such calls are quick to judge and to write down.
            if len(call.texts) > _FEW_TEXTS and not is_regular(call.texts):
                three = sorted(self._bench.known, key=len)[:9:4]
                for short in regular(len(call.texts), three):
                    yield with_one(number, texts=short)
        yield from map(_tidy, _without_parts(calls))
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
        spare = sorted(spare, key=len)[:1] if not played.case.distinct else []
        for text in sorted(texts, key=is_ordinary) if len(texts) <= _FEW_TEXTS else ():
            if spare and (not is_ordinary(text) or len(text) > 2 * len(spare[0]) + 20):
                yield rewritten(calls, lambda old: spare[0] if old == text else old)  # noqa: B023


def _without_parts(items: Sequence[T]) -> Iterator[list[T]]:
    """Less a half, then less a quarter, and so on. A long list loses only its end."""
    size = len(items) // 2 or len(items) - 1
    while size:
        starts = range(0, len(items), size)
        for start in (len(items) - size, *(starts if len(items) <= _FEW_TEXTS else ())):
            yield [*items[:start], *items[start + size :]]
        size //= 2


def _tidy(calls: Sequence[Call]) -> tuple[Call, ...]:
    steps = list(dict.fromkeys(call.step for call in calls))
    return tuple(structs.replace(call, step=steps.index(call.step)) for call in calls)
