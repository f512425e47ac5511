"""Plays one case on a target, and says what went wrong in it.

Invariants:
- A case that could do damage ends with an ordinary lone call, so that it gets the blame.
- A call that its caller left is owed nothing. Any other is owed its vectors or an error.
- An error is a fault only if the call's own texts and the load do not explain it.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from harness.measuring.metrics.equality import TRUNCATED, Vector
from harness.measuring.trials.fresh_texts import is_text
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.alone import SoloReference
from harness.tools.blackbox.judge import TOLERANCE, Judge, Wrong, defect
from harness.tools.blackbox.pace import Timeouts
from harness.tools.blackbox.record import Call, rank
from harness.tools.blackbox.target import Case, Reply, Target
from harness.tools.blackbox.texts import is_ordinary, new_start, rewritten

_SMALL = 8
"""So many texts can each be asked alone, and are no load to speak of."""
_SAMPLED = 4
_SEEKING_S = 1.5
"""The time for finding out whose vector a wrong one is."""
_TRIES, _CONVINCED = 12, 2


@dataclass(frozen=True)
class Breach:
    wrong: Wrong
    call: int
    text: int = 0

    @property
    def problem(self) -> str:
        return self.wrong.problem


@dataclass(frozen=True)
class PlayedCase:
    case: Case
    sent: tuple[Call, ...]
    """The case's calls with the texts that were really sent, and any closing call."""
    replies: list[Reply]
    breaches: list[Breach]
    """The worst first."""
    refused: frozenset[int] = frozenset()
    """The calls that hold a text which is refused alone too."""


