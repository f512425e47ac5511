"""Reads a call's body. Every route takes the same keys, but for the one with the texts. No I/O.

A key that would change the vector is honoured or refused. Only other keys, such as `user`, pass
unread: clients add many of those.
"""

import json
import reprlib
import zlib
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import msgspec

from harness.model.manifest import InputType
from harness.scheduling.request import TOO_MANY_INPUTS
from harness.serving.calls import INVALID
from harness.serving.server.errors import ApiError, invalid, too_large

_HONOURED = (
    *("dimensions", "normalize", "prompt_name", "input_type", "deadline_ms", "truncate"),
    *("truncate_prompt_tokens", "truncation_direction", "truncation_side"),
)
_CHOOSE_PROMPTS = ("input_type", "text_type", "task", "task_type", "is_query")
_PROMPT = "Send prompt_name, with one of the manifest's prompts."
_TRUNCATE = "Send truncate or truncate_prompt_tokens."
_NORMALIZE = "Send normalize."
_DIMENSIONS = "Send dimensions."
_LEAVE_OUT = "Leave it out."
# Other servers' keys: the remedy, and then the values that ask for what is done here anyway.
_FOREIGN: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_CHOOSE_PROMPTS[1:], (_PROMPT, "")),
    **dict.fromkeys(("instruct", "instruction", "prompt", "prefix"), (_PROMPT, "")),
    **dict.fromkeys(("truncation", "auto_truncate", "max_length"), (_TRUNCATE,)),
    **dict.fromkeys(("normalized", "normalize_embeddings", "embd_normalize"), (_NORMALIZE,)),
    **dict.fromkeys(("use_activation", "activation"), (_NORMALIZE,)),
    **dict.fromkeys(("output_dimension", "output_dimensionality"), (_DIMENSIONS,)),
    **dict.fromkeys(("truncate_dim", "dim", "dims"), (_DIMENSIONS,)),
    **dict.fromkeys(
        ("embed_dtype", "output_dtype", "embedding_type", "embedding_types", "precision"),
        ("Vectors are float32. Leave it out.", "float", "float32", ["float"]),
    ),
    **dict.fromkeys(("pooling", "pooling_type"), ("The manifest sets the pooling. Leave it out.",)),
    **dict.fromkeys(
        ("parameters", "extra_body", "encode_kwargs"), ("Put its keys beside the texts.", {})
    ),
    "add_special_tokens": (_LEAVE_OUT, True),
    "late_chunking": (_LEAVE_OUT, False),
    "endianness": (_LEAVE_OUT, "little", "native"),
    "modality": (_LEAVE_OUT, "text"),
    "padding": (_LEAVE_OUT, "do_not_pad"),
}
_LONGEST_KEY = 32
_MOST_KEYS = 64
_MOST_GZIP_MEMBERS = 1024


class ParsedCall(msgspec.Struct, frozen=True):
    texts: list[str]
    model: str
    as_base64: bool
    options: dict[str, Any]
    """Keywords for `Batcher.embed`, which checks them."""


def read_call(
    body: bytes, texts_key: str, names: Sequence[str], max_inputs: int, has_prompts: bool
) -> ParsedCall:
    given = json_object(body, texts_key)
    model = served_name(given.pop("model", None) or names[0], names)
    if (prompt_name := _prompt_name(given, model, names, has_prompts)) is not None:
        given["prompt_name"] = prompt_name
    encoding = given.pop("encoding_format", None)
    if encoding not in (None, "float", "base64"):
        raise invalid("encoding_format", f"is {reprlib.repr(encoding)}. Give float or base64.")
    texts = texts_in(given.pop(texts_key, None), texts_key, max_inputs)
    fields = {key: value for key, value in given.items() if value is not None}
    _refuse_unsupported(fields, has_prompts)
    options = _options(fields) | _truncation(fields)
    asked = {name: value for name, value in options.items() if value is not None}
    return ParsedCall(texts, model, encoding == "base64", asked)


def decode_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Inflate a body, within the limit on its size."""
    if encoding not in ("gzip", "deflate", "br", "zstd", "compress"):
        return body
    # Some clients leave out zlib's header, which starts with an 8.
    is_bare = encoding == "deflate" and not (body and body[0] & 15 == zlib.DEFLATED)
    inflated = bytearray()
    for _ in range(_MOST_GZIP_MEMBERS):
        member = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else 32 + zlib.MAX_WBITS)
        try:
            inflated += member.decompress(body, max_bytes + 1 - len(inflated))
        except zlib.error:
            break
        if len(inflated) > max_bytes:
            raise too_large(max_bytes)
        if not member.eof:
            break
        if not (body := member.unused_data):
            return bytes(inflated)
    remedy = "Check its encoding headers: gzip and deflate are supported."
    raise ApiError(400, "invalid_body", f"the body cannot be decoded. {remedy}")


def json_object(body: bytes, texts_key: str) -> dict[str, Any]:
    try:
        try:
            given = msgspec.json.decode(body)
        except (msgspec.DecodeError, ValueError):
            # json lets a lone surrogate through, so that its input can be named.
            given = json.loads(body)
    except (ValueError, RecursionError) as error:
        problem = f"the body is not JSON: {error}. Send, in UTF-8: {_example(texts_key)}"
        raise ApiError(400, "invalid_json", problem) from None
    if not isinstance(given, dict) or len(given) > _MOST_KEYS:
        problem = f"the body is no JSON object of up to {_MOST_KEYS} keys."
        raise ApiError(400, INVALID, f"{problem} Send: {_example(texts_key)}")
    return given


def _example(texts_key: str) -> str:
    return f'{{"{texts_key}": ["a text", "another"]}}'


def served_name(name: object, names: Sequence[str]) -> str:
    """Check a call's model, which is NAME or NAME:PROMPT."""
    if name not in names and not (isinstance(name, str) and name.rpartition(":")[0] in names):
        raise ApiError(
            404,
            "model_not_found",
            f"model {reprlib.repr(name)} is not served here. Ask for {' or '.join(names)}, or "
            "start serve with --alias NAME.",
            "model",
        )
    return str(name)


