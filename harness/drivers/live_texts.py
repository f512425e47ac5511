"""Live callers' texts to token IDs, at a cost that a huge text cannot blow up."""

from collections.abc import Sequence

from harness.core.request import OVERLONG
from harness.drivers.live_call import BadInput
from harness.model.manifest import Manifest
from harness.model.tokenizer import Tokenizer, Tokens

_MARGIN_TOKENS = 256
"""A cut changes the tokens of the word that it falls in. This many keep that out of what counts."""
_CHARACTERS_A_TOKEN = 16


def tokenise(tokenizer: Tokenizer, manifest: Manifest, texts: Sequence[str]) -> list[Tokens]:
    """Raises BadInput for the first text that the manifest refuses."""
    parts = [_enough_of(text, tokenizer, manifest) for text in texts]
    tokens = tokenizer.encode(parts)
    for index, each in enumerate(tokens):
        if each.refusal == OVERLONG:
            count = f"{each.length:,}" if parts[index] is texts[index] else f"over {each.length:,}"
            raise BadInput(
                f"input {index} is too long (overlong): it has {count} tokens, and "
                f"{manifest.name} takes at most {manifest.max_length:,}. Split it.",
                OVERLONG,
                index,
            )
        if each.refusal is not None:
            raise BadInput(
                f"input {index} is not text: it is no string, holds a lone surrogate, or has no "
                "tokens. Give valid Unicode.",
                each.refusal,
                index,
            )
    return tokens


def _enough_of(text: str, tokenizer: Tokenizer, manifest: Manifest) -> str:
    """An end of a huge text that is overlong by itself, and so is refused or truncated alike.

    The whole of two megabytes would take the tokenizer seconds, and hundreds of megabytes.
    """
    enough = manifest.max_length + _MARGIN_TOKENS
    size = enough * _CHARACTERS_A_TOKEN
    if not isinstance(text, str) or len(text) <= size:
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text
    while size < len(text):
        part = text[-size:] if manifest.truncation_side == "left" else text[:size]
        if tokenizer.count(part) > enough:
            return part
        size *= 4
    return text
