"""What goes to an embeddings route and what comes back, for known and home-made APIs. No I/O."""

import base64
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from harness.model.manifest import Manifest
from harness.scheduling.request import QUEUE_FULL, TOO_MANY_INPUTS
from harness.system.errors import InputError
from harness.system.places import KEY_VARIABLE
from harness.tools.blackbox.target import EXTRA, MALFORMED, MISSING, NULL, Reply, Row, by_position

TEXTS, TEXT = '"$texts"', '"$text"'
_MARK = re.compile(r'(?<!\\)"\$texts?"(?!:)')
"""Either of them as a whole value, in JSON that `json.dumps` wrote."""
_EXAMPLE = """--request '{"texts": "$texts"}', in single quotes, or the shell takes $texts away"""
_KEYS_NAMED = 8
WireProtocol = Literal["openai", "tei", "ollama", "own"]
"""llama.cpp's own route takes OpenAI's calls, and its replies are told by their shape."""
_HARMLESS_QUERY = "api-version"
TOO_LARGE = "too_large"
_REFUSALS = (
    # Ollama and llama.cpp give a refusal the status of a failure, so only their words tell.
    ((503,), b"maximum pending requests exceeded", QUEUE_FULL),
    ((500,), b"is too large to process", TOO_LARGE),
    # Text Embeddings Inference's words, under 413 before version 1.9 and under 422 since.
    ((413, 422), b"maximum allowed batch size", TOO_MANY_INPUTS),
    ((422,), b"must have less than", TOO_LARGE),
)
# A well-formed reply can still fail one of its inputs, in these ways.
MISSING_INDEX = "missing_index"
REPEATED_INDEX = "repeated_index"
UNKNOWN_INDEX = "unknown_index"
NULL_COMPONENTS = "null_components"
WRONG_RESULTS = frozenset(
    {MISSING, EXTRA, MISSING_INDEX, REPEATED_INDEX, UNKNOWN_INDEX, NULL, NULL_COMPONENTS}
)


class NoSuchPath(Exception):
    """Its words name keys of the reply, and none of its values."""


@dataclass(frozen=True)
class Api:
    """A request's JSON, with a mark in place of the texts, and the path to a reply's vectors."""

    request: str
    path: tuple[str, ...] = ()
    one_text: bool = False

    def rows(self, reply: Any) -> list[Any]:
        found = _follow(reply, self.path)
        if not isinstance(found, list | str):
            raise NoSuchPath(f"it leads to {_described(found)}")
        flat = isinstance(found, str) or (found and not isinstance(found[0], list | str | None))
        if flat and not self.one_text:
            what = (
                "a string"
                if isinstance(found, str)
                else f"a list that holds {_described(found[0])}"
            )
            raise NoSuchPath(f"it leads to {what}, and not to a list of vectors")
        return [found] if flat else list(found)


def parse_api(request: str, response: str | None) -> Api:
    try:
        request = json.dumps(json.loads(request))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--request is not JSON ({error}). Write {_EXAMPLE}.") from None
    if len(marks := set(_MARK.findall(request))) != 1:
        raise InputError(
            f"--request holds {'both' if marks else 'neither'} of {TEXTS}, for the list of texts, "
            f"and {TEXT}, for one text. Give one as a whole value: {_EXAMPLE}."
        )
    path = tuple(response.strip(".").split(".")) if response and response.strip(".") else ()
    if "" in path or any(set(part) & set("[]") for part in path):
        raise InputError(
            f"--response {response} is not a dotted path. Write vectors, or data.*.embedding."
        )
    return Api(request, path, TEXT in marks)


def _follow(value: Any, path: Sequence[str]) -> Any:
    for place, part in enumerate(path):
        if part == "*" and isinstance(value, list):
            rest = path[place + 1 :]
            return [None if item is None else _follow(item, rest) for item in value]
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            raise NoSuchPath(f"{part} is not found in {_described(value)}")
    return value


def _described(value: Any) -> str:
    if isinstance(value, dict):
        keys = ", ".join(ascii(key[:30])[1:-1] for key in list(value)[:_KEYS_NAMED])
        return f"an object whose keys are: {keys}" if keys else "an empty object"
    kinds = {list: "a list (* stands for each item)", str: "a string", type(None): "null"}
    return kinds.get(type(value), "numbers")