def _prompt_name(
    given: dict[str, Any], model: str, names: Sequence[str], has_prompts: bool
) -> str | None:
    """Take the prompt's name out of a call, which may give it in any of three places."""
    asked = {key: given.pop(key, None) for key in ("prompt_name", "input_type")}
    asked["model"] = None if model in names else model.rpartition(":")[2]
    if asked["input_type"] == "" or not has_prompts:  # Every kind of text is read alike.
        del asked["input_type"]
    asked = {key: name for key, name in asked.items() if name is not None}
    if not asked:
        return None
    first, chosen = next(iter(asked.items()))
    for key, name in asked.items():
        if not isinstance(name, str):
            raise invalid(key, "must be a string.")
        if name != chosen:
            raise invalid(key, f"names another prompt than {first} does. Leave one of them out.")
    return InputType(chosen) if [*asked] == ["input_type"] else str(chosen)


def texts_in(given: object, key: str, max_inputs: int) -> list[str]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise invalid(key, f"must be a string, or a list of one or more. Send: {_example(key)}")
    for index, text in enumerate(given):
        if isinstance(text, int | list):
            raise invalid(
                key,
                f"{index} is not a string. Send texts: token IDs are refused, since a client's "
                "tokenizer is not the model's. For LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False.",
            )
        if not isinstance(text, str):
            raise invalid(key, f"{index} is not a string. Send: {_example(key)}")
    if len(given) > max_inputs:
        raise ApiError(
            413,
            TOO_MANY_INPUTS,
            f"the call has {len(given):,} inputs, and the limit is {max_inputs:,}. "
            "Send fewer at a time.",
            key,
        )
    return given


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    deadline_ms = fields.get("deadline_ms", 1)
    if not (type(deadline_ms) in (int, float) and 0 < deadline_ms <= 1e9):
        raise invalid("deadline_ms", "must be a number of milliseconds, above 0.")
    keys = ("dimensions", "deadline_ms", "prompt_name", "normalize")
    return {key: fields.get(key) for key in keys} | {"class_name": fields.get("class")}


def _truncation(fields: dict[str, Any]) -> dict[str, Any]:
    """TEI says `truncate` and `truncation_direction`. The other two keys are vLLM's."""
    truncate, length = fields.get("truncate"), fields.get("truncate_prompt_tokens")
    if length is not None:
        if type(length) is not int or not (length == -1 or length > 0):
            raise invalid(
                "truncate_prompt_tokens", "must be a length, or -1 for the model's limit."
            )
        if truncate is False:
            raise invalid("truncate_prompt_tokens", "contradicts truncate. Leave one of them out.")
        truncate = True if truncate is None else truncate
    keys = ("truncation_direction", "truncation_side")
    sides = [fields[key] for key in keys if key in fields]
    sides = [side.lower() if isinstance(side, str) else side for side in sides]
    if len(sides) == 2 and sides[0] != sides[1]:
        raise invalid(keys[1], f"contradicts {keys[0]}. Leave one of them out.")
    return {
        "truncate": truncate,
        "truncation_side": next(iter(sides), None),
        "max_length": None if length == -1 else length,
    }


def _refuse_unsupported(fields: dict[str, Any], has_prompts: bool) -> None:
    for key, value in fields.items():
        meant = known_key(key)
        if meant is None or (meant in _CHOOSE_PROMPTS and not has_prompts):
            continue
        if meant in _FOREIGN:
            remedy, *harmless = _FOREIGN[meant]
            if value not in harmless:
                raise invalid(meant, f"would change the vector, and is not supported. {remedy}")
        elif meant != key:
            raise ApiError(
                400, INVALID, f"the key {key!a} is unknown. Did you mean {meant}?", meant
            )


def known_key(key: str) -> str | None:
    """Find the key, ours or another server's, that this one is or nearly spells."""
    return _nearest_key(key.lower()) if len(key) <= _LONGEST_KEY else None


@lru_cache(256)
def _nearest_key(key: str) -> str | None:
    return next(iter(get_close_matches(key, [*_HONOURED, *_FOREIGN], n=1, cutoff=0.85)), None)
