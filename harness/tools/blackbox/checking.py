"""Plays one case on a target, and says what went wrong in it.

Invariants:
- A call that its caller left is owed nothing. Any other is owed its vectors or an error.
- A text that fails alone, each time, is refused, and so may any call be that holds it.
- Any other error is a fault, unless its type or its status says that it is on purpose.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import median

import numpy as np

from harness.measuring.metrics.equality import Vector, cosine, defect
from harness.scheduling.request import NS_PER_S
from harness.tools.blackbox import cases
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.cases import TAG, Case, Profile, closed, is_ordinary, is_plain
from harness.tools.blackbox.judge import TOLERANCE, Breach, Judge
from harness.tools.blackbox.record import Call, lone_call, rank
from harness.tools.blackbox.target import FIRST_TEXT, NULL, OVERWRITTEN, Reply, Row, Target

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
class PlayedCase:
    case: Case
    replies: list[Reply]
    breaches: list[Breach] = field(default_factory=list)
    """The worst first."""
    refused: dict[int, str] = field(default_factory=dict)
    """The calls that hold a text which is refused alone too, with its error."""

    @property
    def rank(self) -> float:
        """Of its worst problem."""
        return rank(self.breaches[0].problem) if self.breaches else math.inf

    @property
    def seconds(self) -> float:
        sent = [reply for reply in self.replies if reply.start_ns]
        return (max(r.end_ns for r in sent) - min(r.start_ns for r in sent) + 1) / NS_PER_S

    def rows(self) -> Iterator[tuple[int, int, str, Row]]:
        """Yield each answered text's call, place, key and row."""
        for number, place, key in self.case.keyed():
            if rows := self.replies[number].rows:
                yield number, place, key, rows[place]


