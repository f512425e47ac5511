"""What goes to an embeddings route and what comes back, for known and home-made APIs. No I/O."""

import base64
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from harness.model.manifest import Manifest
from harness.scheduling.request import QUEUE_FULL, TOO_MANY_INPUTS, Outcome
from harness.system.errors import InputError
from harness.system.places import KEY_VARIABLE
from harness.tools.blackbox.target import EXTRA, MALFORMED, MISSING, NULL

TEXTS, TEXT = "$texts", "$text"
_EXAMPLE = """--request '{"texts": "$texts"}', in single quotes, or the shell takes $texts away"""
_KEYS_NAMED = 8
WireProtocol = Literal["openai", "tei", "ollama"]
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


class NoSuchPath(Exception):
    """Its words name keys of the reply, and none of its values."""


@dataclass(frozen=True)
class Api:
    request: Any
    path: tuple[str, ...]
    one_text: bool

    @classmethod
    def parse(cls, request: str, response: str | None) -> Self:
        try:
            body = json.loads(request)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--request is not JSON ({error}). Write {_EXAMPLE}.") from None
        marks = {value for value in _values(body) if value in (TEXTS, TEXT)}
        if len(marks) != 1:
            cause = "both" if marks else "neither"
            raise InputError(
                f'--request holds {cause} of "{TEXTS}", for the list of texts, and "{TEXT}", for '
                f"one text. Give one as a whole value: {_EXAMPLE}."
            )
        path = tuple(response.strip(".").split(".")) if response and response.strip(".") else ()
        if "" in path or any(set(part) & set("[]") for part in path):
            raise InputError(
                f"--response {response} is not a dotted path. Write vectors, or data.*.embedding."
            )
        return cls(body, path, TEXT in marks)

    def body(self, texts: Sequence[str]) -> Any:
        return _filled(self.request, {TEXTS: list(texts), TEXT: texts[0]})

    def rows(self, reply: Any) -> list[Any]:
        found = _follow(reply, self.path)
        if not isinstance(found, list | str):
            raise NoSuchPath(f"it leads to {_described(found)}")
        flat = isinstance(found, str) or (found and not isinstance(found[0], list | str | None))
        if flat and not self.one_text:
            what = "a string" if isinstance(found, str) else f"a list of {_described(found[0])}"
            raise NoSuchPath(f"it leads to {what}, and not to a list of vectors")
        return [found] if flat else list(found)

    def rows_in_python(self) -> str:
        """What `rows` does, as an expression of `reply`."""

        def spelled(name: str, path: Sequence[str]) -> str:
            for place, part in enumerate(path):
                if part == "*":
                    return f"[{spelled('item', path[place + 1 :])} for item in {name}]"
                name += f"[{part if part.isdecimal() else repr(part)}]"
            return name

        found = spelled("reply", self.path)
        if not self.one_text:
            return found
        return f"[row if isinstance(row := {found}, str) or row[0] * 0 == 0 else row[0]]"


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)


def _filled(value: Any, marks: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, marks) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, marks) for item in value]
    return marks.get(value, value) if isinstance(value, str) else value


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


@dataclass(frozen=True, slots=True)
class TextResult:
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
    protocol: WireProtocol = "openai"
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
        bodies: dict[WireProtocol, dict[str, object]] = {
            "openai": {"input": inputs, "encoding_format": "float", **named},
            "tei": {"inputs": inputs},
            # Ollama takes a bare empty string for no input at all.
            "ollama": {"input": list(texts), **named},
        }
        return json.dumps(bodies[self.protocol] | self._rules()).encode()

    def answers(self, status: int, body: bytes, inputs: int) -> list[TextResult]:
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
                return [TextResult(Outcome.FAILED, MALFORMED, hint=hint)] * inputs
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

    def _refusal(self, status: int, body: bytes) -> TextResult:
        if status == 503 and (self.protocol == "ollama" or _OLLAMA_IS_FULL in body):
            return TextResult(Outcome.REJECTED, QUEUE_FULL)
        if status == 500 and _TOO_LONG_FOR_LLAMA_CPP in body:
            return TextResult(Outcome.REJECTED, TOO_LARGE)
        if status in (413, 422) and _TOO_MANY_FOR_TEI in body:
            return TextResult(Outcome.REJECTED, TOO_MANY_INPUTS)
        if status == 422 and _TOO_LONG_FOR_TEI in body:
            return TextResult(Outcome.REJECTED, TOO_LARGE)
        # Text Embeddings Inference says 424 when its back end fails, and 408 is a timeout.
        refused = 400 <= status < 500 and status not in (408, 424)
        return TextResult(Outcome.REJECTED if refused else Outcome.FAILED, status_reason(status))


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


def status_reason(status: int) -> str:
    return {413: TOO_LARGE, 429: QUEUE_FULL}.get(status, f"http_{status}")


def _failed(reason: str) -> TextResult:
    return TextResult(Outcome.FAILED, reason)


def _pooled(entry: object) -> object:
    """llama.cpp gives each input a list of vectors: one, or one a token if it does not pool."""
    match entry:
        case {"embedding": [list(vector)], **rest}:
            return {"embedding": vector, **rest}
    return entry


def _by_position(rows: list[Any], inputs: int) -> list[TextResult]:
    """With a row too few or too many, no row can be trusted to be at its place."""
    if len(rows) != inputs:
        return [_failed(MISSING if len(rows) < inputs else EXTRA)] * inputs
    return [_vector(row) for row in rows]


def _by_index(data: list[Any], inputs: int) -> list[TextResult]:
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


def _vector(value: object) -> TextResult:
    if value is None:
        return _failed(NULL)
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if type(None) in kinds:
        return _failed(NULL_COMPONENTS)
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        if isinstance(value, str):
            floats = np.frombuffer(base64.b64decode(value, validate=True), "<f4")
            return TextResult(Outcome.COMPLETED, vector=floats.astype(np.float32).tobytes())
        if isinstance(value, list) and kinds <= {int, float}:
            return TextResult(Outcome.COMPLETED, vector=np.array(value, np.float32).tobytes())
    return _failed(MALFORMED)
