"""Takes a target through every scenario, and shrinks the worst fault that it finds."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from msgspec import structs

from harness.measuring.metrics.equality import TRUNCATED
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS
from harness.measuring.verdict.coverage import Obstacle, Topic, Untested
from harness.scheduling.request import NS_PER_MS, NS_PER_S
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.alone import SoloReference
from harness.tools.blackbox.bench import Breach, CaseRunner, PlayedCase
from harness.tools.blackbox.greeting import GREETING, timed_calls, timing
from harness.tools.blackbox.judge import Judge, Wrong
from harness.tools.blackbox.pace import Timeouts
from harness.tools.blackbox.record import Call, Reproducer, rank
from harness.tools.blackbox.reproducer import reproducer
from harness.tools.blackbox.scenarios import SCENARIOS, TWIN_WORDS, Stock
from harness.tools.blackbox.shrink import FEW_CALLS, Shrinker, Shrunk
from harness.tools.blackbox.target import Case, Reply, Target
from harness.tools.blackbox.texts import FOUR_LETTERS, Writer, new_start, rewritten

if TYPE_CHECKING:
    from harness.tools.blackbox.contract import Contract

_KNOWN_WORDS = (3, 4, 4, 5, 5, 6, 7, 8, 9, 10, 12, 14, 18, 24, 30, 40)
_ASSUMED_LENGTH = 256
_GRAVE = rank(problems.FOR_A_NEIGHBOUR)
"""A fault as bad as this ends its topic. One of a vector's values could hide a worse one."""
_GRAVE_TOPICS = 3
_SLOWEST_CASE_S = 5
_NO_MODEL_CUTS, _NO_CACHE_CUTS = 24, 100
"""In words. A longer text may be cut, as most libraries do. A known protocol can refuse it."""
_OWN_TEXTS_ONLY: tuple[Topic, ...] = ("text_lengths", "unusual_texts", "refused_texts")


