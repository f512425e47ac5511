"""Turning texts into token IDs under a manifest's rules, and making up texts of an exact length.

A bad text affects no other.
"""

import copy
import json
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import tokenizers
from msgspec.structs import asdict
from numpy.typing import NDArray

from harness.model.download import fetch_file
from harness.model.manifest import Manifest
from harness.scheduling.request import NOT_TEXT, OVERLONG
from harness.system.bulk import in_groups
from harness.system.errors import InputError
from harness.system.inputs import COUNTED_CHARACTERS

# SentencePiece and byte-level BPE mark the start of a word; WordPiece marks the other pieces.
_WORD = re.compile("[\u2581\u0120]?([a-z]+)")
_STRIDE = 2**89 - 1  # A prime, so multiplying by it permutes the numbers below any smaller base.
_SPELLING_WORDS = 5
_TOPIC_WORDS = 6
_COMMON = """air animal art bank bed bird blue boat book box bread bridge car child city cloud coast
cold dog door dream earth engine eye farm field fire fish floor food forest friend game garden glass
gold green hand heart hill horse house ice iron island king lake law letter light machine map market
milk money moon morning music night ocean oil paper park plant rain red river road rock room salt
sand school sea ship snow song star stone storm street summer sun table tea train tree village voice
wall war water wheel wind window winter wood"""
COMMON_WORDS = tuple(_COMMON.split())
"""So common that most tokenizers keep each as one token."""
_TEXTS_PER_CALL = 256  # The library's encodings are many times larger than the IDs kept of them.
MOST_CHARACTERS = 2_000_000
_MARGIN_TOKENS = 256
"""A cut changes the tokens of the word that it falls in. This many keep that out of what counts."""
_CHARACTERS_A_TOKEN = 16
_NOTABLE_UNKNOWN_SHARE = 0.1
_NO_IDS = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    """Empty for a refused text. A token that is not pooled stands as ~ID."""
    length: int
    """The number of IDs; for an overlong text that was refused, the number that it would have."""
    refusal: str | None = None
    size_text: str | None = None
    """For a huge text that was refused, whose length is an estimate: its size in words."""
    text: str = ""
    prompt: str = ""
    cut: Callable[[], str] | None = None
    cut_side: str | None = None

    def kept_text(self) -> str:
        """What is left of the text after any truncation."""
        return self.cut() if self.cut else self.text

    @property
    def truncated(self) -> bool:
        return self.cut is not None

    @property
    def size(self) -> str:
        return self.size_text or f"{self.length:,} tokens"


