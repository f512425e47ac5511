"""How OpenAI's and TEI's routes answer: with vectors, tokens or a description. No I/O.

A reply is written in pieces, since its JSON is many times larger than what it is made from.
"""

import base64
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np

from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokenizer
from harness.scheduling.request import SMALL_CALL
from harness.serving.server.fields import ParsedCall

_TOKENS_A_PIECE = 512


def _array(count: int, step: int, items: Callable[[slice], Iterable[Any]]) -> Iterator[bytes]:
    """Write a JSON array of `count` items, `step` of them to a piece."""
    for start in range(0, count or 1, step):
        inner = msgspec.json.encode(list(items(slice(start, start + step))))[1:-1]
        yield (b"," if start else b"[") + inner + (b"]" if start + step >= count else b"")


def openai_reply(call: ParsedCall, vectors: Floats, tokens: int) -> Iterator[bytes]:
    def entries(part: slice) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(vectors[part].astype("<f4"), part.start):
            written = base64.b64encode(row).decode() if call.as_base64 else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": written}

    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield b'{"object":"list","data":'
    yield from _array(len(vectors), SMALL_CALL, entries)
    yield b',"model":%b,"usage":%b}' % (msgspec.json.encode(call.model), msgspec.json.encode(usage))


def openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "batch-budget"}


def tei_reply(vectors: Floats) -> Iterator[bytes]:
    return _array(len(vectors), SMALL_CALL, lambda part: vectors[part].tolist())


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
