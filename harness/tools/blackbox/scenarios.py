"""The cases that are tried, by topic. They are seeded, and timed from the target's own latency.

Each topic begins with its smallest cases. A fault can leave a target broken for good, and then the
case that found it is all that there is to show.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from harness.measuring.verdict.coverage import Topic
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Case, Traits
from harness.tools.blackbox.texts import FOUR_LETTERS, UNUSUAL, Writer

_USUAL_BATCHES = (2, 4, 8, 10, 16, 32, 64, 100, 128, 256)
_CALL_SIZES = (*(size + more for size in _USUAL_BATCHES for more in (0, 1)), 520)
_CROWDS = (4, 5, 8, 9, 16, 17, 33, 65, 130)
_LARGEST_CROWD = 300
"""For a function alone: a small server would drop so many connections before it saw them."""
_USUAL_LENGTHS = (32, 128, 256)
_BEYOND_USUAL_LIMITS = (600, 9000)
"""A target's own limit is mostly 512 or 8,192 tokens."""
TWIN_WORDS = (8, 24, 60, 100, 150, 600, 9000)
_SILENCE_MS = 2200
_RING_ROWS, _RING_MS = 9000, 400
_QUICK_MS = 10
"""A slower target gets fewer random cases, as does one whose cache makes each case dearer."""


