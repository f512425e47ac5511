"""Draws the cases that `verify` tries: a few dimensions, and calls derived from earlier ones.

Each topic stretches one dimension, from its corners on, while the others vary. Topics share the
time. A word counts as a token, since we may not have the target's tokenizer.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, product
from typing import Any

from msgspec import structs

from harness.measuring.trials.fresh_texts import WORDS
from harness.measuring.verdict.coverage import Topic
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Traits

TAG = "blue door lake"
"""New texts begin with it. Each try puts other words in its place, so no cache has met them."""
TAG_WORDS = tuple(word for word in WORDS.words if len(word) == 4)
UNUSUAL = (
    *("", "broken \ud800 text", "before \x00 after", " \n", "насос 水泵 مضخة 🔧", "x" * 3000),
    *("a [PAD] b <|endoftext|>", "Crème brûlée für señor Åke", "Yes", "?!", "None", "0"),
    *('first line\nsecond line,\tthird; "fourth" | {0} %s \\', "one\r\ntwo\u2028three\x1e"),
)
CUTS = (8, 24, 60, 100, 150, 600, 9000)
"""In words: the lengths at which a text is checked for being read to both ends."""
_ALPHABETS = {
    "plain": WORDS.words,
    "even": TAG_WORDS,
    "cyrillic": ("насос", "книга", "город", "ветер", "река", "зима", "окно", "хлеб", "море"),
    "mixed": ("水泵", "مضخة", "🔧", "Åke", "Crème", "42", "PUMP", "it's", "a,b", "line\n", "नदी"),
}
_TWINS = (
    *(("a", "b"), ("a", "A"), (" насос ", " книга "), ("", " "), ("1", "2"), ("e", "é"), ("", "?")),
    *(("red dog", "dog red"), ("é", "è"), (" ", "\n"), (" ", "  "), ("水", "火"), ("ab", "ba")),
    *(("🔧", "🔨"), ("é", "e\u0301"), ("ﬁ", "fi"), (".", ","), ("Aa", "BB"), ("", "\u200b")),
    *(("ß", "ss"), (" ", "\t"), ("", " the "), ("red", "red red"), ("-", "_"), ("\na", "\nb")),
)
_JOINTS = (" ", "", "\n", ",", "|", "-", "\x00", ", ", "\t", ":", ";", "_", "\x1f", "||", "\n\n")
_DERIVED = ("twin", "reorder", "recut", "repeat", "twin", "mix", "extend", "same")
_PLACES = ("later", "beside", "later", "within", "later", "during")
_SHARES: dict[Topic, float] = {
    "lone_calls": 0.3, "concurrent_calls": 3, "call_sizes": 2, "similar_texts": 3,
    "reused_buffers": 0.5, "cancellation": 3, "text_lengths": 2.5, "unusual_texts": 2,
    "refused_texts": 1.5, "silence": 0,
}  # fmt: skip
TOPICS = tuple(_SHARES)
_RANGES = {"callers": 300, "size": 1100, "words": 1200}
_MOST_URL_CALLERS = 130
"""A small server would drop more connections before it saw them."""
_MOST_TEXTS, _MOST_WORDS, _MOST_READ_WORDS = 2100, 60_000, 512
_USUAL = re.compile(r"[\w\s.,:;?-]*", re.ASCII)
_PLAIN = re.compile(r"[a-z ]+( [0-9]+)?")


def is_plain(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None and " " in text.strip()


def is_ordinary(text: str) -> bool:
    """Say whether no target has a reason to choke on it."""
    return len(text) < 300 and is_plain(text)


def differ_in_words(one: str, other: str) -> bool:
    """Say whether two short texts differ in common words, so that any model tells them apart."""
    words, others = set(one.split()), set(other.split())
    common = {*WORDS.words, *_ALPHABETS["cyrillic"]}
    return words != others and words ^ others <= common and max(len(one), len(other)) < 130


@dataclass(frozen=True)
class Case:
    topic: Topic
    calls: tuple[Call, ...]
    tag: str = TAG
    cold: bool = False
    """The target is started afresh for it."""
    read_words: int = 0
    """If set, its texts differ only beyond so many words, and their vectors must differ."""
    ids: tuple[str, ...] = ()
    """One for each text, if they are the user's."""

    @property
    def texts(self) -> list[str]:
        return [text for call in self.calls for text in call.texts]

    def keyed(self) -> Iterator[tuple[int, int, str]]:
        """Yield each text's call, place and key."""
        for number, call in enumerate(self.calls):
            for place, key in enumerate(call.keys):
                yield number, place, key

    def rewritten(self, rewrite: Callable[[str], str]) -> "Case":
        calls = (structs.replace(c, texts=tuple(map(rewrite, c.texts))) for c in self.calls)
        return replace(self, calls=tuple(calls))

    def renewed(self, draw: random.Random) -> "Case":
        """Return the same case with new texts of the same lengths."""
        tag = " ".join(draw.choices(TAG_WORDS, k=3))
        return replace(self.rewritten(lambda text: text.replace(self.tag, tag)), tag=tag)