class Tokenizer:
    def __init__(self, manifest: Manifest) -> None:
        # A pool of tokenizer threads would take cores that the measurement does not count.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._manifest = manifest
        if not all(map(_is_text, [manifest.prefix, *manifest.prompts, *manifest.prompts.values()])):
            raise InputError(
                f"manifest {manifest.name}: the prefix or a prompt is not text. Give it in UTF-8."
            )
        self._inner = (
            _word_counter()
            if manifest.counts_words
            else read_tokenizer(fetch_file(manifest.tokenizer))
        )
        # A tokenizer.json may carry its own limit and padding: MiniLM's cuts at 128, silently.
        self._inner.no_truncation()
        self._inner.no_padding()
        if manifest.lowercase:
            lowercase_first(self._inner)
        if manifest.split_whitespace:
            splits = [tokenizers.pre_tokenizers.WhitespaceSplit(), self._inner.pre_tokenizer]
            self._inner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
                [split for split in splits if split is not None]
            )
        self._inner.add_tokens(
            [tokenizers.AddedToken(**asdict(token)) for token in manifest.added_tokens]
        )
        self.min_length = self.count("")
        for name in (None, *manifest.prompts):
            if (least := self.count("", name)) > manifest.max_length:
                prompt = "the prefix" if name is None else f"prompt {name}"
                raise InputError(
                    f"manifest {manifest.name}: max_length is {manifest.max_length}, but the "
                    f"special tokens and {prompt} alone take {least}. Raise max_length."
                )

    def encode(self, texts: Sequence[str], prompt_name: str | None = None) -> list[Tokens]:
        """Tokenise texts, and refuse or truncate long ones. A named prompt replaces the prefix."""
        prompt = self._manifest.prompt(prompt_name)
        unpooled = 0 if self._manifest.include_prompt else self._prompt_length(prompt)
        parts = [self._counted_part(text) for text in texts]
        return [
            self._admit(ids, part, prompt, unpooled)
            if part is text or (part and self._manifest.overlong == "truncate")
            else self._refuse_huge(text, part, len(ids))
            for text, part, ids in zip(texts, parts, self._ids(parts, prompt), strict=True)
        ]

    def under(self, manifest: Manifest) -> "Tokenizer":
        """A cheap copy, for a manifest that differs only in its length limit and truncation."""
        other = copy.copy(self)
        other._manifest = manifest
        return other

    def count(self, text: str, prompt_name: str | None = None) -> int:
        """The tokens before any truncation, special ones and the prompt included; 0 if not text.

        Beyond COUNTED_CHARACTERS it is an estimate.
        """
        part = self._counted_part(text)
        count = len(next(self._ids([part], self._manifest.prompt(prompt_name))))
        return count if part is text else self._refuse_huge(text, part, count).length

    def encoding(self, text: str, special_tokens: bool) -> tokenizers.Encoding:
        """Every token with its place in the text, which has no prompt put before it."""
        return self._inner.encode(text, add_special_tokens=special_tokens)

    def enough_of(self, text: str) -> str:
        """An end of a long text that is overlong by itself, and so is refused or truncated alike.

        If no end of up to MOST_CHARACTERS is, the whole text.
        """
        enough = self._manifest.max_length + _MARGIN_TOKENS
        size = enough * _CHARACTERS_A_TOKEN
        if not isinstance(text, str) or len(text) <= size or not _is_text(text):
            return text
        while (size := min(size, MOST_CHARACTERS)) < len(text):
            part = text[-size:] if self._manifest.truncation_side == "left" else text[:size]
            if len(next(self._ids([part], ""))) > enough:
                return part
            if size == MOST_CHARACTERS:
                break
            size *= 4
        return text

    def unknown_warning(self, rows: Iterable[NDArray[np.int32]]) -> str | None:
        """A warning if many tokens are unknown, special ones and the prefix aside."""
        unknown = total = 0
        for row in () if self._manifest.counts_words else rows:
            unknown += int(np.count_nonzero(row == self._unknown_id))
            total += max(len(row) - self.min_length, 0)
        if not total or (share := min(unknown / total, 1)) < _NOTABLE_UNKNOWN_SHARE:
            return None
        return (
            f"{share:.0%} of the texts' tokens are unknown to manifest {self._manifest.name}, so "
            "their vectors say little about them. Choose a model for their language."
        )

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

    def _ids(self, texts: Sequence[str], prompt: str) -> Iterator[list[int]]:
        for chunk in in_groups(texts, _TEXTS_PER_CALL, COUNTED_CHARACTERS):
            valid = [_is_text(text) for text in chunk]
            inputs = [prompt + text for text, ok in zip(chunk, valid, strict=True) if ok]
            encodings = iter(self._inner.encode_batch_fast(inputs))
            yield from (next(encodings).ids if ok else [] for ok in valid)

    def _admit(self, ids: list[int], text: str, prompt: str, unpooled: int) -> Tokens:
        manifest = self._manifest
        if not ids:
            # Also the empty text where there are no special tokens: nothing could be pooled.
            return Tokens(_NO_IDS, 0, NOT_TEXT)
        excess, kept = len(ids) - manifest.max_length, None
        if excess > 0:
            if manifest.overlong == "reject":
                return Tokens(_NO_IDS, len(ids), OVERLONG)
            cut = self._start_of_cut(prompt)
            del ids[cut : cut + excess]
            kept = partial(self._without, text, prompt, cut, cut + excess)
        row = np.array(ids, np.int32)
        if unpooled:
            row[:unpooled] = ~row[:unpooled]
        side = manifest.truncation_side if kept else None
        return Tokens(row, len(ids), text=text, prompt=prompt, cut=kept, cut_side=side)

    def _without(self, text: str, prompt: str, start: int, end: int) -> str:
        """The text, less the tokens between these places, which are at one of its ends."""
        offsets = self._inner.encode(prompt + text).offsets
        if self._manifest.truncation_side == "right":
            return text[: max(offsets[start - 1][1] - len(prompt), 0)]
        return text[max(offsets[end][0] - len(prompt), 0) :]

    def _counted_part(self, text: str) -> str:
        """Return the part of a text to tokenise. It is empty if no part of a huge one will do."""
        if not isinstance(text, str) or len(text) <= COUNTED_CHARACTERS or not _is_text(text):
            return text
        part = self.enough_of(text)
        return part if len(part) <= MOST_CHARACTERS else ""

    def _refuse_huge(self, text: str, part: str, part_length: int) -> Tokens:
        if not part:
            size = f"{len(text):,} characters, too many to tokenise"
            return Tokens(_NO_IDS, self._manifest.max_length + 1, OVERLONG, size_text=size)
        length = round(part_length * len(text) / len(part))
        return Tokens(_NO_IDS, length, OVERLONG, size_text=f"about {length:,} tokens")

    def _start_of_cut(self, prompt: str) -> int:
        """Find where truncation starts. It spares the special tokens, and usually the prompt."""
        manifest, (head, tail) = self._manifest, self._frame
        if manifest.truncation_side == "right":
            return manifest.max_length - tail
        spared = "" if manifest.truncate_prompt else prompt.rstrip()
        return head + len(self._inner.encode(spared, add_special_tokens=False))

    def _prompt_length(self, prompt: str) -> int:
        """Count a prompt as sentence-transformers does: alone, less a closing special token."""
        if not prompt:
            return 0
        alone = self._inner.encode(prompt)
        added = self._inner.get_added_tokens_decoder()
        ends_special = any(token in added and added[token].special for token in alone.ids[-1:])
        return len(alone) - ends_special

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """How many special tokens stand before a text, and how many after it."""
        added = self._inner.encode("a").special_tokens_mask
        return added.index(0), added[::-1].index(0)

    @cached_property
    def _unknown_id(self) -> int | None:
        """The unknown token's ID. None for a tokenizer that can spell any text, as by bytes."""
        model = self._inner.model
        if hasattr(model, "unk_token"):
            return self._inner.token_to_id(model.unk_token) if model.unk_token else None
        found: int | None = json.loads(self._inner.to_str())["model"].get("unk_id")
        return found

    @cached_property
    def _words(self) -> "Words":
        """The words that take one token, both at the start of a text and after a space."""
        pieces = map(_WORD.fullmatch, self._inner.get_vocab(with_added_tokens=False))
        candidates = sorted({match[1] for match in pieces if match})
        doubled = self._ids([f"{word} {word}" for word in candidates], self._manifest.prefix)
        # Keyed by IDs, so that no two words look alike to the model.
        word_of = dict(zip(map(tuple, doubled), candidates, strict=True))
        fewest = min(map(len, word_of), default=0)
        return Words(tuple(word for ids, word in word_of.items() if len(ids) == fewest), fewest - 2)


