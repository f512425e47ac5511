"""Texts to token IDs under a manifest's rules. A bad text affects no other."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tokenizers
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.core.request import NOT_TEXT, OVERLONG
from harness.model.download import fetch_tokenizer
from harness.model.manifest import Manifest
from harness.model.synthetic import Words, compose, single_token_words

_TEXTS_PER_CALL = 256  # The library's encodings are many times larger than the IDs kept of them.
_NO_IDS = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    """Empty for a refused text."""
    length: int
    """The number of IDs; for an overlong text that was refused, the number that it would have."""
    refusal: str | None = None
    truncated: bool = False


class Tokenizer:
    def __init__(self, manifest: Manifest) -> None:
        # A pool of tokenizer threads would take cores that the measurement does not count.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._manifest = manifest
        if not _is_text(manifest.prefix):
            raise InputError(f"manifest {manifest.name}: the prefix is not text. Give it in UTF-8.")
        path = fetch_tokenizer(manifest)
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"{path} is not a tokenizer: {error}. Pin the model's tokenizer.json."
            ) from error
        # A tokenizer.json may carry its own limit and padding: MiniLM's cuts at 128, silently.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.min_length = self.count("")
        if self.min_length > manifest.max_length:
            raise InputError(
                f"manifest {manifest.name}: max_length is {manifest.max_length}, but the special "
                f"tokens and the prefix alone take {self.min_length}. Raise max_length."
            )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [self._admit(ids) for ids in self._ids(texts)]

    def count(self, text: str) -> int:
        """The tokens before any truncation, special ones and the prefix included; 0 if not text."""
        return len(next(self._ids([text])))

    def text_of_length(self, tokens: int, salt: int) -> str:
        """A text of exactly so many tokens, another for each salt as far as the length allows."""
        if tokens < self.min_length:
            raise InputError(
                f"no text has a length of {tokens} tokens: under manifest {self._manifest.name} "
                f"the empty one has {self.min_length}. Lengths include special tokens and prefix."
            )
        text = compose(self._words, tokens, salt) if tokens > self.min_length else ""
        if self.count(text) != tokens:
            raise InputError(
                f"cannot make a text of exactly {tokens} tokens with the tokenizer of manifest "
                f"{self._manifest.name}. Give the trace real texts."
            )
        return text

    def _ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        prefix = self._manifest.prefix
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chunk = texts[start : start + _TEXTS_PER_CALL]
            valid = [_is_text(text) for text in chunk]
            inputs = [prefix + text for text, ok in zip(chunk, valid, strict=True) if ok]
            encodings = iter(self._inner.encode_batch_fast(inputs))
            yield from (next(encodings).ids if ok else [] for ok in valid)

    def _admit(self, ids: list[int]) -> Tokens:
        manifest = self._manifest
        if not ids:
            # Also the empty text where there are no special tokens: nothing could be pooled.
            return Tokens(_NO_IDS, 0, NOT_TEXT)
        excess = len(ids) - manifest.max_length
        if excess <= 0:
            return Tokens(np.array(ids, np.int32), len(ids))
        if manifest.overlong == "reject":
            return Tokens(_NO_IDS, len(ids), OVERLONG)
        head, tail = self._frame
        cut = head if manifest.truncation_side == "left" else manifest.max_length - tail
        del ids[cut : cut + excess]
        return Tokens(np.array(ids, np.int32), len(ids), truncated=True)

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """How many tokens truncation spares at each end: the special ones, and the prefix."""
        added = self._inner.encode("a").special_tokens_mask
        prefix = self._inner.encode(self._manifest.prefix.rstrip(), add_special_tokens=False)
        return added.index(0) + len(prefix), added[::-1].index(0)

    @cached_property
    def _words(self) -> Words:
        return single_token_words(self._inner.get_vocab(with_added_tokens=False), self._ids)


def _is_text(text: object) -> bool:
    """False for a lone surrogate, on which the library would fail the whole call."""
    if not isinstance(text, str):
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
