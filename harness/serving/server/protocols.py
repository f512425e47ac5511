"""How OpenAI's and TEI's routes answer: with vectors, tokens or an error. No I/O.

A reply is written in pieces, since its JSON is many times larger than what it is made from.
"""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np

from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokenizer
from harness.scheduling.request import NOT_TEXT, OVERLONG, SMALL_CALL
from harness.serving.calls import INVALID
from harness.serving.server.errors import ApiError, invalid
from harness.serving.server.fields import ParsedCall, json_object, texts_in
from harness.system.errors import InputError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEI_STATUSES = {OVERLONG: 413, NOT_TEXT: 422, INVALID: 422}
_TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}
_CHARACTERS_A_TOKEN = 250
"""TEI's limit on a text to tokenise is so many times the model's length."""
_TOKENS_A_PIECE = 512


@dataclass(frozen=True)
class Dialect:
    texts_key: str
    normalize: bool
    """Whether a call that does not say is normalised, whatever the manifest says."""
    write_reply: Callable[[ParsedCall, Floats, int], Iterator[bytes]]
    write_error: Callable[[ApiError], tuple[int, bytes]]


def _array(count: int, step: int, items: Callable[[slice], Iterable[Any]]) -> Iterator[bytes]:
    """Write a JSON array of `count` items, `step` of them to a piece."""
    for start in range(0, count or 1, step):
        inner = msgspec.json.encode(list(items(slice(start, start + step))))[1:-1]
        yield (b"," if start else b"[") + inner + (b"]" if start + step >= count else b"")


def _openai_reply(call: ParsedCall, vectors: Floats, tokens: int) -> Iterator[bytes]:
    def entries(part: slice) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(vectors[part].astype("<f4"), part.start):
            written = base64.b64encode(row).decode() if call.as_base64 else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": written}

    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield b'{"object":"list","data":'
    yield from _array(len(vectors), SMALL_CALL, entries)
    yield b',"model":%b,"usage":%b}' % (msgspec.json.encode(call.model), msgspec.json.encode(usage))


def _openai_error(error: ApiError) -> tuple[int, bytes]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return error.status, json.dumps({"error": fields}).encode()


def openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "batch-budget"}


def _tei_reply(_call: ParsedCall, vectors: Floats, _tokens: int) -> Iterator[bytes]:
    return _array(len(vectors), SMALL_CALL, lambda part: vectors[part].tolist())


def _tei_error(error: ApiError) -> tuple[int, bytes]:
    kind = "Tokenizer" if error.code == NOT_TEXT else _TEI_TYPES.get(error.status, "Validation")
    status = 424 if kind == "Backend" else _TEI_STATUSES.get(error.code, error.status)
    body = {"error": str(error), "error_type": kind, "code": error.code}
    return status, json.dumps(body).encode()


def tei_info(manifest: Manifest, max_inputs: int, max_calls: int) -> dict[str, Any]:
    pooling = "last_token" if manifest.pooling == "last" else manifest.pooling
    return {
        "model_id": manifest.name,
        "served_model_name": manifest.name,
        "model_sha": manifest.model.revision,
        "model_dtype": "int8" if manifest.quantize else manifest.dtype,
        "model_type": {"embedding": {"pooling": pooling}},
        "max_concurrent_requests": max_calls,
        "max_input_length": manifest.max_length,
        # The policy forms the batches. This is the only limit on tokens that a client meets.
        "max_batch_tokens": max_inputs * manifest.max_length,
        "max_batch_requests": None,
        "max_client_batch_size": max_inputs,
        "auto_truncate": manifest.overlong == "truncate",
        "tokenization_workers": 1,
        "version": version("batch-budget"),
        "sha": None,
        "docker_label": None,
    }


def read_tokenize(body: bytes, manifest: Manifest, max_inputs: int) -> tuple[list[str], str, bool]:
    """Check a call to `/tokenize`. Returns its texts, its prompt, and `add_special_tokens`."""
    given = json_object(body, "inputs")
    texts = texts_in(given.get("inputs"), "inputs", max_inputs)
    special, prompt_name = given.get("add_special_tokens"), given.get("prompt_name")
    if not isinstance(special, bool | None):
        raise invalid("add_special_tokens", "must be true or false.")
    if not isinstance(prompt_name, str | None):
        raise invalid("prompt_name", "must be a string.")
    try:
        prompt = manifest.prompt(prompt_name)
    except InputError as error:
        raise ApiError(400, INVALID, str(error), "prompt_name") from None
    most = _CHARACTERS_A_TOKEN * manifest.max_length
    for index, text in enumerate(texts):
        if len(text) > most:
            raise ApiError(400, OVERLONG, f"input {index} has over {most:,} characters. Split it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            problem = f"input {index} holds a lone surrogate. Give valid Unicode."
            raise ApiError(400, NOT_TEXT, problem) from None
    return texts, prompt, special is not False


def tei_tokens(tokenizer: Tokenizer, text: str, special_tokens: bool) -> Iterator[bytes]:
    """Tokenise a text at once, and keep 16 bytes a token until its pieces are asked for.

    As in TEI, nothing is truncated, and places are in bytes of UTF-8.
    """
    found = tokenizer.encoding(text, special_tokens)
    masked = zip(found.ids, found.tokens, found.special_tokens_mask, strict=True)
    names = {number: name for number, name, special in masked if special}
    table = np.empty((len(found), 4), np.int32)
    table[:, 0], table[:, 1] = found.ids, found.special_tokens_mask
    places = np.cumsum([0, *(len(character.encode()) for character in text)])
    table[:, 2:] = places[np.array(found.offsets, int).reshape(-1, 2)]
    encoded = text.encode()

    def tokens(part: slice) -> Iterator[dict[str, Any]]:
        for number, special, start, stop in table[part].tolist():
            name = names[number] if special else encoded[start:stop].decode()
            place = {"start": None, "stop": None} if special else {"start": start, "stop": stop}
            yield {"id": number, "text": name, "special": bool(special)} | place

    return _array(len(table), _TOKENS_A_PIECE, tokens)


OPENAI = Dialect("input", False, _openai_reply, _openai_error)
TEI = Dialect("inputs", True, _tei_reply, _tei_error)
