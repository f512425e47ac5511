"""Plays one case on a target, and says what went wrong in it.

Invariants:
- A call that its caller left is owed nothing. Any other is owed its vectors or an error.
- A text that fails alone, each time, is refused, and so may any call be that holds it.
- Any other error is a fault, unless its type or its status says that it is on purpose.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import median

import numpy as np

from harness.measuring.metrics.equality import TRUNCATED, Vector, cosine
from harness.scheduling.request import NS_PER_S
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.cases import (
    TAG,
    Case,
    Profile,
    closed,
    differ_in_words,
    is_ordinary,
    is_plain,
)
from harness.tools.blackbox.judge import TOLERANCE, Judge, Wrong, defect
from harness.tools.blackbox.record import Call, rank
from harness.tools.blackbox.references import SoloReference, input_key
from harness.tools.blackbox.target import NULL, OVERWRITTEN, Reply, Target, Timeouts

GRAVE = rank(problems.FOR_A_NEIGHBOUR)
"""A fault as bad as this ends the search. One of a vector's values could hide a worse one."""
_LONE = Case("lone_calls", closed(()))
_CHECKING_S, _SEEKING_S = 0.04, 1.5
"""The least time for a case's references, and that for finding out whose vector a wrong one is."""
_RATE_WINDOW_S = 65
"""A limit on calls a minute has lifted by then."""
_FEW, _SUSPECTS = 8, 80
_CACHE_HIT = 0.75
"""A text that is answered again in less than this share of the time came from a cache."""
_NO_MODEL_CUTS, _NO_CACHE_CUTS = 24, 100
"""In words. A longer text may be cut, as most libraries do. A known protocol can refuse it."""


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
    replies: list[Reply]
    breaches: list[Breach] = field(default_factory=list)
    """The worst first."""
    refused: dict[int, str] = field(default_factory=dict)
    """The calls that hold a text which is refused alone too, with its error."""

    @property
    def seconds(self) -> float:
        sent = [reply for reply in self.replies if reply.start_ns]
        return (max(r.end_ns for r in sent) - min(r.start_ns for r in sent) + 1) / NS_PER_S

    def rows(self) -> Iterator[tuple[int, int, str, Vector | str]]:
        """Yield each answered text's call, place, key and row."""
        for number, (call, reply) in enumerate(zip(self.case.calls, self.replies, strict=True)):
            for place, (text, row) in enumerate(zip(call.texts, reply.rows, strict=False)):
                yield number, place, input_key(text, call.function), row