@dataclass(frozen=True)
class Route:
    url: str
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    protocol: WireProtocol = "openai"
    manifest: Manifest | None = None
    """Its rules go with each call, as far as the protocol has words for them."""
    own: Api | None = None

    @cached_property
    def api(self) -> Api:
        if self.own is not None:
            return self.own
        named, manifest = {"model": self.model} if self.model else {}, self.manifest
        if self.protocol == "openai":
            return Api(json.dumps({"input": "$texts", "encoding_format": "float", **named}))
        rules: dict[str, object] = {"truncate": manifest.overlong == "truncate"} if manifest else {}
        if self.protocol == "ollama":
            return Api(json.dumps({"input": "$texts", **named, **rules}), ("embeddings",))
        if manifest is not None:
            rules["normalize"] = manifest.normalize
            if rules["truncate"] and manifest.truncation_side == "left":
                rules["truncation_direction"] = "Left"
        return Api(json.dumps({"inputs": "$texts", **rules}))

    @property
    def unwraps(self) -> bool:
        """A lone text goes without its list. Ollama would take a bare "" for no input at all."""
        return self.protocol in ("openai", "tei") or self.api.one_text

    def body(self, texts: Sequence[str]) -> bytes:
        """ASCII, so that a lone surrogate travels as an escape, as it would from a browser."""
        inputs = texts[0] if len(texts) == 1 and self.unwraps else list(texts)
        return json.dumps(inputs).join(_MARK.split(self.api.request)).encode()

    def reply(self, status: int, body: bytes, inputs: int) -> Reply:
        if status != 200:
            return self._refusal(status, body)
        try:
            reply = json.loads(body)  # Unlike faster parsers, it reads the NaN that Python writes.
            if self.protocol == "openai":
                return Reply("answered", rows=_by_index(reply, inputs))
            return Reply("answered", rows=by_position([*map(_row, self.api.rows(reply))], inputs))
        except (ValueError, RecursionError, NoSuchPath) as error:
            words = str(error) if isinstance(error, NoSuchPath) else "it is not JSON"
            return Reply("answered", words=words, rows=[MALFORMED] * inputs)

    def _refusal(self, status: int, body: bytes) -> Reply:
        told = next((why for codes, sign, why in _REFUSALS if status in codes and sign in body), "")
        if told == QUEUE_FULL or status == 429 or (status, self.protocol) == (503, "ollama"):
            return Reply("busy", QUEUE_FULL)
        # Text Embeddings Inference says 424 when its back end fails, and 408 is a timeout.
        refused = told or (400 <= status < 500 and status not in (408, 424))
        reason = told or (TOO_LARGE if status == 413 else f"http_{status}")
        return Reply("refused" if refused else "failed", reason)


def protocols_of(url: str) -> tuple[WireProtocol, ...]:
    """Those that the path suggests, the likeliest first."""
    path = urlsplit(url).path.rstrip("/")
    if path.endswith("/api/embed"):
        return "ollama", "tei"  # A proxy may have put Text Embeddings Inference under /api.
    return ("tei",) if path.endswith("/embed") else ("openai",)


def key_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{KEY_VARIABLE} holds a line break or a character outside ASCII. Set it to the key."
        )
    return key or None


def check_url(url: str) -> None:
    """No message repeats the URL, since a refused one may hold a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise InputError(
            "--url is not an http or https URL. Give the route in full, as in "
            "http://127.0.0.1:8000/v1/embeddings."
        )
    names = {name for name, _ in parse_qsl(parts.query, keep_blank_values=True)}
    if "@" in parts.netloc or parts.fragment or names - {_HARMLESS_QUERY}:
        raise InputError(
            f"--url holds a user name, a password, a fragment or a query other than "
            f"{_HARMLESS_QUERY}, and results store the command line. Take it out, and put a key "
            f"in {KEY_VARIABLE}."
        )


def _by_index(reply: Any, inputs: int) -> list[Row]:
    data = reply.get("data") if isinstance(reply, dict) else reply
    if not isinstance(data, list) or not all(isinstance(entry, dict | None) for entry in data):
        return [MALFORMED] * inputs
    entries = [entry for entry in data if entry is not None]
    indexes = [entry.get("index") for entry in entries]
    if not all(type(index) is int and 0 <= index < inputs for index in indexes):
        return [MISSING_INDEX if None in indexes else UNKNOWN_INDEX] * inputs
    rows: list[Row] = [NULL if len(entries) < len(data) else MISSING] * inputs
    copies = Counter(indexes)
    for index, entry in zip(indexes, entries, strict=True):
        match value := entry.get("embedding"):
            case [list(pooled)] if data is reply:  # llama.cpp's own route has a list for each text.
                value = pooled
        rows[index] = _row(value) if copies[index] == 1 else REPEATED_INDEX
    return rows


def _row(value: object) -> Row:
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        if isinstance(value, str):
            return np.frombuffer(base64.b64decode(value, validate=True), "<f4").astype(np.float32)
        if isinstance(value, list) and kinds <= {int, float}:
            return np.array(value, np.float32)
    return NULL if value is None else NULL_COMPONENTS if type(None) in kinds else MALFORMED
