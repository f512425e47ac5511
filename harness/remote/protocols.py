"""What goes to an embeddings route and what comes back, with no I/O.

A server's own words never leave this module: an error's text may quote the input or the key.
"""

import base64
import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from harness.core.errors import InputError
from harness.core.request import QUEUE_FULL, TOO_MANY_INPUTS, Outcome
from harness.files.places import KEY_VARIABLE
from harness.model.manifest import Manifest
from harness.remote.api import Api, NoSuchPath
from harness.targets.target import EXTRA, MALFORMED, MISSING, NULL

Protocol = Literal["openai", "tei", "ollama"]
"""llama.cpp's own route takes OpenAI's calls, and its replies are told by their shape."""

_HARMLESS_QUERY = "api-version"
# Two servers give a refusal the status of a failure, so only their words tell it from one.
_OLLAMA_IS_FULL = b"maximum pending requests exceeded"
_TOO_LONG_FOR_LLAMA_CPP = b"is too large to process"
# Text Embeddings Inference's words, under 413 before version 1.9 and under 422 since.
_TOO_MANY_FOR_TEI = b"maximum allowed batch size"
_TOO_LONG_FOR_TEI = b"must have less than"

TOO_LARGE = "too_large"
# A well-formed reply can still fail one of its inputs, in these ways.
MISSING_INDEX = "missing_index"
REPEATED_INDEX = "repeated_index"
UNKNOWN_INDEX = "unknown_index"
NULL_COMPONENTS = "null_components"
WRONG_RESULTS = frozenset(
    {MISSING, EXTRA, MISSING_INDEX, REPEATED_INDEX, UNKNOWN_INDEX, NULL, NULL_COMPONENTS}
)


@dataclass(frozen=True, slots=True)
class Answer:
    """What one input of a call came to."""

    outcome: Outcome
    reason: str | None = None
    vector: bytes | None = None
    """Float32."""
    hint: str = ""
    """Where `--response` went astray."""


@dataclass(frozen=True)
class Route:
    url: str
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    protocol: Protocol = "openai"
    manifest: Manifest | None = None
    """Its rules go with each call, as far as the protocol has words for them."""
    api: Api | None = None
    """It takes the protocol's place."""

    @property
    def headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return {"Content-Type": "application/json", **bearer}

    def body(self, texts: Sequence[str]) -> bytes:
        """ASCII, so that a lone surrogate travels as an escape, as it would from a browser."""
        if self.api is not None:
            return json.dumps(self.api.body(texts)).encode()
        inputs = texts[0] if len(texts) == 1 else list(texts)
        named = {"model": self.model} if self.model else {}
        bodies: dict[Protocol, dict[str, object]] = {
            "openai": {"input": inputs, "encoding_format": "float", **named},
            "tei": {"inputs": inputs},
            # Ollama takes a bare empty string for no input at all.
            "ollama": {"input": list(texts), **named},
        }
        return json.dumps(bodies[self.protocol] | self._rules()).encode()

    def answers(self, status: int, body: bytes, inputs: int) -> list[Answer]:
        """One for each input, in the order of the call."""
        if status != 200:
            return [self._refusal(status, body)] * inputs
        try:
            reply = json.loads(body)  # Unlike faster parsers, it reads the NaN that Python writes.
        except (ValueError, RecursionError):
            reply = None
        if self.api is not None:
            try:
                return _by_position(self.api.rows(reply), inputs)
            except NoSuchPath as error:
                hint = "it is not JSON" if reply is None else str(error)
                return [Answer(Outcome.FAILED, MALFORMED, hint=hint)] * inputs
        match self.protocol, reply:
            case ("tei", list(rows)) | ("ollama", {"embeddings": list(rows)}):
                return _by_position(rows, inputs)
            case "openai", {"data": list(data)}:
                return _by_index(data, inputs)
            case "openai", list(data):  # llama.cpp's own route
                return _by_index([_pooled(entry) for entry in data], inputs)
        return [_failed(MALFORMED)] * inputs

    def _rules(self) -> dict[str, object]:
        if self.manifest is None or self.protocol == "openai":
            return {}
        rules: dict[str, object] = {"truncate": self.manifest.overlong == "truncate"}
        if self.protocol == "tei":
            rules["normalize"] = self.manifest.normalize
            if rules["truncate"] and self.manifest.truncation_side == "left":
                rules["truncation_direction"] = "Left"
        return rules

    def _refusal(self, status: int, body: bytes) -> Answer:
        if status == 503 and (self.protocol == "ollama" or _OLLAMA_IS_FULL in body):
            return Answer(Outcome.REJECTED, QUEUE_FULL)
        if status == 500 and _TOO_LONG_FOR_LLAMA_CPP in body:
            return Answer(Outcome.REJECTED, TOO_LARGE)
        if status in (413, 422) and _TOO_MANY_FOR_TEI in body:
            return Answer(Outcome.REJECTED, TOO_MANY_INPUTS)
        if status == 422 and _TOO_LONG_FOR_TEI in body:
            return Answer(Outcome.REJECTED, TOO_LARGE)
        # Text Embeddings Inference says 424 when its back end fails, and 408 is a timeout.
        refused = 400 <= status < 500 and status not in (408, 424)
        return Answer(Outcome.REJECTED if refused else Outcome.FAILED, status_reason(status))


def protocols_of(url: str) -> tuple[Protocol, ...]:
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


def status_reason(status: int) -> str:
    return {413: TOO_LARGE, 429: QUEUE_FULL}.get(status, f"http_{status}")


def _failed(reason: str) -> Answer:
    return Answer(Outcome.FAILED, reason)


def _pooled(entry: object) -> object:
    """llama.cpp gives each input a list of vectors: one, or one a token if it does not pool."""
    match entry:
        case {"embedding": [list(vector)], **rest}:
            return {"embedding": vector, **rest}
    return entry


def _by_position(rows: list[Any], inputs: int) -> list[Answer]:
    """With a row too few or too many, no row can be trusted to be at its place."""
    if len(rows) != inputs:
        return [_failed(MISSING if len(rows) < inputs else EXTRA)] * inputs
    return [_vector(row) for row in rows]


def _by_index(data: list[Any], inputs: int) -> list[Answer]:
    entries = [entry for entry in data if entry is not None]
    if not all(isinstance(entry, dict) for entry in entries):
        return [_failed(MALFORMED)] * inputs
    indexes = [entry.get("index") for entry in entries]
    if None in indexes:
        return [_failed(MISSING_INDEX)] * inputs
    if not all(type(index) is int and 0 <= index < inputs for index in indexes):
        return [_failed(UNKNOWN_INDEX)] * inputs
    copies, found = Counter(indexes), dict(zip(indexes, entries, strict=True))
    absent = NULL if len(entries) < len(data) else MISSING
    return [
        _vector(found[index].get("embedding"))
        if copies[index] == 1
        else _failed(REPEATED_INDEX if copies[index] else absent)
        for index in range(inputs)
    ]


def _vector(value: object) -> Answer:
    if value is None:
        return _failed(NULL)
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if type(None) in kinds:
        return _failed(NULL_COMPONENTS)
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        if isinstance(value, str):
            floats = np.frombuffer(base64.b64decode(value, validate=True), "<f4")
            return Answer(Outcome.COMPLETED, vector=floats.astype(np.float32).tobytes())
        if isinstance(value, list) and kinds <= {int, float}:
            return Answer(Outcome.COMPLETED, vector=np.array(value, np.float32).tobytes())
    return _failed(MALFORMED)