@dataclass
class Stock:
    """What cases are made of."""

    draw: random.Random
    writer: Writer
    traits: Traits
    latency_ms: float
    known: list[str]
    """Ordinary texts whose vectors are known."""
    equals: list[str]
    """Those of them that are equal in words and in characters."""
    text_of_tokens: Callable[[int], str]
    max_length: int
    twin_words: Sequence[int]
    cached: bool
    refused: list[str] = field(default_factory=list)
    """The unusual texts that the target has refused so far."""
    largest_call: int = 1
    """The most texts of a call that it has answered so far."""
    largest_call_ms: float = _RING_MS
    _more: list[str] = field(default_factory=list)

    def some(self, count: int) -> tuple[str, ...]:
        shuffled = self.draw.sample(self.known, len(self.known))
        return tuple(islice(cycle(shuffled), count))

    def many(self, count: int) -> list[str]:
        """Distinct texts, with known ones at both ends."""
        while len(self.known) + len(self._more) < count:
            self._more.append(self.writer.text(self.draw.randint(4, 9)))
        first, *known = self.draw.sample(self.known, min(count, len(self.known)))
        middle = known[1:] + self._more[: max(count - len(self.known), 0)]
        return [first, *self.draw.sample(middle, len(middle)), *known[:1]]

    def times(self, count: int) -> range:
        share = min(_QUICK_MS / self.latency_ms, 1) / (2 if self.cached else 1)
        return range(max(round(count * share), count // 6, 1))

    def at(self, share: float) -> float:
        """So much of a lone call's time."""
        return round(share * self.latency_ms, 1)

    def calls(self, sizes: Sequence[int], spread: float = 0) -> list[Call]:
        texts = iter(self.some(sum(sizes)))
        starts = sorted(self.at(self.draw.uniform(0, spread)) for _ in sizes)
        return [
            Call(tuple(islice(texts, size)), after_ms=round(start - starts[0], 1))
            for size, start in zip(sizes, starts, strict=True)
        ]


def _case(name: str, *calls: Call, exact: bool = False, distinct: bool = False) -> Case:
    return Case(name, calls, exact, distinct)


def _singles(texts: Sequence[str], step: int = 0) -> list[Call]:
    return [Call((text,), step) for text in texts]


def lone_calls(stock: Stock) -> Iterator[Case]:
    """What one call leaves behind must not reach the next."""
    shortest, *_, longest = sorted(stock.known, key=len)
    yield _case("lone", Call(stock.some(1)))
    yield _case("lone", Call((longest,)), Call((shortest,), 1))


def reused_buffers(stock: Stock) -> Iterator[Case]:
    """Every reply is read again at the end of its case. A ring of buffers needs a long case."""
    for steps, size in ((2, 2), (5, 1), (max(len(stock.times(18)), 10), 2)):
        yield _case("kept", *(Call(stock.some(size), step) for step in range(steps)))
    most = max(min(round(_RING_MS / stock.largest_call_ms), _RING_ROWS // stock.largest_call), 3)
    for steps in sorted({3, most}):
        large = [Call(stock.some(stock.largest_call), 1 + step) for step in range(steps)]
        yield _case("kept", Call(stock.some(1)), *large)


def concurrent_calls(stock: Stock) -> Iterator[Case]:
    draw, by_length = stock.draw, sorted(stock.known, key=len)
    short, medium, long = by_length[0], by_length[len(by_length) // 2], by_length[-1]
    for texts in ((long, short), (short, long), (medium, long, short), stock.equals[:2]):
        yield _case("together", *_singles(texts))
        yield _case("call", Call(tuple(texts)))
    for sizes in ((2, 1), (1, 2), (3, 3), (2, 1, 3), (7, 2), (5, 5, 5)):
        yield _case("together", *stock.calls(sizes))
    for share in (0.2, 0.4, 0.6, 0.8, 0.9, 1):  # While the first waits, runs and ends.
        first, second = stock.some(2)
        yield _case("staggered", Call((first,)), Call((second,), after_ms=stock.at(share)))
    yield _case("equal-call", Call(tuple(stock.equals)))
    yield _case("equal", *_singles(stock.equals))
    for _ in stock.times(12):
        drawn = draw.choices((1, 1, 1, 2, 3, 4, 8), k=draw.randint(3, 10))
        yield _case("mixed", *stock.calls(drawn, draw.choice((0, 1, 2))))
    for count in (*_CROWDS, *[_LARGEST_CROWD] * (not stock.traits.is_url)):
        spread = 2 * (count > _CROWDS[4] and stock.traits.is_url)
        starts = sorted(stock.at(draw.uniform(0, spread)) for _ in range(count))
        texts = stock.many(count)
        yield _case("crowd", *(Call((t,), 0, ms) for t, ms in zip(texts, starts, strict=True)))


def call_sizes(stock: Stock) -> Iterator[Case]:
    for size in _CALL_SIZES:
        yield _case(f"call-of-{size}", Call(tuple(stock.many(size))))
        if size in (9, 17, 33, 65):  # Its last part shares a batch, or its first does.
            *texts, before, after = stock.many(size + 2)
            calls = Call((before,)), Call(tuple(texts)), Call((after,), after_ms=stock.at(0.5))
            yield _case(f"beside-call-of-{size}", *calls)


def similar_texts(stock: Stock) -> Iterator[Case]:
    a, b, c = stock.some(3)
    texts: tuple[str, ...]
    for texts in ((a, a), (a, a, b), (b, a, c, a), (a, b, b, a, c, a)):
        yield _case("repeated", Call(texts))
        yield _case("repeated", *_singles(texts))
    yield _case("repeated", Call((a, b)), Call((b, c)))
    yield _case("repeated", Call((a,)), Call((b, a), after_ms=stock.at(0.7)))
    for order in ("na", "an", "nan"):  # A cache has some of them, and lacks the new ones.
        texts = tuple(a if kind == "a" else stock.writer.text(5) for kind in order)
        yield _case("seen-before", Call((a,)), Call(texts, 1))
    yield _case("seen-before", Call((a,)), *_singles((stock.writer.text(5), a, b), 1))
    for calls in (1, 4) if stock.cached else ():  # It is full, and drops what is being asked for.
        size = stock.largest_call
        texts = tuple(stock.many(calls * size + len(stock.known)))
        new = [text for text in texts if text not in (a, b)]
        flood = [Call(tuple(new[n * size : (n + 1) * size]), 1) for n in range(calls)]
        yield _case("evicted", Call((a,)), *flood, Call((a, b), 1), Call((a,), 2))
    text, (one, other) = stock.writer.text(5), stock.draw.sample(FOUR_LETTERS, 2)
    twins = {
        "case": (text, text.upper()),
        "spacing": (text, text.replace(" ", "  ", 1)),
        "outer-space": (text, f"{text} "),
        "punctuation": (text, f"{text}?"),
        "word-order": (f"{one} {text} {other}", f"{other} {text} {one}"),
    }
    for words in (8, 40, 110, 220):
        text = stock.writer.text(words)
        twins[f"end-of-{words}"] = f"{text} {one}", f"{text} {other}"
    twins["start"] = f"{one} {text}", f"{other} {text}"
    for name, pair in twins.items():
        yield _case(f"other-{name}", Call(pair))
        yield _case(f"other-{name}", *_singles(pair))


def silence(stock: Stock) -> Iterator[Case]:
    first, second = stock.some(2)
    yield _case("after-silence", Call((first,)), Call((second,), 1, _SILENCE_MS))


def cancellation(stock: Stock) -> Iterator[Case]:
    """A batch runs at the end of a call's time, for an unknown part of it."""
    draw = stock.draw
    moments = [stock.at(share) for share in (0.1, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 1)]
    for ms in moments:
        leaver, stayer = stock.some(2)
        yield _case("leaves", Call((leaver,), leaves_ms=ms), Call((stayer,)))
    for ms in moments[::2]:
        leaver, stayer, last = stock.some(3)
        leaves = Call((leaver,), leaves_ms=ms)
        yield _case("leaves", leaves)
        yield _case("leaves", leaves, Call((stayer,), 1))
        yield _case("leaves", Call((stayer,)), leaves, Call((last,)))
        yield _case("leaves", leaves, Call((leaver,)), Call((leaver,), 1))
        yield _case("leaves", Call((leaver,)), leaves)
        yield _case("leaves", leaves, Call((leaver,), 1))
        behind = stock.at(0.8)  # They queue while the first call's batch runs.
        queued = Call((leaver,), 0, behind, ms), Call((last,), 0, behind)
        yield _case("leaves", Call((stayer,)), *queued)
    for size in (3, 20, 70):
        for share in (0.4, 0.8, 1.5):
            *texts, stayer = stock.many(size + 1)
            yield _case("leaves", Call(tuple(texts), leaves_ms=stock.at(share)), Call((stayer,)))
    for _ in stock.times(18):
        sizes = draw.choices((1, 1, 1, 2, 4), k=draw.randint(3, 12))
        *calls, stays = stock.calls(sizes, draw.choice((0, 0, 1)))
        for place in draw.sample(range(len(calls)), len(calls) // 2):
            # As often near the start as near the end, since a full batch leaves at once.
            near = 2 ** draw.uniform(-5, 0)
            ms = stock.at(draw.choice((near, 1.05 - near, draw.uniform(0.9, 1.5))))
            calls[place] = Call(calls[place].texts, 0, calls[place].after_ms, ms)
        yield _case("some-leave", *calls, stays)
    for _ in range(10):  # Enough to use up what each of them may fail to give back.
        calls = [Call((t,), leaves_ms=stock.at(draw.uniform(0.2, 0.9))) for t in stock.some(32)]
        yield _case("all-leave", *calls)


def text_lengths(stock: Stock) -> Iterator[Case]:
    edges = {bound + side for bound in (*_USUAL_LENGTHS, stock.max_length) for side in (0, 1)}
    lengths = [n for n in sorted({3, 7, 12, 82, 162, *edges}) if n <= stock.max_length]
    texts = [stock.text_of_tokens(tokens) for tokens in lengths]
    for tokens, text in zip(lengths, texts, strict=True):
        yield _case(f"length-{tokens}", Call((text,)), exact=True)
    for pair in ((texts[-1], texts[0]), (texts[0], texts[-1])):
        yield _case("long-and-short", *_singles(pair), exact=True)
    yield _case("falling-call", Call(tuple(reversed(texts))), exact=True)
    yield _case("mixed-call", Call(tuple(stock.draw.sample(texts, len(texts)))), exact=True)
    yield _case("mixed-lengths", *_singles(stock.draw.sample(texts, len(texts))), exact=True)
    for words in stock.twin_words:
        # A cut end is lost however long it is, and a long one stands out above rounding.
        start, end, other, middle = (
            stock.writer.text(size) for size in (words // 4, words // 4, words // 4 + 1, words)
        )
        twins = f"{middle} {end}", f"{middle} {other}", f"{start} {middle}", f"{other} {middle}"
        calls = [Call((text,), step) for step, text in enumerate(twins)]
        yield _case(f"words-{words}", *calls, exact=True, distinct=True)


def unusual_texts(stock: Stock) -> Iterator[Case]:
    """What has hung servers comes last, so that it cannot hide the other faults."""
    texts = {name: text for name, text in UNUSUAL.items() if name != "lone-surrogate"}
    texts["overlong"] = stock.text_of_tokens(stock.max_length + 1)
    texts |= {str(n): stock.writer.text(n) for n in _BEYOND_USUAL_LIMITS if n > stock.max_length}
    for name, text in (texts | UNUSUAL).items():
        before, after = stock.some(2)
        alone = {"overlong": f"length-{stock.max_length + 1}"}.get(name, name)
        exact = name == "overlong"
        yield _case(f"length-{name}" if name.isdecimal() else alone, Call((text,)), exact=True)
        yield _case(f"call-with-{name}", Call((before, text, after)), exact=exact)
        yield _case(f"beside-{name}", *_singles((before, text, after)), exact=exact)


def refused_texts(stock: Stock) -> Iterator[Case]:
    for text in stock.refused:
        good, other = stock.some(2)
        yield _case("refused", Call((text,)), Call((good,)))
        yield _case("refused", Call((other, text)), Call((good,)))
        yield _case("refused", Call((text,)), Call((text,), 1), Call((good,), 1))
    shortest = min(stock.refused, key=len)
    for _ in stock.times(6):
        calls = [*stock.calls([1, 2, 1, 1], 1), Call((shortest,), after_ms=stock.at(0.2))]
        yield _case("refused", *sorted(calls, key=lambda call: call.after_ms))
    for _ in range(3):  # A queue forms, so they share a batch even where the wait is short.
        texts = [shortest if n % 3 == 1 else text for n, text in enumerate(stock.some(12))]
        yield _case("some-refused", *_singles(texts))
    for _ in range(5):  # Enough to use up what each of them may fail to give back.
        yield _case("all-refused", *_singles([shortest] * 16))


SCENARIOS: dict[Topic, Callable[[Stock], Iterator[Case]]] = {
    "lone_calls": lone_calls,
    "concurrent_calls": concurrent_calls,
    "call_sizes": call_sizes,
    "reused_buffers": reused_buffers,
    "similar_texts": similar_texts,
    "silence": silence,
    "cancellation": cancellation,
    "text_lengths": text_lengths,
    "unusual_texts": unusual_texts,
    "refused_texts": refused_texts,
}
