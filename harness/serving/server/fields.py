"""Reads a call's body. Every route takes the same keys, but for the one with the texts. No I/O.

A key that would change the vector is honoured or refused. Only other keys, such as `user`, pass
unread: clients add many of those.
"""

import json
import reprlib
import zlib
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any, NamedTuple

from harness.model.manifest import InputType, Manifest
from harness.scheduling.request import NOT_TEXT, OVERLONG, TOO_MANY_INPUTS
from harness.serving.calls import INVALID, SIDE, STRING, SWITCH, Rule, check_values
from harness.serving.server.errors import ApiError, invalid, too_large
from harness.system.errors import InputError

_SIDES = ("truncation_direction", "truncation_side")
"""TEI's key, and vLLM's."""
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("prompt_name", "input_type"), STRING),
    "truncate": SWITCH,
    **dict.fromkeys(_SIDES, (lambda side: SIDE[0](str(side).lower()), SIDE[1])),
    "encoding_format": (lambda name: name in ("float", "base64"), "float or base64"),
    "deadline_ms": (
        lambda ms: type(ms) in (int, float) and 0 < ms <= 1e9,
        "a number of milliseconds, above 0",
    ),
    "truncate_prompt_tokens": (
        lambda length: type(length) is int and (length > 0 or length == -1),
        "a length, or -1 for the model's limit",
    ),
}
_AS_THEY_ARE = ("dimensions", "normalize", "deadline_ms")
_HONOURED = (
    *_AS_THEY_ARE,
    *_SIDES,
    "prompt_name",
    "input_type",
    "truncate",
    "truncate_prompt_tokens",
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
_KNOWN_KEYS = {key.casefold(): key for key in (*_HONOURED, *_FOREIGN)}
_nearest = lru_cache(256)(partial(get_close_matches, possibilities=_KNOWN_KEYS))
_LONGEST_KEY = 32
_MOST_KEYS = 64
_MOST_GZIP_MEMBERS = 1024
_CHARACTERS_A_TOKEN = 250
"""TEI's limit on a text to tokenise is so many times the model's length."""


class ParsedCall(NamedTuple):
    texts: list[str]
    model: str
    as_base64: bool
    options: dict[str, Any]
    """Keywords for `Batcher.embed`, which checks them."""


def read_call(
    body: bytes, texts_key: str, names: Sequence[str], max_inputs: int, has_prompts: bool
) -> ParsedCall:
    given = _json_object(body, texts_key)
    model = served_name(given.pop("model", None) or names[0], names)
    texts = _texts_in(given.pop(texts_key, None), texts_key, max_inputs)
    if given.get("input_type") == "" or not has_prompts:  # Every kind of text is read alike.
        given.pop("input_type", None)
    check_values(given, _RULES)
    _refuse_unsupported(given, has_prompts)
    kind, length = given.get("input_type"), given.get("truncate_prompt_tokens")
    options = {key: given.get(key) for key in _AS_THEY_ARE} | {
        "class_name": given.get("class"),
        "prompt_name": _agreed(
            prompt_name=given.get("prompt_name"),
            model=None if model in names else model.rpartition(":")[2],
            input_type=kind and InputType(kind),
        ),
        "truncate": _agreed(truncate=given.get("truncate"), truncate_prompt_tokens=length and True),
        "truncation_side": _agreed(**{key: given[key].lower() for key in _SIDES if key in given}),
        "max_length": None if length == -1 else length,
    }
    asked = {name: value for name, value in options.items() if value is not None}
    return ParsedCall(texts, model, given.get("encoding_format") == "base64", asked)


def _agreed(**asked: Any) -> Any:
    """Return the one value of a setting that a call may give under several keys, or None."""
    keys = [key for key, value in asked.items() if value is not None]
    for key in keys[1:]:
        if asked[key] != asked[keys[0]]:
            raise invalid(key, f"contradicts {keys[0]}. Leave one of them out.")
    return asked[keys[0]] if keys else None


def read_tokenize(body: bytes, manifest: Manifest, max_inputs: int) -> tuple[list[str], str, bool]:
    """Check a call to `/tokenize`. Returns its texts, its prompt, and `add_special_tokens`."""
    given = _json_object(body, "inputs")
    texts = _texts_in(given.get("inputs"), "inputs", max_inputs)
    check_values(given, {"prompt_name": STRING, "add_special_tokens": SWITCH})
    try:
        prompt = manifest.prompt(given.get("prompt_name"))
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
    return texts, prompt, given.get("add_special_tokens", True)


def decode_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Inflate a body, within the limit on its size."""
    if (encoding := encoding.lower()) not in ("gzip", "deflate", "br", "zstd", "compress"):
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


def _json_object(body: bytes, texts_key: str) -> dict[str, Any]:
    """Parse a body, and leave out its nulls."""
    try:
        given = json.loads(body)  # It lets a lone surrogate through, so its input can be named.
    except (ValueError, RecursionError) as error:
        problem = f"the body is not JSON: {error}. Send, in UTF-8: {_example(texts_key)}"
        raise ApiError(400, "invalid_json", problem) from None
    if not isinstance(given, dict) or len(given) > _MOST_KEYS:
        problem = f"the body is no JSON object of up to {_MOST_KEYS} keys."
        raise ApiError(400, INVALID, f"{problem} Send: {_example(texts_key)}")
    return {key: value for key, value in given.items() if value is not None}


def _example(texts_key: str) -> str:
    return f'{{"{texts_key}": ["a text", "another"]}}'


def served_name(name: object, names: Sequence[str]) -> str:
    """Check a call's model, which is NAME or NAME:PROMPT."""
    if name not in names and not (isinstance(name, str) and name.rpartition(":")[0] in names):
        remedy = f"Ask for {' or '.join(names)}, or start serve with --alias NAME."
        problem = f"model {reprlib.repr(name)} is not served here. {remedy}"
        raise ApiError(404, "model_not_found", problem, "model")
    return str(name)


def _texts_in(given: object, key: str, max_inputs: int) -> list[str]:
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
        problem = f"the call has {len(given):,} inputs, and the limit is {max_inputs:,}."
        raise ApiError(413, TOO_MANY_INPUTS, f"{problem} Send fewer at a time.", key)
    return given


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
            problem = f"the key {key!a} is unknown. Did you mean {meant}?"
            raise ApiError(400, INVALID, problem, meant)


def known_key(key: str) -> str | None:
    """Find the key, ours or another server's, that this one is or nearly spells."""
    near = _nearest(key.casefold(), n=1, cutoff=0.85) if len(key) <= _LONGEST_KEY else []
    return _KNOWN_KEYS[near[0]] if near else None