def closed(calls: Sequence[Call], pause_ms: float = 0) -> tuple[Call, ...]:
    """Add a last, lone call, so that a case which does damage gets the blame."""
    step = max((call.step for call in calls), default=-1) + 1
    return (*calls, Call((f"{TAG} night train",), step, pause_ms))


def _work(calls: Sequence[Call]) -> tuple[int, int, int]:
    words = [min(text.count(" ") + 1, _MOST_READ_WORDS) for call in calls for text in call.texts]
    return len(calls), len(words), sum(words)


@dataclass
class Profile:
    """What has been learnt of a target. Cases are fitted to it."""

    latency_s: float = 0.01
    lone_s: list[float] = field(default_factory=list)
    """The times of its last lone calls."""
    cached: bool = False
    refused: dict[str, str] = field(default_factory=dict)
    """Each text that fails alone, with its error."""
    room: dict[Topic, int] = field(default_factory=dict)
    """The texts that a topic's case can hold, where most of a larger one was turned away."""
    rates: tuple[float, ...] = (0, 0, 0)
    """The most calls, texts and words that it has answered a second."""
    promised_words: int = _MOST_WORDS
    """The longest text that its manifest takes."""

    @property
    def most_words(self) -> int:
        refused = [len(t.split()) for t in self.refused if is_plain(t) and not is_ordinary(t)]
        return min(round(0.85 * min(refused, default=_MOST_WORDS)), self.promised_words)

    def note_latency(self, seconds: float) -> None:
        self.lone_s = [*self.lone_s[-15:], seconds]
        if len(self.lone_s) > 4:  # A busy machine or a backlog only ever adds to a time.
            self.latency_s = max(sorted(self.lone_s)[len(self.lone_s) // 4], 0.001)

    def note_speed(self, answered: Sequence[Call], seconds: float) -> None:
        self.rates = tuple(map(max, self.rates, (n / seconds for n in _work(answered))))

    def seconds(self, calls: Sequence[Call]) -> float:
        return max(n / (rate or 1) for n, rate in zip(_work(calls), self.rates, strict=True))


@dataclass(frozen=True)
class Shape:
    """One value of each dimension. Times are in lone calls' latencies."""

    callers: int = 1
    size: int = 1
    words: int = 14
    ragged: bool = True
    """Sizes and lengths vary up to these, and are not all equal."""
    alphabet: str = "plain"
    spread: float = 0
    steps: int = 1
    pause_ms: float = 0
    leaving: float = 0
    """The share of callers who leave."""
    leaves: float | None = None
    """When they all do. None gives each its own time."""
    odd: str | None = None
    """An unusual text, which one caller sends, and `odd_share` of the others."""
    odd_share: float = 0
    new: float = 1
    """The share of texts that no cache has met. The rest recur, and so are cheap to check."""
    derived: str | None = None
    place: str = "later"
    """Where the derived texts go."""


class CaseGenerator:
    def __init__(
        self,
        seed: int,
        traits: Traits,
        profile: Profile,
        budget_s: float,
        edges: Sequence[str],
        unusual: bool = True,
    ) -> None:
        """`edges` are texts on both sides of a known limit. `unusual` allows rare characters."""
        self._seed, self._draw = seed, random.Random(seed)
        self._traits, self._profile, self._budget_s = traits, profile, budget_s
        self._odd = (*edges, *UNUSUAL)
        self._twins = cycle(t for t in _TWINS if unusual or _USUAL.fullmatch("".join(t)))
        self._joints = cycle(j for j in _JOINTS if unusual or _USUAL.fullmatch(j))
        self.spent_s: dict[Topic, float] = dict.fromkeys(TOPICS, 0.0)

    def cases(self, topics: Sequence[Topic], cuts: Sequence[int]) -> Iterator[Case]:
        """Yield cases for ever, each of the topic that is furthest behind its share of time."""
        streams = {topic: self._stream(topic, cuts) for topic in topics}
        spent, sharing = self.spent_s, [topic for topic in topics if _SHARES[topic]]
        while ready := [t for t in sharing if t != "refused_texts" or self._profile.refused]:
            halfway = sum(spent.values()) > self._budget_s / 2
            if halfway and "silence" in topics and not spent["silence"]:
                yield next(streams["silence"])
            yield next(streams[min(ready, key=lambda topic: spent[topic] / _SHARES[topic])])

    def first_callers(self) -> Case:
        """Return callers who all come before a new process has loaded its model."""
        return replace(self._case("concurrent_calls", Shape(callers=3)), cold=True)

    def text(self, words: int, alphabet: str = "plain", draw: random.Random | None = None) -> str:
        """Write a text. After its first words it repeats a phrase, to fit a line of a script."""
        draw, vocabulary = draw or self._draw, _ALPHABETS[alphabet]
        start, phrase = draw.choices(vocabulary, k=8), draw.sample(vocabulary, 5)
        return " ".join((start + phrase * (words // 5))[:words])

    def _stream(self, topic: Topic, cuts: Sequence[int]) -> Iterator[Case]:
        lengths = iter(cuts if topic == "text_lengths" else ())
        for number, corner in enumerate(self._corners(topic)):
            yield self._case(topic, corner)
            if words := next(lengths, 0):
                yield self._both_ends(words)
            if number > 8 and number % 4 == 0:
                yield self._case(topic, self._shape(topic))
        while True:
            yield self._case(topic, self._shape(topic))

    def _corners(self, topic: Topic) -> Iterator[Shape]:
        """Yield a topic's corners: first a few across its range, for a target that is slow.

        Those rise in size. A fault can break a target for good, and its case is then not shrunk.
        """
        match topic:
            case "lone_calls":
                yield Shape(steps=2, words=40)
            case "concurrent_calls":
                yield from (Shape(callers, size) for size in (1, 3) for callers in (2, 3))
                for spread, crowd in {0.6: 9, 0.8: 33, 0.2: 130, 0.4: 17, 1: 65, 1.2: 300}.items():
                    yield from (Shape(callers=2, spread=spread), Shape(callers=crowd))
                yield Shape(callers=4, ragged=False, alphabet="even")
            case "call_sizes":
                sizes = 3, 17, 65, 257, 32, 0, 520, 8, 33, 129, 1030, 16, 64, 100, 128, 2056
                yield from (Shape(size=n, words=9) for n in sizes if n or not self._traits.is_url)
                yield from (Shape(callers=3, size=size) for size in (9, 40, 256))
            case "similar_texts":
                places = ("later", "within", "beside", "during")
                for turn, size in enumerate((140, 600, 1100, 40)):
                    place, other = places[turn], places[turn ^ 1]
                    yield Shape(derived="twin", place=place, size=len(_TWINS))
                    yield Shape(derived="twin", place=other, size=6, words=250, ragged=False)
                    for how in ("reorder", "recut", "mix", "repeat", "same"):
                        yield Shape(derived=how, place=other if how == "repeat" else place, size=3)
                    if self._traits.functions > 1:
                        yield Shape(derived="function", place=place)
                    yield Shape(derived="extend", words=9, size=size)
            case "reused_buffers":
                yield Shape(steps=2, size=2)
                for place, size in product(("later", "beside"), (1, 3)):
                    yield Shape(derived="overwrite", place=place, size=size)
            case "cancellation":
                for moments in ((0.7, 0.1, 0.9), (0, 0.5), (0.3, 1)):
                    for (n, share), at in product(((2, 0.5), (1, 1), (5, 0.5), (70, 1)), moments):
                        again = "same" if n == 1 else None
                        place = "beside" if at == moments[0] else "later"
                        yield Shape(callers=n, leaving=share, leaves=at, derived=again, place=place)
            case "text_lengths":
                for words in (300, 126, 600, 30, 254, 510):
                    yield Shape(words=words, size=3, callers=2)
                    yield Shape(words=words, size=17, ragged=False)
                    yield Shape(words=words, callers=17, ragged=False)
            case "unusual_texts":
                texts = *self._odd[:2], self.text(600), self.text(9000), *self._odd[2:]
                for (callers, size), odd in product(((3, 2), (1, 1), (1, 3)), texts):
                    yield Shape(callers, size, odd=odd)
            case "refused_texts":
                for callers, share in ((2, 0), (12, 0.3), (70, 1)):
                    for odd in [*self._profile.refused][:3]:
                        yield Shape(callers, odd=odd, odd_share=share)
            case "silence":
                yield Shape(callers=2, derived="extend", pause_ms=min(self._budget_s * 180, 65_000))

    def _shape(self, topic: Topic) -> Shape:
        draw, pick = self._draw, self._draw.choice
        values: dict[str, Any] = {
            "callers": pick((1, 2, 3, 4, 6, 10)),
            "size": pick((1, 1, 2, 4)),
            "words": pick((6, 14, 40)),
            "ragged": draw.random() < 0.75,
            "alphabet": pick(("plain", "plain", "plain", "even")),
            "spread": pick((0, 0, 0.5, 1, 2, 5)),
            "new": pick((0, 0, 0.5, 1)),
            "place": pick(_PLACES),
        }
        others = [each for each in TOPICS[1:-1] if each != "reused_buffers"]
        for each in (*draw.sample(others, pick((0, 0, 1, 1, 2))), topic):
            values |= self._stretched(each, alone=each == topic)
        return Shape(**values)

    def _stretched(self, topic: Topic, *, alone: bool) -> dict[str, Any]:
        """Draw the dimension of a topic over its range, or a part of it beside another's."""
        draw, pick = self._draw, self._draw.choice

        def wide(name: str) -> dict[str, int]:
            value = round(_RANGES[name] ** draw.uniform(0.1, 1 if alone else 0.75))
            edge = 2 ** round(math.log2(value)) + pick((-1, 0, 1))
            return {name: pick((value, value, edge))}

        match topic:
            case "lone_calls":
                pause_ms = round(300 ** draw.random())
                return {"callers": 1, "steps": pick((2, 4)), "pause_ms": pause_ms}
            case "concurrent_calls" | "call_sizes" | "text_lengths":
                names = {"concurrent_calls": "callers", "call_sizes": "size"}
                return wide(names.get(topic, "words"))
            case "similar_texts":
                more = ("function",) if self._traits.functions > 1 else ()
                return {"derived": pick(_DERIVED + more), "new": 1}
            case "reused_buffers":
                return pick(({"steps": 6}, {"derived": "overwrite", "new": 1, "odd": None}))
            case "cancellation" if self._traits.kind != "plain":
                leaves = pick((None, None, self._moment()))
                crowd = wide("callers") if alone and draw.random() < 0.4 else {}
                return {"leaving": pick((0.2, 0.5, 0.5, 1)), "leaves": leaves} | crowd
            case "unusual_texts" if alone:
                return pick(({"odd": pick(self._odd)}, {"alphabet": pick(("cyrillic", "mixed"))}))
            case "refused_texts" if self._profile.refused:
                odd = pick([*self._profile.refused][:8])
                crowd = wide("callers") if alone and draw.random() < 0.3 else {}
                return {"odd": odd, "odd_share": pick((0, 0.3, 1))} | crowd
        return {}

    def _moment(self) -> float:
        """Draw a time to leave: as often near a call's start as near its end, or in a queue."""
        near = 2 ** self._draw.uniform(-6, 0)
        return self._draw.choice((0, near, 1.05 - near, self._draw.random(), 4 * near))

    def _case(self, topic: Topic, shape: Shape) -> Case:
        """Make a shape's calls, and halve them until the target can take them in good time."""
        room = self._profile.room.get(topic, _MOST_TEXTS) * self._draw.choice((1, 1, 1, 1, 2))
        most = _MOST_URL_CALLERS if self._traits.is_url else _RANGES["callers"]
        shape = replace(
            shape,
            callers=min(shape.callers, most),
            size=1 if self._traits.one_text else shape.size,
            words=min(shape.words, self._profile.most_words),
        )
        while True:
            texts = shape.callers * shape.size
            if texts <= 4 or (texts <= min(room, _MOST_TEXTS, _MOST_WORDS / shape.words)):
                calls = self._calls(shape)
                if texts <= 4 or self._profile.seconds(calls) <= self._budget_s / 20:
                    break
            larger = "callers" if shape.callers > shape.size else "size"
            halved: dict[str, Any] = {larger: (getattr(shape, larger) + 1) // 2}
            shape = replace(shape, **halved)
        if self._traits.one_text:
            calls = [structs.replace(call, texts=(text,)) for call in calls for text in call.texts]
        # The batch of those who left is given time to end, and to do its damage.
        return Case(topic, closed(calls, self._ms(1) if shape.leaving else 0))

    def _ms(self, latencies: float) -> float:
        return round(latencies * self._profile.latency_s * 1000, 1)

    def _calls(self, shape: Shape) -> list[Call]:
        draw, used, calls = self._draw, Counter[str](), []
        for step in range(shape.steps):
            count = shape.callers
            starts = sorted(draw.uniform(0, shape.spread) for _ in range(count))
            starts = [0, shape.spread] if count == 2 else [0, *starts[1:]]
            leavers = draw.sample(range(count), math.ceil(shape.leaving * count))
            largest = draw.randrange(count)
            for number, start in enumerate(starts):
                function = draw.randrange(self._traits.functions)
                size = shape.size
                if number != largest and (shape.ragged or not size):
                    size = draw.randint(1, max(size, 1))
                texts = [self._text(shape, function, used) for _ in range(size)]
                draw.shuffle(texts)
                if shape.odd is not None and (number == largest or draw.random() < shape.odd_share):
                    texts[draw.randrange(size)] = shape.odd
                leaves = self._moment() if shape.leaves is None else shape.leaves
                after_ms = self._ms(start) + (shape.pause_ms if step else 0)
                leaves_ms = self._ms(leaves) if number in leavers else None
                calls.append(Call(tuple(texts), step, after_ms, leaves_ms, function))
        return self._with_derived(calls, shape) if shape.derived else calls

    def _text(self, shape: Shape, function: int, used: Counter[str]) -> str:
        words = shape.words
        if shape.ragged and used:  # The first has the full length.
            words = max(round(words / 1.5 ** self._draw.randint(0, int(math.log(words, 1.7)))), 1)
        used[kind := f"{self._seed} {function} {words} {shape.alphabet}"] += 1
        if self._draw.random() < shape.new:
            return f"{TAG} {self.text(max(words - 3, 2), shape.alphabet)}"
        return self.text(words, shape.alphabet, random.Random(f"{kind} {used[kind]}"))

    def _with_derived(self, calls: list[Call], shape: Shape) -> list[Call]:
        """Add calls that a cache, a sort or a search for duplicates could take for these."""
        firsts, seconds, last = [], [], calls[-1].step
        for call in calls[:8]:
            first, second = self._derive(list(call.texts), shape)
            function = (call.function + (shape.derived == "function")) % self._traits.functions
            overwrites = shape.derived == "overwrite"
            if shape.place == "within" and shape.derived not in ("function", "overwrite"):
                first = self._draw.sample(first + second, len(first + second))
            else:
                step, after_ms = {
                    "later": (last + 1, shape.pause_ms),
                    "during": (call.step, call.after_ms + self._ms(self._draw.random())),
                }.get(shape.place, (call.step, call.after_ms))
                if shape.derived == "extend":  # Another caller pushes its texts out of a cache.
                    new = (f"{TAG} {self.text(4)}" for _ in range(min(len(second), 8)))
                    seconds.append(Call(tuple(new), step, after_ms, None, function))
                seconds.append(Call(tuple(second), step, after_ms, None, function, overwrites))
                if overwrites:  # A cache may share what it has found, and not what it has made.
                    seconds.append(Call(tuple(second), last + 2, 0, None, function))
            firsts.append(structs.replace(call, texts=tuple(first), overwrites=overwrites))
        both = firsts + seconds if self._draw.random() < 0.7 else seconds + firsts
        return sorted(both + calls[8:], key=lambda call: call.step)

    def _derive(self, texts: list[str], shape: Shape) -> tuple[list[str], list[str]]:
        draw = self._draw
        a, b, c = (f"{TAG} {self.text(draw.randint(1, 4))}" for _ in range(3))
        match shape.derived:
            case "reorder":
                texts = texts if texts[1:] else [*texts, a]
                return texts, draw.choice((texts[::-1], texts[1:] + texts[:1]))
            case "repeat":
                return texts, draw.choices(texts, k=len(texts) + 2)
            case "extend":
                return texts, [*texts, a]
            case "mix":
                mixed = [*draw.sample(texts, (len(texts) + 1) // 2), a, b]
                return texts, draw.choice((draw.sample(mixed, len(mixed)), mixed[:-2]))
            case "recut":
                joint = next(self._joints)
                return [a, b + joint + c], [a + joint + b, c]
            case "twin":
                pairs = [self._twin(text) for text in texts[:32]]
                return [one for one, _ in pairs], [other for _, other in pairs]
        return texts, texts

    def _twin(self, text: str) -> tuple[str, str]:
        """Return two texts that differ in one place."""
        body = text if text.startswith(TAG) else f"{TAG} {text}"
        inside = self._draw.randint(len(TAG), len(body))
        at = self._draw.choice((0, inside, inside, len(body), len(body)))
        one, other = self._draw.sample(next(self._twins), 2)
        return body[:at] + one + body[at:], body[:at] + other + body[at:]

    def _both_ends(self, words: int) -> Case:
        """A cut end is lost however long it is, and a long one stands out above rounding."""
        one, other, middle = self.text(words // 4), self.text(words // 4 + 1), self.text(words - 3)
        texts = (f"{middle} {one}", f"{middle} {other}", f"{one} {middle}", f"{other} {middle}")
        calls = [Call((f"{TAG} {text}",), step) for step, text in enumerate(texts)]
        return Case("text_lengths", closed(calls), read_words=words)
