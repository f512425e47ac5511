"""Texts of an exact length in tokens, for traces that give lengths alone.

Text decoded from random IDs comes back at another length, since pieces merge. So these texts
are made of whole words, each of which the tokenizer was seen to keep as one token.
"""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Words:
    words: tuple[str, ...]
    overhead: int
    """The tokens of a text beyond one for each word."""


def single_token_words(
    vocabulary: Mapping[str, int], ids_of: Callable[[Sequence[str]], Iterable[list[int]]]
) -> Words:
    """The words that take one token, both at the start of a text and after a space."""
    candidates = sorted({match[1] for piece in vocabulary if (match := _WORD.fullmatch(piece))})
    doubled = ids_of([f"{word} {word}" for word in candidates])
    # Keyed by IDs, so that no two words look alike to the model.
    word_of = dict(zip(map(tuple, doubled), candidates, strict=True))
    fewest = min(map(len, word_of), default=0)
    return Words(tuple(word for ids, word in word_of.items() if len(ids) == fewest), fewest - 2)


def compose(words: Words, tokens: int, salt: int) -> str:
    """The first words spell the salt, which makes the text unique. The rest repeat a few others.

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