class CaseRunner:
    def __init__(self, target: Target, judge: Judge, draw: random.Random) -> None:
        self.target, self.judge, self.alone, self.draw = target, judge, judge.alone, draw
        self.profile = Profile()
        self.until_s = 0.0
        """When the search's budget ends."""
        self.cuts_below_words: int | None = None
        self.doubted: list[Case] = []
        """Cases that passed unchecked, and have since come under suspicion."""
        self._checked: set[str] = set()
        self._first_seen: dict[str, tuple[Vector, Case]] = {}
        self._holders: dict[int, str] = {}
        """The first text to get each vector, by the vector's hash."""
        self._served = self._limits_its_rate = False

    @property
    def has_a_copy(self) -> bool:
        """Say whether the answers alone come from a second process, which gets no other calls."""
        return self.alone.target is not self.target

    @property
    def trusts_its_cache(self) -> bool:
        """Say whether a wrong vector that a cache has kept would agree with itself."""
        own = self.judge.reference is self.alone and not self.has_a_copy
        return own and self.profile.cached and not self.alone.suffix

    def avoid_its_cache(self, first: Vector) -> None:
        """Keep the answers alone from the target's cache, where a swap would agree with itself."""
        if (copy := self.target.another()) is not None:
            self.alone.target, copy.timeouts = copy, self.target.timeouts
            theirs = copy.first_reply(copy.timeouts.patience_s(_LONE.calls, cold=True)).vector
            if theirs is not None and self.judge.agree(first, theirs):
                return
            copy.close()
        self.alone.target = self.target
        self.alone.takes_suffix = lambda text: is_ordinary(text) and not text.endswith(" ")
        self.alone.get_past_a_cache(*_LONE.renewed(self.draw).texts)

    def problem_of(self, reply: Reply) -> str:
        """Name what kept a call's first text from its vector."""
        raised = reply.is_error and not self.target.traits.is_url
        return problems.RAISED if raised else reply.outcome()[1] or ""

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
            self.profile.latency_s = self.target.timeouts.latency_s = max(median(new[:3]), 0.001)
            self.profile.cached, self._served = again[0] < _CACHE_HIT * new[0], True
        return played

    def attempt(self, case: Case, judge: Judge | None = None) -> PlayedCase:
        """Play and judge a case. Only what the given `judge` sees is counted."""
        if case.cold:
            self._restart()
        played = PlayedCase(case, replies := self.target.play(case.calls, cold=case.cold))
        found = [Breach(each.error, n) for n, each in enumerate(replies) if each.ending == "lost"]
        if not found and replies[-1].is_error and self._has_stopped():
            found = [Breach(problems.STOPPED, len(replies) - 1)]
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
            if self.has_a_copy:
                self._restart_the_copy()
            elif not found:
                lone = replace(case, calls=(lost[0],), ids=case.ids[:1], read_words=0)
                return PlayedCase(lone, [lost[1]], [Breach(lost[1].error)])
        return replace(played, breaches=sorted(found, key=lambda breach: rank(breach.problem)))

    def mend(self, played: PlayedCase) -> bool:
        """After a fault, make the target fit for another case, and say whether it is."""
        if not rank(problems.CHANGED) < played.rank <= GRAVE:
            return True
        stopped = any(rank(each.problem) == rank(problems.STOPPED) for each in played.breaches)
        self.target.timeouts.has_hung |= stopped
        if self._served and not (stopped and self.target.restarts):
            check = replace(_LONE, calls=closed([Call((f"{TAG} day train",))])).renewed(self.draw)
            if self.attempt(check).rank > GRAVE:
                return True
        if not self.target.restarts:
            return False
        self._restart()
        self.target.play(_LONE.calls, cold=True)
        return True

    def _restart(self) -> None:
        self.target.close()
        self._holders.clear()
        if not self.has_a_copy:  # A new process may have other random weights.
            self.alone.keep_only(())
            self._checked.clear()
            self._first_seen.clear()

    def _restart_the_copy(self) -> None:
        if self.has_a_copy:
            self.alone.target.close()
            self.alone.errors.clear()
            self.alone.target.play([Call((FIRST_TEXT,))], cold=True)

    def _play_anew(self, case: Case, calls: Sequence[Call]) -> list[Reply]:
        """Play calls made of a case's texts, with words in them that no cache has met."""
        return self.target.play(replace(case, calls=tuple(calls)).renewed(self.draw).calls)

    def _has_stopped(self) -> bool:
        """Wait for it to serve again. It may be busy with callers who left, or limit its rate."""
        started_s, pause_s = time.monotonic(), self.profile.latency_s
        while (reply := self._play_anew(_LONE, _LONE.calls)[0]).ending != "answered":
            waited_s = time.monotonic() - started_s
            patient = reply.ending == "busy" and not self.target.timeouts.has_hung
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
            return self.problem_of(reply)

        return [Breach(problem(replies[number]), number) for number in blamed]

    def _refusal(self, case: Case, call: Call, reply: Reply, *, thorough: bool) -> str | None:
        """Return the error that one of the call's texts gets alone, each time."""
        if not call.texts:
            return reply.error
        keys = dict(zip(call.texts, call.keys, strict=True))
        suspects = sorted(keys, key=lambda text: (is_plain(text), -len(text)))
        if not thorough and not case.ids:
            lone = len(case.calls) <= _FEW or reply.ending in ("failed", "refused")
            suspects = [text for text in suspects if lone and not is_ordinary(text)][:_FEW]
        for text in suspects if case.ids else suspects[:_SUSPECTS]:
            if self.alone.vector(keys[text]) is not None:
                continue
            # New words, since a cache may keep an error. A good text shows that it still serves.
            again = replace(case, calls=closed([lone_call(keys[text])])).renewed(self.draw)
            bad, good = self.alone.target.play(again.calls, cold=True)
            if bad.is_error and good.rows and keys[text] in self.alone.errors:
                if not case.ids:
                    self.profile.refused[text.replace(case.tag, TAG)] = bad.error
                return bad.error
            if bad.is_error and not good.rows:  # The reference is worn out, or at its limit.
                self._restart_the_copy()
                return None if is_ordinary(text) else reply.error
        return None

    def _is_too_large(self, case: Case, call: Call) -> bool:
        """Say whether a call that got a status of refusal gets one when it comes alone."""
        lone = Call(call.texts, function=call.function)
        return len(call.texts) > 1 and self._play_anew(case, [lone])[0].is_error

    def _follows_the_refused_text(self, played: PlayedCase) -> bool:
        """Say whether good calls are turned away with it each time, and never under more load."""
        case, good = played.case, [n for n in range(len(played.replies)) if n not in played.refused]
        calls = [
            Call(tuple(f"{case.tag} {n} {k}" for k in range(len(call.texts))), call.step)
            if n in played.refused
            else call
            for n, call in enumerate(case.calls)
        ]
        control = Call((f"{case.tag} more",)), *calls
        for _ in range(3):
            if any(reply.is_error for reply in self._play_anew(case, control)):
                return False
            replies = self._play_anew(case, case.calls)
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
            largest = max((call.keys for call in case.calls), key=len)
            ends = [key for key in (*largest[:1], *largest[-1:]) if key in others]
            self._check(suspects[::-1], _SEEKING_S / 3)
            sample = ends + self.draw.sample(others, len(others))
            self._check(sample, max(_CHECKING_S, min(played.seconds / 2, 0.3)))

    def _check(self, keys: Sequence[str], seconds: float) -> None:
        until_s, reference = time.monotonic() + seconds, self.judge.reference
        for number, key in enumerate(dict.fromkeys(k for k in keys if k not in self._checked)):
            if number > 2 and time.monotonic() > until_s:
                return
            self.target.tick()
            if reference.vector(key) is not None or self.judge.refusal(key):
                self._checked.add(key)
            elif key in self.alone.errors and self.alone.errors[key].ending == "busy":
                return

    def _vectors(self, played: PlayedCase, judge: Judge, *, ask: bool) -> list[Breach]:
        case = played.case

        def candidates() -> list[str]:
            keys = [key for _, _, key in case.keyed()]
            self._check(keys if ask else (), _SEEKING_S)  # Whose it is, is worth a wait.
            return [key for key in dict.fromkeys(keys) if key in self._checked]

        wrong_in, found, steps = judge.among(candidates), [], dict[str, int]()
        overwrites = any(call.overwrites for call in case.calls)
        # A text's right vector may happen to start with the mark, but then every copy does.
        unmarked = {key for *_, key, row in played.rows() if overwrites and not _is_marked(row)}
        for number, place, key, row in played.rows():
            step, wrong = case.calls[number].step, None
            steps.setdefault(key, step)
            if isinstance(row, str):
                in_band = row == NULL and not is_ordinary(key) and self.alone.vector(key) is None
                wrong = None if in_band else Breach(row)
            elif place == played.replies[number].changed:
                wrong = Breach(problems.SHARED if overwrites else problems.CHANGED)
            elif overwrites and _is_marked(row) and key in unmarked:
                wrong = Breach(problems.SHARED)
            else:
                holder = self._holders.setdefault(hash(row.tobytes()), key)
                wrong = wrong_in(key, row) if key in self._checked else self._unchecked(key, case)
                if holder != key and (wrong is None or steps.get(holder, -1) < step):
                    wrong = self._held_before(case, step, key, row, holder, wrong)
            if wrong is not None:
                found.append(replace(wrong, call=number, text=place))
        for n, breach in enumerate(found):
            if breach.problem == problems.MISPLACED:
                if not (ask and self._misreads(case, breach)):
                    break
                found[n] = replace(breach, problem=problems.DIFFERENT, owner=None)
        return found or list(self._cut(played))[:1]

    def _unchecked(self, key: str, case: Case) -> Breach | None:
        """A good text that gets no vector alone has not passed."""
        error = self.alone.errors.get(key) if self.judge.reference is self.alone else None
        if error is None or error.ending == "busy" or not (case.ids or is_ordinary(key)):
            return None
        return Breach(problems.NO_ANSWER_ALONE)

    def _held_before(
        self, case: Case, step: int, key: str, row: Vector, holder: str, wrong: Breach | None
    ) -> Breach | None:
        """Judge a vector that another text got first. A model may rightly give two texts one."""
        if wrong is None:
            told = self.trusts_its_cache and row.size >= _FEW and row.any() and not case.read_words
            stray = told and cases.differ_in_words(key, holder)
            return Breach(problems.MISPLACED, owner=holder) if stray else None
        if wrong.problem not in (problems.DEPENDS_ON_BATCH, problems.DIFFERENT):
            return wrong
        lone = sum(len(call.texts) for call in case.calls if call.step == step) == 1
        want = self.judge.reference.vector(key)
        far = want is not None and cosine(row, want) < 0.9
        stray = far or (lone and wrong.problem == problems.DEPENDS_ON_BATCH)
        return replace(wrong, problem=problems.MISPLACED if stray else wrong.problem, owner=holder)

    def _misreads(self, case: Case, breach: Breach) -> bool:
        """Say whether a text like this one gets a wrong vector even alone, and as a new text.

        Then no other text is to blame, though the target may read the two alike.
        """
        key = case.calls[breach.call].keys[breach.text]
        if self.judge.reference is self.alone or case.tag not in key:
            return False
        (call,) = replace(case, calls=(lone_call(key),)).renewed(self.draw).calls
        row = self.target.play([call])[0].vector
        if row is None or hash(row.tobytes()) in self._holders:
            return False
        wrong = self.judge.apart().among(list)(call.keys[0], row)
        return wrong is not None and wrong.problem == problems.DIFFERENT

    def _cut(self, played: PlayedCase) -> Iterator[Breach]:
        """Find texts that differ at one end alone, and got one vector."""
        vectors = [(n, key, row) for n, _, key, row in played.rows() if not isinstance(row, str)]
        # A wide tolerance would take a small true difference for none.
        slack, words = min(self.judge.tolerance, TOLERANCE), played.case.read_words
        for (_, first, theirs), (number, _, got) in combinations(vectors if words else (), 2):
            if got.shape == theirs.shape and np.allclose(got, theirs, rtol=0, atol=slack):
                least = _NO_CACHE_CUTS if self.trusts_its_cache else _NO_MODEL_CUTS
                if words <= least or self.target.traits.kind == "protocol":
                    yield Breach(problems.TRUNCATED, number, owner=first)
                else:
                    self.cuts_below_words = min(self.cuts_below_words or words, words)


def _is_marked(row: Row) -> bool:
    """Tell whether a vector starts with what a caller who overwrites its own puts there."""
    return not isinstance(row, str) and row[:1].tolist() == [OVERWRITTEN]