@dataclass
class Examination:
    """It is filled in as it goes."""

    target: Target
    judge: Judge
    alone: SoloReference
    pace: Timeouts
    seed: int
    tick: Callable[[str, float], None]
    contract: "Contract | None" = None
    allow_truncation: bool = False

    log: list[tuple[Topic, PlayedCase]] = field(default_factory=list)
    own_judge: Judge | None = None
    tested: list[Topic] = field(default_factory=list)
    not_tested: list[Untested] = field(default_factory=list)
    reproducer: Reproducer | None = None
    cuts_below_words: int | None = None
    _fit: bool = True
    _grave_topics: int = 0
    _doing: tuple[str, float] = ("lone calls", 0.0)

    def run(self, greeting: Reply, own: Sequence[Case] = ()) -> None:
        """`own` cases hold the user's texts, and take the place of the unusual ones."""
        self._bench = CaseRunner(self.target, self.alone, self.judge, self.pace, self._tick, [])
        self._stock = self._prepare(greeting)
        topics: dict[Topic, Callable[[Stock], Iterable[Case]]] = {
            **({"own_texts": lambda _: own} if own else {}),
            **SCENARIOS,
        }
        for number, (topic, cases) in enumerate(topics.items()):
            self._doing = topic.replace("_", " "), number / len(topics)
            if topic == "reused_buffers" and self.target.traits.is_url:
                continue  # A reply is a copy.
            if (obstacle := self._obstacle(topic, bool(own))) is not None:
                if topic not in self.tested:
                    self.not_tested.append(Untested(topic, obstacle))
            else:
                self.tested.append(topic)
                self._try(topic, cases(self._stock))
        if self.judge.reference is self.alone:
            if self._bench.cached and self.alone.target is self.target and not self.alone.suffix:
                self.not_tested.append(Untested("cached_vectors", "own_reference"))
            self.not_tested.append(Untested("right_model", "own_reference"))
        outside: tuple[Topic, ...] = ("deadlines", "worker_death", "drain")
        self.not_tested += [Untested(topic, "outside") for topic in outside]
        self.not_tested.append(Untested("task_quality", "no_labels"))

    def _tick(self) -> None:
        self.tick(*self._doing)

    def _prepare(self, greeting: Reply) -> Stock:
        writer = Writer(draw := random.Random(self.seed))
        equals = [writer.text(5, FOUR_LETTERS) for _ in range(8)]
        known = [writer.text(words) for words in _KNOWN_WORDS] + equals
        if greeting.is_lost:
            self._lost_early((Call((GREETING,)),), [greeting])
        else:
            known = self._measure(known)
        self._bench.known = known
        text_of_tokens, most = lambda n: writer.text(n - SPECIAL_TOKENS), _ASSUMED_LENGTH
        twins: Sequence[int] = TWIN_WORDS[:1] if self.allow_truncation else TWIN_WORDS
        if (contract := self.contract) is not None:
            tokenizer, most, twins = contract.tokenizer, contract.manifest.max_length, ()

            def text_of_tokens(n: int) -> str:
                return tokenizer.text_of_length(max(n, tokenizer.min_length + 1), self.seed + n)

        latency_ms, traits = self.pace.latency_s * 1000, self.target.traits
        equals = [text for text in equals if text in known] or known[:8]
        return Stock(
            draw,
            writer,
            traits,
            latency_ms,
            known,
            equals,
            text_of_tokens,
            most,
            twins,
            self._bench.cached,
        )

    def _measure(self, texts: list[str]) -> list[str]:
        """Times it, and learns these texts' vectors. Returns those that it answers."""
        calls = timed_calls()
        replies = self._bench.play(calls)
        self.pace.latency_s, self._bench.cached = timing(replies)
        if any(reply.is_lost for reply in replies):
            self._lost_early(tuple(calls), replies)
            return texts
        if self._bench.cached and self.judge.reference is self.alone:
            self._get_past_the_cache()
        self.alone.learn(texts)
        if self.alone.lost is not None:
            text, reply = self.alone.lost
            self._lost_early((Call((text,)),), [reply])
            return texts
        answered = [text for text in texts if self.alone.vector(text) is not None]
        if len(answered) < len(texts) // 3:
            text, reply = next(iter(self.alone.errors.items()))
            problem = reply.error if self.target.traits.is_url else problems.RAISED
            self._found_early(
                (Call((text,)),), [reply], str(reply.rows[0]) if reply.rows else problem
            )
            return texts
        first, *_ = map(self.judge.reference.vector, answered)
        self.judge.size = None if first is None else first.size
        return answered

    def _get_past_the_cache(self) -> None:
        """A swap that a cache has kept would agree with itself for ever."""
        if (another := self.target.another()) is not None:
            calls = [Call((GREETING,))]
            ours, theirs = (
                each.play(calls, self.pace.longest_s, self._tick)[0].vector
                for each in (self.target, another)
            )
            if ours is not None and theirs is not None and self.judge.agree(ours, theirs):
                self.alone.target = another
                return
            another.close()
        text = new_start() + "still running"
        plain, spaced = self._bench.play([Call((text,)), Call((f"{text} ",), 1)])
        computed = spaced.end_ns - spaced.start_ns > self.pace.latency_s * NS_PER_S * 0.9
        if plain.vector is not None and spaced.vector is not None and computed:
            self.alone.suffix = " " * self.judge.agree(spaced.vector, plain.vector)

    def _lost_early(self, calls: tuple[Call, ...], replies: list[Reply]) -> None:
        number = next(n for n, reply in enumerate(replies) if reply.is_lost)
        self.pace.has_hung = True
        self._found_early(calls[: number + 1], replies[: number + 1], replies[number].loss)

    def _found_early(self, calls: tuple[Call, ...], replies: list[Reply], problem: str) -> None:
        """With no answers to lone calls, there is nothing to time or to compare the others by."""
        breach = Breach(Wrong(problem), len(calls) - 1)
        played = PlayedCase(Case("lone", calls, exact=True), calls, replies, [breach])
        self.log.append(("lone_calls", played))
        self.tested.append("lone_calls")
        self._fit, repeats = False, 0
        for _ in range(tries := 2):
            self.target.restart()
            again = self._bench.play(calls)
            repeats += any(reply.vector is None for reply in again)
        self.reproducer = reproducer(self._bench, Shrunk(played, repeats, tries, False), len(calls))

    def _obstacle(self, topic: Topic, has_own: bool) -> Obstacle | None:
        traits = self.target.traits
        if topic == "cancellation" and traits.kind == "plain":
            return "cannot_leave"
        if topic == "call_sizes" and traits.one_text:
            return "one_text_a_call"
        if topic in _OWN_TEXTS_ONLY and has_own:
            return "own_texts"
        if not self._fit or self._grave_topics >= _GRAVE_TOPICS:
            return "stopped"
        return "nothing_refused" if topic == "refused_texts" and not self._stock.refused else None

    def _try(self, topic: Topic, cases: Iterable[Case]) -> None:
        stock, judge, refused_large = self._stock, self.judge, False
        if topic == "cancellation":  # If it was slow at first, callers would leave too late.
            now_s, _ = timing(self._bench.play(timed_calls()))
            self.pace.latency_s = min(self.pace.latency_s, now_s)
            stock.latency_ms = self.pace.latency_s * 1000
        if topic == "own_texts":
            judge = self.own_judge = self.judge.apart()
        for case in self._with_doubted(cases):
            played = self._with_cutting_allowed(self._bench.attempt(case, judge))
            self.log.append((topic, played))
            first, size = played.replies[0], len(case.calls[0].texts)
            if topic == "unusual_texts" and len(case.texts) == 1 and 0 in played.refused:
                stock.refused.append(case.texts[0])
            if played.breaches and not self._goes_on(played):
                return
            took_ms = (max(r.end_ns for r in played.replies) - first.start_ns) / NS_PER_MS
            if topic == "call_sizes" and len(case.calls) == 1 and size > stock.largest_call:
                refused_large = not first.rows
                if first.rows:
                    stock.largest_call, stock.largest_call_ms = size, took_ms
            if topic in ("call_sizes", "concurrent_calls") and took_ms > self._slowest_ms(case):
                if topic == "call_sizes":
                    self.not_tested.append(Untested(topic, "large_calls_slow", stock.largest_call))
                return
        if refused_large:
            self.not_tested.append(Untested(topic, "large_calls_refused", stock.largest_call))

    def _with_doubted(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            if self.target.traits.one_text:
                calls = [structs.replace(c, texts=(t,)) for c in case.calls for t in c.texts]
                case = replace(case, calls=tuple(calls))
            self._bench.doubted.clear()
            yield case
            yield from self._bench.doubted[:1]

    def _slowest_ms(self, case: Case) -> float:
        """The next case is twice as large, and must not be taken for a hang."""
        large = len(case.texts) > len(self._stock.known)
        return 1000 * min(_SLOWEST_CASE_S, self.pace.longest_s / 3) if large else float("inf")

    def _with_cutting_allowed(self, played: PlayedCase) -> PlayedCase:
        if not played.case.distinct or self.target.traits.kind == "protocol":
            return played
        words = int(played.case.name.rpartition("-")[2])
        others = [b for b in played.breaches if b.problem != TRUNCATED]
        if others == played.breaches or words <= (
            _NO_CACHE_CUTS if self._bench.cached else _NO_MODEL_CUTS
        ):
            return played
        self.cuts_below_words = self.cuts_below_words or words
        return replace(played, breaches=others)

    def _goes_on(self, played: PlayedCase) -> bool:
        """Shrinks the fault if it is the worst so far. Returns whether its topic goes on."""
        worst, known = rank(played.breaches[0].problem), self.reproducer
        size = len(played.case.calls)
        if known is None or (worst, size) < (rank(known.problem), _unwieldy(known)):
            self._doing = "shrinking a fault", self._doing[1]
            if (found := self._made_up(played) if played.case.ids else played) is not None:
                shrunk = Shrinker(self._bench, found).shrink()
                self.reproducer, self._fit = reproducer(self._bench, shrunk, size), shrunk.fit
        elif worst <= _GRAVE:
            self._fit = self._bench.mend(played)
        self._grave_topics += (worst <= _GRAVE) + any(reply.is_lost for reply in played.replies)
        return self._fit and worst > _GRAVE

    def _made_up(self, played: PlayedCase) -> PlayedCase | None:
        """The same fault, with as many made-up words in the place of each of the user's texts."""
        write = self._stock.writer.text
        stand_ins = {text: write(len(text.split())) for text in played.case.texts}
        case = Case("made-up", rewritten(played.case.calls, stand_ins.__getitem__))
        for _ in range(3):
            self._fit = self._bench.mend(played)
            if self._fit and (played := self._bench.attempt(case)).breaches:
                return played
        return None


def _unwieldy(known: Reproducer) -> float:
    """A case of fewer calls than this, with as bad a fault, is worth shrinking too."""
    if known.tries and not known.repeats:
        return float("inf")
    return len(known.calls) if len(known.calls) > FEW_CALLS else 0
