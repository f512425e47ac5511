"""New texts for each trial and warm-up, so that no cache has met them before.

A text's first words give way to random ones of as many tokens. They are the first, since a cache
may keep prefixes. They have no seed, since a server outlives a command.

A reference has to see the trial's own texts, and a cache would answer it with the very vectors that
are to be checked. So it adds a space to each, if that leaves the vector of `PROBE` as it is.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from harness.model.manifest import Manifest
from harness.model.tokenizer import COMMON_WORDS, Tokenizer, Words, compose

SPECIAL_TOKENS = 2
WORDS = Words(COMMON_WORDS, SPECIAL_TOKENS)
PROBE = "still running"
_WORD = re.compile(r"\s*+(?:[^\s\u2e80-\U0010ffff]{1,24}|\S)")
"""In scripts that have no spaces, such as Chinese, each character counts as one."""
_ATTEMPTS = 64
_ATTEMPTS_AT_A_LENGTH = 24
_NEAR_CHARACTERS = 100
"""Text that lies further from a change keeps its tokens."""


def plain_text(tokens: int, salt: int) -> str:
    return compose(WORDS, tokens, salt)


def is_text(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def ends_in_a_word(text: str) -> bool:
    """Say whether a space after the text is like one after `PROBE`."""
    return bool(text[-1:].strip())


class HasTokenizer(Protocol):
    manifest: Manifest

    @property
    def tokenizer(self) -> Tokenizer: ...


class FreshTexts:
    def __init__(self, model: HasTokenizer | None) -> None:
        """Without a model's tokenizer, a word counts as a token."""
        self._tokenizer = model.tokenizer if model and not model.manifest.counts_words else None
        self._used: set[int] = set()

    def like(self, texts: Sequence[str]) -> list[str]:
        """Make texts of the same lengths that were never made before. Equal texts stay equal."""
        salt = random.SystemRandom().getrandbits(64)
        fresh = {text: self._unused(text, salt) for text in dict.fromkeys(texts)}
        return [fresh[text] for text in texts]

    def _unused(self, text: str, salt: int) -> str:
        for candidate in self._candidates(text, salt) if text.strip() and is_text(text) else ():
            if hash(candidate) not in self._used and candidate != text:
                self._used.add(hash(candidate))
                return candidate
        return text

    def _candidates(self, text: str, salt: int) -> Iterator[str]:
        """Replace ever more words. A text so short that its forms run out grows by one or two."""
        least = 2 if self._tokenizer else 4  # Its vocabulary is far larger than our own.
        words = _WORD.finditer(text)
        ends = [word.end() for _, word in zip(range(least), words, strict=False)]
        for attempt in range(_ATTEMPTS):
            if attempt and (word := next(words, None)):
                ends.append(word.end())
            head, rest = text[: ends[-1]], text[ends[-1] :]
            gap = " " if rest[:1].strip() else ""
            # Texts that start alike go on doing so.
            own_salt = abs(hash((salt, attempt, head)))
            extra = 0 if rest.strip() else attempt // _ATTEMPTS_AT_A_LENGTH
            if not (tokenizer := self._tokenizer):
                yield plain_text(len(ends) + extra + SPECIAL_TOKENS, own_salt) + gap + rest
                continue
            near = rest[:_NEAR_CHARACTERS]
            wanted = tokenizer.count(head + near) + extra
            if (size := wanted - tokenizer.count(f"a{gap}{near}") + 1) > 0:
                start = tokenizer.text_of_length(tokenizer.min_length + size, own_salt) + gap
                if tokenizer.count(start + near) == wanted:
                    yield start + rest
