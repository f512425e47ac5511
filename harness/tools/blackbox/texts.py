"""Made-up texts, for a target whose tokenizer we may not have. A word counts as a token."""

import random
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from harness.measuring.trials.fresh_texts import WORDS
from harness.tools.blackbox.record import Call

FOUR_LETTERS = tuple(word for word in WORDS.words if len(word) == 4)

UNUSUAL = {
    "empty": "",
    "blank": " \n",
    "one-word": "Yes",
    "pad-token": "a [PAD] b",
    "accents": "Crème brûlée für señor Åke",
    "other-scripts": "насос 水泵 مضخة 🔧",
    "separators": 'first line\nsecond line,\tthird; "fourth" | fifth',
    "nul": "before \x00 after",
    "lone-surrogate": "broken \ud800 text",
}
_ORDINARY = re.compile(r"[a-z]+( [a-z]+){0,47}( [0-9]+)?")


def is_ordinary(text: str) -> bool:
    """No target has a reason to choke on it."""
    return _ORDINARY.fullmatch(text) is not None


def fold(text: str) -> str:
    return " ".join(text.casefold().split())


def new_start() -> str:
    """Words that make a text new to a cache. They have no seed: a server outlives a command."""
    return " ".join(random.SystemRandom().choices(FOUR_LETTERS, k=4)) + " "


def rewritten(calls: tuple[Call, ...], rewrite: Callable[[str], str]) -> tuple[Call, ...]:
    return tuple(replace(call, texts=tuple(map(rewrite, call.texts))) for call in calls)


def regular(count: int, three: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Two lists that are short to write: three texts in turn, and numbered ones."""
    return tuple(three[n % 3] for n in range(count)), tuple(f"{three[0]} {n}" for n in range(count))


def is_regular(texts: Sequence[str]) -> bool:
    stem = texts[0].removesuffix(" 0")
    return texts in (regular(len(texts), texts[:3])[0], regular(len(texts), [stem] * 3)[1])


class Writer:
    """Seeded texts, no two of them alike."""

    def __init__(self, draw: random.Random) -> None:
        self._draw, self._written = draw, set[tuple[str, ...]]()

    def text(self, words: int, vocabulary: tuple[str, ...] = WORDS.words) -> str:
        """After its first words it repeats a phrase, so a script can hold it in a line."""
        for _ in range(100):
            start = self._draw.choices(vocabulary, k=min(words, 6))
            if (bag := tuple(sorted(start))) not in self._written:
                self._written.add(bag)
                break
        phrase = self._draw.sample(vocabulary, 5)
        return " ".join((start + phrase * (words // 5))[:words])
