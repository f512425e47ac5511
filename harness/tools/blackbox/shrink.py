"""From a case that shows a fault to the fewest calls that still do, and a script that is run."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from msgspec import structs

from harness.scheduling.request import NS_PER_MS
from harness.tools.blackbox import record as problems
from harness.tools.blackbox import script
from harness.tools.blackbox.cases import TAG, Case, is_ordinary
from harness.tools.blackbox.checking import CaseRunner, PlayedCase
from harness.tools.blackbox.function import NO_ADDRESS
from harness.tools.blackbox.record import Call, Reproducer, lone_call, rank
from harness.tools.blackbox.target import FIRST_TEXT

_SHRINKING_S, _LATENCIES = 12.0, 200
"""A slow target gets the time of so many lone calls, if that is longer."""
_RARE_S, _LEAST_S = 2.0, 0.1
"""How long a case is repeated: at most, since a fault may be rare or need wear; and at least."""
_COUNTED, _FEW, _MOST_EARLIER_TEXTS = 10, 12, 20_000
_STOPS = rank(problems.STOPPED)

T = TypeVar("T")


@dataclass(frozen=True)
class _Shown:
    played: PlayedCase
    repeats: int = 0
    tries: int = 0
    seconds: float = 0
    """Of the tries that showed nothing."""

    @property
    def holds_the_owner(self) -> bool:
        """If not, a stray vector came from an earlier try, so the case is not all its cause."""
        return bool(_places(self.played.case, self.played.breaches[0].owner))


class Shrinker:
    def __init__(self, runner: CaseRunner, write: Callable[[int], str]) -> None:
        """`write` makes up a text of so many words."""
        self._runner, self._write, self._fit = runner, write, True
        self._problem, self._until_s = "", 0.0

    def reproducer(self, found: PlayedCase, earlier: Sequence[Case]) -> Reproducer | None:
        """Return the smallest case whose script fails. None if only the user's texts show it."""
        runner, self._problem = self._runner, found.breaches[0].problem
        target, self._fit = runner.target, runner.mend(found)
        spare_s = max(_SHRINKING_S, _LATENCIES * runner.profile.latency_s)
        self._until_s = time.monotonic() + spare_s + 3 * target.timeouts.loading_s
        tries = (self._shows(case, _RARE_S) for case in self._starts(found, earlier))
        start = next(filter(None, tries), None)
        larger = [start] if start else []
        larger += [] if found.case.ids else [_Shown(found, tries=int(self._fit))]
        if not larger:
            return None
        shown = [self._counted(self._smallest(start)), *larger] if start else larger
        cases = [self._record(each, len(found.case.calls)) for each in shown]
        if NO_ADDRESS in target.client() or (target.traits.is_url and not self._fit):
            return cases[0]
        target.close()  # The script may need its port, or its device.
        runner.alone.target.close()
        patience_s = 30 + 4 * target.timeouts.loading_s
        for case in {each.script: each for each in cases}.values():
            if script.script_fails(case.script, patience_s, target.tick):
                return structs.replace(case, script_fails=True)
        return structs.replace(cases[-1], script_fails=False)

    def _starts(self, found: PlayedCase, earlier: Sequence[Case]) -> Iterator[Case]:
        """Yield the case, and then the case after more and more of what came before it."""
        case = found.case
        if case.ids:
            stand_ins = {t: f"{TAG} {self._write(max(len(t.split()) - 3, 1))}" for t in case.texts}
            yield replace(case.rewritten(stand_ins.__getitem__), ids=())
            return
        yield case
        owner = found.breaches[0].owner
        holders = [
            replace(before, calls=(lone_call(owner),))
            for before in earlier
            if owner is not None and _places(before, owner)
        ]
        histories = holders[:1], earlier[-3:], earlier[-30:], earlier
        for before in histories if self._runner.target.restarts else ():
            steps = [
                structs.replace(call, step=1000 * number + call.step)
                for number, each in enumerate([*before, case])
                for call in each.calls
            ]
            if sum(len(call.texts) for call in steps) < _MOST_EARLIER_TEXTS:
                yield replace(case, calls=_tidy(steps), cold=True, read_words=0)

    def _shows(self, case: Case, seconds: float) -> _Shown | None:
        """Repeat a case, with new texts, until it shows the fault or a worse one."""
        runner, started_s = self._runner, time.monotonic()
        for tries in count(1):
            spent_s = time.monotonic() - started_s
            if not self._fit or (tries > 1 and spent_s > seconds):
                break
            fresh = replace(case, cold=False).renewed(runner.draw)
            played = runner.attempt(case if case.cold and tries == 1 else fresh)
            if played.breaches:
                self._fit, problem = runner.mend(played), played.breaches[0].problem
                stops = rank(problem) == rank(self._problem) == _STOPS  # In whichever way.
                if stops or problem == self._problem or rank(problem) < rank(self._problem):
                    played = replace(played, case=replace(played.case, cold=case.cold))
                    return _Shown(played, 1, tries, spent_s)
        return None

    def _smallest(self, best: _Shown) -> _Shown:
        smaller, tried = self._smaller(best.played), set()
        while self._fit and time.monotonic() < self._until_s and (case := next(smaller, None)):
            plain = case.rewritten(lambda text: text.replace(case.tag, TAG)).calls
            if case.calls and case != best.played.case and (plain, case.cold) not in tried:
                tried.add((plain, case.cold))
                worn = rank(self._problem) == _STOPS and len(best.played.case.calls) > 4
                seconds = _RARE_S if worn else min(_LEAST_S + 4 * best.seconds, _RARE_S)
                shown = self._shows(case, seconds)
                if shown and shown.holds_the_owner >= best.holds_the_owner:
                    best, smaller = shown, self._smaller(shown.played)
        return best

    def _counted(self, best: _Shown) -> _Shown:
        """Count how often it shows."""
        until_s = time.monotonic() + _RARE_S / 2
        while self._fit and best.tries < _COUNTED and time.monotonic() < until_s:
            shown = self._shows(best.played.case, 0)
            best = replace(best, repeats=best.repeats + bool(shown), tries=best.tries + 1)
        return best

    def _smaller(self, played: PlayedCase) -> Iterator[Case]:
        """Yield simpler cases, the boldest cuts first."""
        case, breach = played.case, played.breaches[0]
        # A target that stops shows it in the last call, or else the next case would get the blame.
        kept = case.calls[-1:] if rank(self._problem) == _STOPS and case.calls[1:] else ()
        calls = case.calls[: len(case.calls) - len(kept)]

        def of(others: Sequence[Call]) -> Case:
            return replace(case, calls=_tidy([*others, *kept]))

        def with_one(number: int, **changes: object) -> Case:
            changed = structs.replace(calls[number], **changes)
            return of([*calls[:number], changed, *calls[number + 1 :]])

        owners = [place[0] for place in _places(case, breach.owner)][:1]
        if owners:  # With no company at all, only what the target remembers can be to blame.
            pair = breach.owner, case.calls[breach.call].keys[breach.text]
            yield of([structs.replace(lone_call(k), step=n) for n, k in enumerate(pair) if k])
        leavers = [n for n, reply in enumerate(played.replies) if reply.ending == "left"]
        victim = {breach.call, *owners}
        odd = [{*leavers[:1]}, {*[*played.refused][:1]}]
        for chosen in (*(odd if kept else ()), victim, *(victim | each for each in odd)):
            if few := [call for number, call in enumerate(calls) if number in chosen]:
                yield of(few)
        if len(calls) > 4 and not (self._runner.target.traits.one_text or leavers or case.cold):
            together = [text for call in calls for text in call.texts]  # It may take a full batch.
            yield of([Call(tuple(together))])
        yield from map(of, _without_parts(calls))
        if case.read_words:
            return
        numbers = {text: n for n, text in enumerate(dict.fromkeys(case.texts))}
        lengths = sorted(set(map(len, numbers)))

        def as_long(text: str) -> str:
            """Write a numbered text that sorts by length as this one does."""
            return f"{case.tag} {'word ' * lengths.index(len(text))}{numbers[text]}"

        yield case.rewritten(lambda text: f"{case.tag} {numbers[text]}")
        yield of([structs.replace(call, texts=call.texts[:1]) for call in calls])
        told = {breach.owner, *case.calls[breach.call].texts[breach.text : breach.text + 1]}
        less = [structs.replace(c, texts=tuple(t for t in c.texts if t in told)) for c in calls]
        yield of([call for call in less if call.texts])
        for number, call in enumerate(calls):
            yield from (with_one(number, texts=tuple(t)) for t in _without_parts(call.texts))
        for number in range(min(len(calls), _FEW)):
            for name, usual in (("leaves_ms", None), ("after_ms", 0), ("overwrites", False)):
                yield with_one(number, **{name: usual})
        if _trigger(played) == "first_calls":
            yield replace(case, cold=False)
        if len(numbers) <= _FEW:
            yield case.rewritten(as_long)
            for text in (each for each in numbers if not is_ordinary(each) or len(each) > 60):
                yield case.rewritten(lambda old: as_long(old) if old == text else old)  # noqa: B023

    def _record(self, shown: _Shown, shrunk_from: int) -> Reproducer:
        played, breach = shown.played, shown.played.breaches[0]
        case, replies = played.case, played.replies
        sent = sum(reply.ending != "unsent" for reply in replies)
        if breach.problem == problems.TIMEOUT and sent > 1 and replies[-1].ending == "unsent":
            case, replies = replace(case, calls=case.calls[:sent]), replies[:sent]
            played = replace(played, case=case, replies=replies)
        zero_ns = min(reply.start_ns for reply in replies if reply.start_ns)

        def ms(ns: int) -> float:
            return round(max(ns - zero_ns, 0) / NS_PER_MS, 2)

        others = [p for p in _places(case, breach.owner) if p != (breach.call, breach.text)]
        return Reproducer(
            problem=breach.problem,
            trigger=_trigger(played),
            calls=case.rewritten(lambda t: t.encode(errors="backslashreplace").decode()).calls,
            victim=(breach.call, breach.text),
            owner=next(iter(others), None),
            refused=tuple(sorted(played.refused)),
            repeats=shown.repeats,
            tries=shown.tries,
            shrunk_from=shrunk_from,
            script=script.write_script(played, self._runner),
            spans=tuple((ms(reply.start_ns), ms(reply.end_ns), reply.ending) for reply in replies),
        )


