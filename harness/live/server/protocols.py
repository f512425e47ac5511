"""How OpenAI's and TEI's embedding routes answer, with vectors or with an error. No I/O."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec

from harness.core.request import NOT_TEXT, OVERLONG, SMALL_CALL
from harness.live.calls import INVALID
from harness.live.server.errors import ApiError
from harness.live.server.fields import ParsedCall
from harness.model.manifest import Manifest
from harness.model.pooling import Floats

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEI_STATUSES = {OVERLONG: 413, NOT_TEXT: 422, INVALID: 422}
_TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}


@dataclass(frozen=True)
class Dialect:
    texts_key: str
    normalize: bool
    """Whether a call that does not say is normalised, whatever the manifest says."""
    write_reply: Callable[[ParsedCall, Floats, int], bytes]
    write_error: Callable[[ApiError], tuple[int, bytes]]


def _floats(vectors: Floats) -> list[Any]:
    """A large reply is written row by row, which lets other calls have the interpreter."""
    if len(vectors) <= SMALL_CALL:
        return list(vectors.tolist())
    return [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in vectors]


def _openai_reply(call: ParsedCall, vectors: Floats, tokens: int) -> bytes:
    if call.as_base64:
        rows: list[Any] = [base64.b64encode(row).decode() for row in vectors.astype("<f4")]
    else:
        rows = _floats(vectors)
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return msgspec.json.encode(
        {"object": "list", "data": data, "model": call.model, "usage": usage}
    )


def _openai_error(error: ApiError) -> tuple[int, bytes]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return error.status, json.dumps({"error": fields}).encode()


def openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "batch-budget"}


def _tei_reply(_call: ParsedCall, vectors: Floats, _tokens: int) -> bytes:
    return msgspec.json.encode(_floats(vectors))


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


OPENAI = Dialect("input", False, _openai_reply, _openai_error)
TEI = Dialect("inputs", True, _tei_reply, _tei_error)
