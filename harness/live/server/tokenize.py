"""TEI's `/tokenize`: each text's tokens, with their places. No I/O.

As in TEI, nothing is truncated, and places are in bytes of UTF-8, counted from the prompt's start.
"""

from collections.abc import Iterator
from itertools import accumulate

import msgspec

from harness.core.errors import InputError
from harness.core.request import NOT_TEXT, OVERLONG
from harness.live.calls import INVALID
from harness.live.server.errors import ApiError, invalid
from harness.live.server.fields import json_object, texts_in
from harness.model.model import Model

_CHARACTERS_A_TOKEN = 250
"""TEI's limit on a text is so many times the model's length."""


class _Token(msgspec.Struct, gc=False):
    id: int
    text: str
    special: bool
    start: int | None = None
    stop: int | None = None


def tokenize(body: bytes, model: Model, max_inputs: int) -> bytes:
    given = json_object(body, "inputs")
    texts = texts_in(given.get("inputs"), "inputs", max_inputs)
    special, prompt_name = given.get("add_special_tokens"), given.get("prompt_name")
    if not isinstance(special, bool | None):
        raise invalid("add_special_tokens", "must be true or false.")
    if not isinstance(prompt_name, str | None):
        raise invalid("prompt_name", "must be a string.")
    try:
        prompt = model.manifest.prompt(prompt_name)
    except InputError as error:
        raise ApiError(400, INVALID, str(error), "prompt_name") from None
    most = _CHARACTERS_A_TOKEN * model.manifest.max_length
    rows = []
    for index, text in enumerate(texts):
        if len(text) > most:
            raise ApiError(400, OVERLONG, f"input {index} has over {most:,} characters. Split it.")
        try:
            tokens = list(_tokens(model, prompt + text, special is not False))
        except UnicodeEncodeError:
            problem = f"input {index} holds a lone surrogate. Give valid Unicode."
            raise ApiError(400, NOT_TEXT, problem) from None
        rows.append(msgspec.Raw(msgspec.json.encode(tokens)))
    return msgspec.json.encode(rows)


def _tokens(model: Model, text: str, special_tokens: bool) -> Iterator[_Token]:
    places = [0, *accumulate(len(character.encode()) for character in text)]
    found = model.tokenizer.encoding(text, special_tokens)
    columns = found.ids, found.tokens, found.special_tokens_mask, found.offsets
    for number, name, special, (start, stop) in zip(*columns, strict=True):
        if special:
            yield _Token(number, name, True)
        else:
            yield _Token(number, text[start:stop], False, places[start], places[stop])