@dataclass
class CaseRunner:
    target: Target
    alone: SoloReference
    judge: Judge
    pace: Timeouts
    tick: Callable[[], None]
    known: list[str]
    """Ordinary texts that the target answers, and whose vectors are known."""
    cached: bool = False
    doubted: list[Case] = field(default_factory=list)
    """Cases that passed unchecked, and have since come under suspicion."""
    _first_seen: dict[str, tuple[Vector, Case]] = field(default_factory=dict)
    _proven: frozenset[str] = frozenset()
    """Errors that were shown to come from a call's company, and not from load."""

    def play(self, calls: Sequence[Call]) -> list[Reply]:
        self.tick()
        replies = self.target.play(calls, self.pace.patience_s(calls), self.tick)
        self.pace.note(calls, replies)
        return replies

    def attempt(self, case: Case, judge: Judge | None = None) -> PlayedCase:
        """Only what the given `judge` sees is counted."""
        sent, judge = self._sent(case), judge or self.judge.apart()
        replies = self.play(sent)
        lost = [Breach(Wrong(reply.loss), n) for n, reply in enumerate(replies) if reply.is_lost]
        closed = len(sent) > len(case.calls)
        if not lost and (replies[-1] if closed else replies[0]).is_error and not self._serves():
            lost = [Breach(Wrong(problems.STOPPED), len(sent) - 1 if closed else 0)]
        if not lost and not case.distinct:
            self._learn(case, sent, replies)
        refused = frozenset(self._with_refused_texts(sent, replies, ask=not lost))
        played = PlayedCase(case, sent, replies, [], refused)
        found = [*lost, *self._vectors(played, judge, ask=not lost)]
        found += [] if lost else self._errors(played)
        if self.alone.lost and not found:
            (text, reply), self.alone.lost = self.alone.lost, None
            calls, wrong = (Call((text,)),), Wrong(reply.loss)
            return PlayedCase(replace(case, calls=calls), calls, [reply], [Breach(wrong, 0)])
        self.alone.lost = None
        return replace(played, breaches=sorted(found, key=lambda breach: rank(breach.problem)))

    def mend(self, played: PlayedCase) -> bool:
        """After a fault: whether the target is fit for another case, if need be by a restart."""
        if any(reply.is_lost for reply in played.replies):
            self.pace.has_hung = True
            if self.target.restart():
                return self.warm_up()
        ordinary = Case("recovery", (Call((random.choice(self.known),)),))
        gravest = rank(problems.DEPENDS_ON_BATCH)
        if all(rank(breach.problem) > gravest for breach in self.attempt(ordinary).breaches):
            return True
        return self.target.restart() and self.warm_up()

    def warm_up(self) -> bool:
        """After a restart. A new process may have other random weights, or another hash seed."""
        self.alone.keep_only(self.known)  # The others may have been asked when it was broken.
        (reply,) = self.target.play([Call((self.known[0],))], self.pace.longest_s, self.tick)
        before = self.alone.vector(self.known[0])
        if not (reply.vector is None or before is None or self.judge.agree(reply.vector, before)):
            self._first_seen.clear()
            self.alone.keep_only(())
            self.alone.learn(self.known)
        return not reply.is_lost

    def _sent(self, case: Case) -> tuple[Call, ...]:
        calls, texts, start = case.calls, case.texts, new_start()
        left = {call.step for call in calls if call.leaves_ms is not None}
        harmless = not left and len(texts) <= _SMALL and all(map(is_ordinary, texts))
        if self.cached and not case.exact:
            calls = rewritten(calls, lambda text: start + text if text.strip() else text)
        if harmless:
            return calls
        spare = next((text for text in self.known if text not in texts), self.known[0])
        # The batch of those who left is given time to end, and to do its damage.
        pause_ms = round(self.pace.latency_s * 1000, 1) * (calls[-1].step in left)
        return (*calls, Call((start * self.cached + spare,), calls[-1].step + 1, pause_ms))

    def _serves(self) -> bool:
        """It may still be busy with the calls of callers who left."""
        calls = [Call((new_start() + self.known[0],))]
        until_s, pause_s = time.monotonic() + self.pace.patience_s(calls), self.pace.latency_s
        while (reply := self.play(calls)[0]).is_error and time.monotonic() < until_s:
            time.sleep(pause_s := min(2 * pause_s + 0.005, 0.5))
        self.pace.has_hung |= reply.ending != "answered"
        return reply.ending == "answered"

    def _learn(self, case: Case, sent: Sequence[Call], replies: Sequence[Reply]) -> None:
        """Asks for the texts alone that have no reference yet.

        That takes too long for large calls. Their texts come again in other places of other
        calls, so only those are asked whose vectors then disagree. With a cache, a few are.
        """
        if not isinstance(reference := self.judge.reference, SoloReference):
            return
        new = {
            text: row
            for call, reply in zip(sent, replies, strict=True)
            for text, row in zip(call.texts, reply.rows, strict=False)
            if not reference.knows(text) and not isinstance(row, str)
        }
        asked = list(new)
        if len(new) > _SAMPLED and not case.ids:
            asked = [asked[0], *random.sample(asked[1:-2], _SAMPLED - 3), *asked[-2:]]
        if self._is_large(case) and not self.cached:
            seen = {text: self._first_seen.setdefault(text, (new[text], case)) for text in new}
            asked = [t for t in new if not self.judge.agree(new[t], seen[t][0])][:_SAMPLED]
            self.doubted += [seen[text][1] for text in asked[:1]]
        # Backwards, so that a cache which takes two texts for one keeps the other of them.
        reference.learn(reversed(asked))

    def _is_large(self, case: Case) -> bool:
        return len(case.texts) > len(self.known) and not case.ids

    def _with_refused_texts(
        self, sent: Sequence[Call], replies: Sequence[Reply], *, ask: bool
    ) -> Iterator[int]:
        for number, (call, reply) in enumerate(zip(sent, replies, strict=True)):
            suspects = [t for t in call.texts if len(call.texts) <= _SMALL or not is_ordinary(t)]
            if ask and reply.ending in ("refused", "failed"):
                self.alone.learn(suspects)
            errors = ((text, self.alone.errors.get(text)) for text in suspects)
            if any(
                error.ending == "refused" or (error.ending == "failed" and not is_ordinary(text))
                for text, error in errors
                if error is not None
            ):
                yield number

    def _vectors(self, played: PlayedCase, judge: Judge, *, ask: bool) -> list[Breach]:
        reference, texts = judge.reference, Case("", played.sent).texts

        def is_known(text: str) -> bool:
            return not isinstance(reference, SoloReference) or reference.knows(text)

        def candidates() -> list[str]:
            if ask and isinstance(reference, SoloReference):  # Whose it is, is worth a wait.
                reference.learn(texts[: round(_SEEKING_S / self.pace.latency_s) + _SMALL])
            return [text for text in dict.fromkeys(texts + self.known) if is_known(text)]

        wrong_in, found, seen = judge.among(candidates), [], {}
        for number, (call, reply) in enumerate(zip(played.sent, played.replies, strict=True)):
            for place, (text, row) in enumerate(zip(call.texts, reply.rows, strict=False)):
                wrong = None
                if isinstance(row, str) or place == reply.changed:
                    wrong = Wrong(row if isinstance(row, str) else problems.CHANGED)
                elif is_known(text) and not played.case.distinct:
                    wrong = wrong_in(text, row) or self._unmatched(text, played.case)
                elif is_ordinary(text) and (problem := defect(row, judge.size or row.size)):
                    wrong = Wrong(problem)
                if wrong is not None:
                    found.append(Breach(wrong, number, place))
                elif not isinstance(row, str):
                    seen[text] = number, place, row
        return found or list(self._alike(played.case, seen))[:1]

    def _unmatched(self, text: str, case: Case) -> Wrong | None:
        """A vector that could not be compared has not passed."""
        error = self.alone.errors.get(text) if self.judge.reference is self.alone else None
        if error is not None and error.ending != "busy" and (case.ids or is_ordinary(text)):
            return Wrong(problems.NO_ANSWER_ALONE)
        return None

    def _alike(self, case: Case, seen: dict[str, tuple[int, int, Vector]]) -> Iterator[Breach]:
        """Different texts with one vector: an end was cut off, or a cache has kept a swap."""
        if not case.distinct:
            telling = self.cached and self.judge.reference is self.alone and len(seen) <= _SMALL
            bags = {" ".join(sorted(t.split())): t for t in seen if telling and _is_words(t)}
            seen = {text: seen[text] for text in bags.values() if seen[text][2].size >= _SMALL}
        for (first, (*_, theirs)), (_, (call, place, got)) in combinations(seen.items(), 2):
            # A wide tolerance would take a small true difference for none.
            slack = min(self.judge.tolerance, TOLERANCE)
            if got.shape == theirs.shape and np.allclose(got, theirs, rtol=0, atol=slack):
                problem = TRUNCATED if case.distinct else problems.MISPLACED
                yield Breach(Wrong(problem, owner=first), call, place)

    def _errors(self, played: PlayedCase) -> Iterator[Breach]:
        theirs = {played.replies[number].error for number in played.refused}
        small = len(played.sent) <= 5 and sum(len(call.texts) for call in played.sent) <= _SMALL
        doubtful = []
        for number, (call, reply) in enumerate(zip(played.sent, played.replies, strict=True)):
            failure = reply.error if self.target.traits.is_url else problems.RAISED
            if number in played.refused:
                # A known protocol has a status for a refusal. What is not text is owed nothing.
                strict = self.target.traits.kind == "protocol" and all(map(is_text, call.texts))
                if strict and reply.ending == "failed":
                    yield Breach(Wrong(failure), number)
            elif call.leaves_ms is not None or reply.ending not in ("failed", "refused"):
                continue
            elif reply.ending == "failed":
                shared = reply.error in theirs
                yield Breach(Wrong(problems.FOR_A_NEIGHBOUR if shared else failure), number)
            elif (small or reply.error in theirs) and number < len(played.case.calls):
                doubtful.append(number)
        if doubtful and self._is_no_overload(played, doubtful):
            problem = problems.FOR_A_NEIGHBOUR if len(played.case.calls) > 1 else problems.RAISED
            yield from (Breach(Wrong(problem), number) for number in doubtful)

    def _is_no_overload(self, played: PlayedCase, numbers: Sequence[int]) -> bool:
        """Whether these refusals come again, and never do under a plain load that is heavier."""
        errors = {played.replies[number].error for number in numbers}
        if errors <= self._proven:
            return True
        case, again = played.case, 0
        good = [call for number, call in enumerate(played.sent) if number not in played.refused]
        longest = max((text for call in good for text in call.texts), key=len)
        for _ in range(_TRIES):
            sizes = [*(len(call.texts) for call in case.calls), 1]
            control = [Call(tuple(new_start() + longest for _ in range(n))) for n in sizes]
            if any(reply.ending != "answered" for reply in self.play(control)):
                return False
            replies = self.play(self._sent(case))
            again += any(replies[number].error in errors for number in numbers)
            if again == _CONVINCED:
                self._proven |= errors
                return True
        return False


def _is_words(text: str) -> bool:
    return is_ordinary(text) and not text[-1].isdecimal()