def _places(case: Case, key: str | None) -> list[tuple[int, int]]:
    return [(number, place) for number, place, each in case.keyed() if each == key]


def _trigger(played: PlayedCase) -> str:
    """Name the rarest thing that shrinking has left in a case."""
    case, calls, texts = played.case, played.case.calls, set(played.case.texts)
    numbered = all(re.fullmatch(rf"{case.tag} (word )*\d+", text) for text in texts)
    company = len({call.step for call in calls}) < len(calls)
    signs = {
        "overwriting": any(call.overwrites for call in calls),
        "leaving": any(call.leaves_ms is not None for call in calls),
        "empty_call": not all(call.texts for call in calls),
        "refused_text": bool(played.refused),
        "silence": any(call.after_ms > 200 and call.step for call in calls),
        "other_function": len({call.function for call in calls}) > 1,
        "first_calls": case.cold and company and not any(call.step for call in calls[:-1]),
        "other_call": played.breaches[0].problem == problems.CHANGED,
        "large_call": any(len(call.texts) > 4 for call in calls),
        "repeated_text": len(texts) < len(case.texts),
        "similar_texts": case.topic == "similar_texts" and not numbered and len(texts) > 1,
        "unusual_text": not all(map(is_ordinary, texts - {FIRST_TEXT})),
        "unequal_lengths": numbered and len({text.count(" ") for text in texts}) > 1,
        "company": company,
        "several_texts": any(len(call.texts) > 1 for call in calls),
    }
    plain = "other_call" if len(calls) > 1 else "lone_call"
    return next((trigger for trigger, seen in signs.items() if seen), plain)


def _without_parts(items: Sequence[T]) -> Iterator[list[T]]:
    """Yield it less a half, then less a quarter, and so on. A long list loses only its ends."""
    size = len(items) // 2
    while size:
        starts = range(0, len(items), size)
        for start in (len(items) - size, *(starts if len(starts) <= _FEW else (0,))):
            yield [*items[:start], *items[start + size :]]
        size //= 2


def _tidy(calls: Sequence[Call]) -> tuple[Call, ...]:
    steps = {step: n for n, step in enumerate(dict.fromkeys(call.step for call in calls))}
    return tuple(structs.replace(call, step=steps[call.step]) for call in calls)