@dataclass
class CaseRunner:
    target: Target
    alone: SoloReference
    judge: Judge
    timeouts: Timeouts
    tick: Callable[[], None]
    draw: random.Random
    until_s: float = 0
    """When the search's budget ends."""
    profile: Profile = field(default_factory=Profile)
    cuts_below_words: int | None = None
    doubted: list[Case] = field(default_factory=list)
    """Cases that passed unchecked, and have since come under suspicion."""
    _checked: set[str] = field(default_factory=set)
    _first_seen: dict[str, tuple[Vector, Case]] = field(default_factory=dict)
    _holders: dict[int, str] = field(default_factory=dict)
    """The first text to get each vector, by the vector's hash."""
    _too_large: list[tuple[int, int]] = field(default_factory=list)
    _served: Case | None = None
    _limits_its_rate: bool = False

    @property
    def trusts_its_cache(self) -> bool:
        """Say whether a wrong vector that a cache has kept would agree with itself."""
        own = self.judge.reference is self.alone and self.alone.target is self.target
        return own and self.profile.cached and not self.alone.suffix

    def play(self, calls: Sequence[Call], *, cold: bool = False) -> list[Reply]:
        self.tick()
        return self.target.play(calls, self.timeouts.patience_s(calls, cold=cold), self.tick)

    def time_lone_calls(self) -> PlayedCase:
        """Learn a lone call's latency, and whether a repeated one is faster."""
        texts = [text for _ in range(6) for text in _LONE.renewed(self.draw).texts * 2]
        case = Case("lone_calls", tuple(Call((text,), step) for step, text in enumerate(texts)))
        played = self.attempt(case, self.judge)
        new, again = (
            sorted(reply.seconds for reply in played.replies[start::2] if reply.rows)
            for start in (0, 1)
        )
        if new and again:  # A busy machine only ever adds to a time.
            self.profile.latency_s = self.timeouts.latency_s = max(median(new[:3]), 0.001)
            self.profile.cached = again[0] < _CACHE_HIT * new[0]
            self._served = replace(case, calls=case.calls[:1])
        return played

    def attempt(self, case: Case, judge: Judge | None = None) -> PlayedCase:
        """Play and judge a case. Only what the given `judge` sees is counted."""
        if case.cold:
            self._restart()
        played = PlayedCase(case, replies := self.play(case.calls, cold=case.cold))
        found = [Breach(Wrong(reply.loss), n) for n, reply in enumerate(replies) if reply.is_lost]
        if not found and replies[-1].is_error and self._has_stopped():
            found = [Breach(Wrong(problems.STOPPED), len(replies) - 1)]
        for number, (call, reply) in enumerate(zip(case.calls, replies, strict=True)):
            errors = (self.profile.refused.get(t.replace(case.tag, TAG)) for t in call.texts)
            if reply.ending != "answered" and (error := next(filter(None, errors), None)):
                played.refused[number] = error
        if serving := not found:
            found += self._errors(played)
            self._check_some(played)
        found += self._vectors(played, judge or self.judge.apart(), ask=serving)
        if lost := self.alone.lost:
            self.alone.lost = None
            if self.alone.target is not self.target:
                self.alone.restart()
            elif not found:
                lone = replace(case, calls=(lost[0],), ids=case.ids[:1], read_words=0)
                return PlayedCase(lone, [lost[1]], [Breach(Wrong(lost[1].loss), 0)])
        return replace(played, breaches=sorted(found, key=lambda breach: rank(breach.problem)))

    def mend(self, played: PlayedCase) -> bool:
        """After a fault, make the target fit for another case, and say whether it is."""
        if not rank(problems.CHANGED) < rank(played.breaches[0].problem) <= GRAVE:
            return True
        stopped = any(rank(each.problem) == rank(problems.STOPPED) for each in played.breaches)
        self.timeouts.has_hung |= stopped
        if self._served and not (stopped and self.target.restarts):
            check = replace(self._served, calls=closed(self._served.calls)).renewed(self.draw)
            if all(rank(each.problem) > GRAVE for each in self.attempt(check).breaches):
                return True
        if not self.target.restarts:
            return False
        self._restart()
        self.play(_LONE.calls, cold=True)
        return True

    def _restart(self) -> None:
        self.target.close()
        self._holders.clear()
        if self.alone.target is self.target:  # A new process may have other random weights.
            self.alone.keep_only(())
            self._checked.clear()
            self._first_seen.clear()

    def _has_stopped(self) -> bool:
        """Wait for it to serve again. It may be busy with callers who left, or limit its rate."""
        started_s, pause_s = time.monotonic(), self.profile.latency_s
        while (reply := self.play(_LONE.renewed(self.draw).calls)[0]).ending != "answered":
            waited_s = time.monotonic() - started_s
            patient = reply.ending == "busy" and not self.timeouts.has_hung
            if patient and (self._limits_its_rate or not self._served):
                if time.monotonic() > self.until_s:
                    return False
            elif waited_s > (_RATE_WINDOW_S if patient else 1):
                return True
            time.sleep(pause_s := min(2 * pause_s, 0.5))
        self._limits_its_rate |= time.monotonic() - started_s > 2
        return False

    def _errors(self, played: PlayedCase) -> list[Breach]:
        """Note which calls hold a refused text, and return the errors that nothing excuses."""
        case, replies, blamed = played.case, played.replies, list[int]()
        if not any(reply.is_error for reply in replies):
            return []
        for number, (call, reply) in enumerate(zip(case.calls, replies, strict=True)):
            accused = reply.ending in ("failed", "refused")
            if reply.ending != "answered" and number not in played.refused:
                thorough = accused and len(blamed) < 3
                if (error := self._refusal(case, call, reply, thorough=thorough)) is not None:
                    played.refused[number] = error
                elif accused and not (reply.ending == "refused" and self._is_too_large(case, call)):
                    blamed.append(number)
        theirs = set(played.refused.values())
        shed = [
            number
            for number, reply in enumerate(replies)
            if reply.ending == "busy" and reply.error in theirs and number not in played.refused
        ]
        if shed and len(case.texts) <= _FEW and self._follows_the_refused_text(played):
            blamed += shed

        def problem(reply: Reply) -> str:
            if reply.error in theirs or (reply.ending == "refused" and len(replies) > 2):
                return problems.FOR_A_NEIGHBOUR
            return reply.error if self.target.traits.is_url else problems.RAISED

        return [Breach(Wrong(problem(replies[number])), number) for number in blamed]

    def _refusal(self, case: Case, call: Call, reply: Reply, *, thorough: bool) -> str | None:
        """Return the error that one of the call's texts gets alone, each time."""
        if not call.texts:
            return reply.error
        suspects = sorted(dict.fromkeys(call.texts), key=lambda text: (is_plain(text), -len(text)))
        if not thorough and not case.ids:
            lone = len(case.calls) <= _FEW or reply.ending in ("failed", "refused")
            suspects = [text for text in suspects if lone and not is_ordinary(text)][:_FEW]
        for text in suspects if case.ids else suspects[:_SUSPECTS]:
            if self.alone.vector(input_key(text, call.function)) is not None:
                continue
            # New words, since a cache may keep an error. A good text shows that it still serves.
            lone_call = Call((text,), function=call.function)
            again = replace(case, calls=closed([lone_call])).renewed(self.draw).calls
            bad, good = self.alone.play(again)
            if bad.is_error and good.rows and input_key(text, call.function) in self.alone.errors:
                if not case.ids:
                    self.profile.refused[text.replace(case.tag, TAG)] = bad.error
                return bad.error
            if bad.is_error and not good.rows:  # The reference is worn out, or at its limit.
                self.alone.restart()
                return None if is_ordinary(text) else reply.error
        return None

    def _is_too_large(self, case: Case, call: Call) -> bool:
        """Say whether a call that got a status of refusal gets one when it comes alone."""
        size = len(call.texts), sum(map(len, call.texts))
        if any(size[0] >= texts and size[1] >= length for texts, length in self._too_large):
            return True
        lone = replace(case, calls=(Call(call.texts, function=call.function),))
        if too_large := size[0] > 1 and self.play(lone.renewed(self.draw).calls)[0].is_error:
            self._too_large.append(size)
        return too_large

    def _follows_the_refused_text(self, played: PlayedCase) -> bool:
        """Say whether good calls are turned away with it each time, and never under more load."""
        case, good = played.case, [n for n in range(len(played.replies)) if n not in played.refused]
        calls = [
            Call(tuple(f"{case.tag} {n} {k}" for k in range(len(call.texts))), call.step)
            if n in played.refused
            else call
            for n, call in enumerate(case.calls)
        ]
        control = replace(case, calls=(Call((f"{case.tag} more",)), *calls))
        for _ in range(3):
            if any(reply.is_error for reply in self.play(control.renewed(self.draw).calls)):
                return False
            replies = self.play(case.renewed(self.draw).calls)
            if not any(replies[number].is_error for number in good):
                return False
        return True

    def _check_some(self, played: PlayedCase) -> None:
        """Get the references of the suspect texts, and of as many others as there is time for.

        A vector is suspect if another text has had it, or if its text has had another.
        """
        case, suspects, others = played.case, list[str](), list[str]()
        holders: dict[int, str] = {}
        for _, _, key, row in played.rows():
            if key in self._checked:
                continue
            if isinstance(row, str) or defect(row, self.judge.size or row.size):
                suspects.append(key)
                continue
            digest = hash(row.tobytes())
            holder = self._holders.get(digest) or holders.setdefault(digest, key)
            first, where = row, case
            if case.tag not in key and not case.ids:
                first, where = self._first_seen.setdefault(key, (row, case))
            if changed := not self.judge.agree(row, first):
                self.doubted = [where]
            (suspects if changed or holder != key else others).append(key)
        # Backwards, so that a cache which takes two texts for one keeps the other of them.
        if case.ids:
            self._check([*reversed(others + suspects)], float("inf"))
        else:
            largest = max(case.calls, key=lambda call: len(call.texts))
            ends = [input_key(t, largest.function) for t in largest.texts[:1] + largest.texts[-1:]]
            self._check(suspects[::-1], _SEEKING_S / 3)
            sample = [key for key in ends if key in others] + self.draw.sample(others, len(others))
            self._check(sample, max(_CHECKING_S, min(played.seconds / 2, 0.3)))

    def _check(self, keys: Sequence[str], seconds: float) -> None:
        until_s, reference = time.monotonic() + seconds, self.judge.reference
        for number, key in enumerate(dict.fromkeys(k for k in keys if k not in self._checked)):
            if number > 2 and time.monotonic() > until_s:
                return
            self.tick()
            if reference.vector(key) is not None or reference.refusal(key):
                self._checked.add(key)
            elif key in self.alone.errors and self.alone.errors[key].ending == "busy":
                return

    def _vectors(self, played: PlayedCase, judge: Judge, *, ask: bool) -> list[Breach]:
        case, rows = played.case, list(played.rows())

        def candidates() -> list[str]:
            keys = [input_key(text, call.function) for call in case.calls for text in call.texts]
            self._check(keys if ask else (), _SEEKING_S)  # Whose it is, is worth a wait.
            return [key for key in dict.fromkeys(keys) if key in self._checked]

        wrong_in, found, steps = judge.among(candidates), [], dict[str, int]()
        overwrites = any(call.overwrites for call in case.calls)
        for number, place, key, row in rows:
            step, wrong = case.calls[number].step, None
            steps.setdefault(key, step)
            if isinstance(row, str):
                in_band = row == NULL and not is_ordinary(key) and self.alone.vector(key) is None
                wrong = None if in_band else Wrong(row)
            elif place == played.replies[number].changed:
                wrong = Wrong(problems.SHARED if overwrites else problems.CHANGED)
            elif overwrites and row[:1].tolist() == [OVERWRITTEN]:
                wrong = Wrong(problems.SHARED)
            else:
                holder = self._holders.setdefault(hash(row.tobytes()), key)
                wrong = wrong_in(key, row) if key in self._checked else self._unchecked(key, case)
                if holder != key:
                    earlier = steps.get(holder, -1) < step
                    wrong = self._held_before(case, step, key, row, holder, wrong, earlier=earlier)
            if wrong is not None:
                found.append(Breach(wrong, number, place))
        return found or list(self._cut(case, rows))[:1]

    def _unchecked(self, key: str, case: Case) -> Wrong | None:
        """A good text that gets no vector alone has not passed."""
        error = self.alone.errors.get(key) if self.judge.reference is self.alone else None
        if error is None or error.ending == "busy" or not (case.ids or is_ordinary(key)):
            return None
        return Wrong(problems.NO_ANSWER_ALONE)

    def _held_before(
        self, case: Case, step: int, key: str, row: Vector, holder: str, wrong: Wrong | None,
        *, earlier: bool,
    ) -> Wrong | None:  # fmt: skip
        """Judge a vector that another text got first. A model may rightly give two texts one."""
        if wrong is None:
            told = self.trusts_its_cache and row.size >= _FEW and row.any() and not case.read_words
            stray = told and differ_in_words(key, holder)
            return Wrong(problems.MISPLACED, None, holder) if stray else None
        if wrong.problem not in (problems.DEPENDS_ON_BATCH, problems.DIFFERENT) or not earlier:
            return wrong
        lone = sum(len(call.texts) for call in case.calls if call.step == step) == 1
        want = self.judge.reference.vector(key)
        far = want is not None and cosine(row, want) < 0.9
        stray = far or (lone and wrong.problem == problems.DEPENDS_ON_BATCH)
        return replace(wrong, problem=problems.MISPLACED if stray else wrong.problem, owner=holder)

    def _cut(
        self, case: Case, rows: Sequence[tuple[int, int, str, Vector | str]]
    ) -> Iterator[Breach]:
        """Find texts that differ at one end alone, and got one vector."""
        vectors = [(n, key, row) for n, _, key, row in rows if not isinstance(row, str)]
        # A wide tolerance would take a small true difference for none.
        slack, words = min(self.judge.tolerance, TOLERANCE), case.read_words
        for (_, first, theirs), (number, _, got) in combinations(vectors if words else (), 2):
            if got.shape == theirs.shape and np.allclose(got, theirs, rtol=0, atol=slack):
                least = _NO_CACHE_CUTS if self.trusts_its_cache else _NO_MODEL_CUTS
                if words <= least or self.target.traits.kind == "protocol":
                    yield Breach(Wrong(TRUNCATED, owner=first), number)
                else:
                    self.cuts_below_words = min(self.cuts_below_words or words, words)