@dataclass(frozen=True)
class Words:
    words: tuple[str, ...]
    overhead: int
    """The tokens of a text beyond one for each word."""


def compose(words: Words, tokens: int, salt: int) -> str:
    """Make a text of so many tokens. Its first words spell the salt, and the rest repeat a few.

    Long texts of unrelated words would all average out to much the same vector.
    """
    pool, count = words.words, tokens - words.overhead
    if not pool:
        return ""
    chosen, code = [], (salt + 1) * _STRIDE
    for _ in range(min(count, _SPELLING_WORDS)):
        code, digit = divmod(code, len(pool))
        chosen.append(pool[digit])
    if count > len(chosen):
        draw = random.Random(salt).choices
        chosen += draw(draw(pool, k=_TOPIC_WORDS), k=count - len(chosen))
    return " ".join(chosen)


def lowercase_first(tokenizer: tokenizers.Tokenizer) -> None:
    steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])


def read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"{path} is not a tokenizer: {error}. Pin the model's tokenizer.json."
        ) from error


def _word_counter() -> tokenizers.Tokenizer:
    """Make a tokenizer with a token for each word, and one at each end, as most models add."""
    vocabulary = {word: number for number, word in enumerate(["<", ">", "?", *COMMON_WORDS])}
    counter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    counter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    counter.post_processor = tokenizers.processors.BertProcessing((">", 1), ("<", 0))
    return counter


def _is_text(text: object) -> bool:
    """Whether it is a string with no lone surrogate, on which the library would fail the call."""
    if not isinstance(text, str):
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
