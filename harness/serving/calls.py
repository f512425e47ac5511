"""One live call: its keywords, its texts on their way to vectors, and the ways it can fail."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np
from msgspec.structs import replace

from harness.model.engines.engine import Engine
from harness.model.manifest import Manifest
from harness.model.pooling import Floats, scale_and_cut, shorten, unit_length
from harness.scheduling.request import (
    OVERLONG,
    QUEUE_FULL,
    WORKER_DIED,
    WORKER_RAISED,
    WORKER_STALLED,
)
from harness.system.errors import HarnessError, InputError

INVALID = "invalid_request"
EXPIRED = "expired"
NOT_FINITE = "not_finite"
CLOSED = "closed"
BROKEN = "broken"

_CAUSES = {
    QUEUE_FULL: "the queue is full. Try again later.",
    EXPIRED: "the deadline passed before the vectors were ready. Try again later.",
    WORKER_RAISED: "the encoder raised an error. Leave that text out.",
    WORKER_DIED: "a worker died with this call's batch, and is being replaced. Try again.",
    WORKER_STALLED: "a worker stalled on this call's batch, and is being replaced. If it was only "
    "slow, raise --batch-timeout-ms.",
    NOT_FINITE: "the model gave NaN or infinity. Pin another export.",
    CLOSED: "the batcher was closed before it could serve this call. Send it to another.",
}


class BadInput(InputError):
    """The call can never be served as it is. `index` is the place of the text at fault, if any."""

    def __init__(
        self, message: str, reason: str = INVALID, index: int | None = None, key: str | None = None
    ) -> None:
        super().__init__(message)
        self.reason, self.index, self.key = reason, index, key


class NotServed(HarnessError):
    """The texts are valid, but got no vectors. `reason` says why."""

    exit_status = 3
    retry_after_s: float | None = None
    """With a full queue: about how long until it has room for this call."""
    index: int | None = None
    """If the engine raised: the place of the text on which it did."""

    def __init__(self, reason: str, message: str | None = None) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1] or _CAUSES[self.reason])


class CallOptions(TypedDict, total=False):
    """The keywords of `Batcher.embed`. None leaves a choice to the batcher and its manifest."""

    class_name: str | None
    prompt_name: str | None
    dimensions: int | None
    deadline_ms: float | None
    truncate: bool | None
    truncation_side: Literal["left", "right"] | None
    max_length: int | None
    normalize: bool | None
    on_lengths: Callable[[list[int]], object] | None


Rule = tuple[Callable[[Any], object], str]
"""A test of a value, and what to give instead of one that fails it."""
SWITCH: Rule = (lambda value: isinstance(value, bool), "true or false")
STRING: Rule = (lambda value: isinstance(value, str), "a string")
SIDE: Rule = (lambda value: value in ("left", "right"), "left or right")
DURATION: Rule = (
    lambda ms: isinstance(ms, int | float) and 0 <= ms <= 1e12,
    "a finite number of milliseconds, 0 or more",
)


def _is_name(name: object) -> bool:
    """A class goes into metrics and recordings, so it must be a name and not a text."""
    is_plain = isinstance(name, str) and name.isprintable() and name == name.strip()
    return is_plain and 0 < len(str(name)) <= 64


CLASS: Rule = (_is_name, "a name of 1 to 64 printable characters, with no space at either end")


def check_values(given: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    """Refuse the first value that breaks its key's rule. None is the same as leaving a key out."""
    for key, value in given.items():
        if value is not None and key in rules and not rules[key][0](value):
            raise BadInput(f"{key} is {reprlib.repr(value)}. Give {rules[key][1]}.", key=key)


def option_rules(size: int) -> dict[str, Rule]:
    """Return a rule for each of `CallOptions`, under a model with vectors of this size."""
    return {
        "class_name": CLASS,
        "prompt_name": STRING,
        "dimensions": (lambda n: type(n) is int and 0 < n <= size, f"a whole number, 1 to {size}"),
        "deadline_ms": DURATION,
        "truncate": SWITCH,
        "truncation_side": SIDE,
        "max_length": (lambda n: type(n) is int and n > 0, "a whole number of tokens, above 0"),
        "normalize": SWITCH,
        "on_lengths": (callable, "a function"),
    }


Ending = list[bytes] | NotServed


@dataclass(eq=False, slots=True)
class LiveCall:
    """Each text is one request. The caller gets a vector for every one of them, or one error."""

    texts: list[str]
    options: CallOptions
    engine: Engine[Any]
    deadline_ns: int | None
    lengths: list[int] = field(default_factory=list)
    rows: list[bytes] = field(default_factory=list)
    """As the engine takes them."""
    is_submitted: bool = False
    request_ids: list[str] = field(default_factory=list)
    vectors: dict[int, bytes] = field(default_factory=dict)
    failure: NotServed | None = None
    manifest: Manifest = field(init=False)
    """The model's, with the call's own truncation and normalising."""

    def __post_init__(self) -> None:
        manifest, asked = self.engine.model.manifest, self.options.get
        wishes = {key: asked(key) for key in ("truncation_side", "max_length", "normalize")}
        if (truncate := asked("truncate")) is not None:
            wishes["overlong"] = "truncate" if truncate else "reject"
        changes = {k: v for k, v in wishes.items() if v not in (None, getattr(manifest, k))}
        self.manifest = replace(manifest, **changes) if changes else manifest

    def tokenise(self) -> None:
        """Fill in the rows and their lengths. Raises BadInput for the first bad text."""
        manifest, tokenizer = self.manifest, self.engine.model.tokenizer
        limit, prompt_name = self.options.get("max_length"), self.options.get("prompt_name")
        most = self.engine.model.manifest.max_length
        if limit and not (least := tokenizer.count("", prompt_name)) <= limit <= most:
            raise BadInput(
                f"the length limit is {reprlib.repr(limit)}. Give {least} to {most:,}: the special "
                f"tokens and prompt alone take {least}, and {manifest.name} takes at most {most:,}."
            )
        if manifest is not self.engine.model.manifest:
            tokenizer = tokenizer.under(manifest)
        parts = [tokenizer.enough_of(text) for text in self.texts]
        tokens = tokenizer.encode(parts, prompt_name)
        for index, each in enumerate(tokens):
            if each.refusal == OVERLONG:
                is_whole = parts[index] is self.texts[index]
                size = each.size if is_whole else f"over {each.length:,} tokens"
                problem = (
                    f"is too long (overlong): it has {size}, and {manifest.name} takes at most "
                    f"{manifest.max_length:,}. Split it, or set truncate to true in the call."
                )
                raise BadInput(f"input {index} {problem}", OVERLONG, index)
            if each.refusal is not None:
                cause = "it is no string, holds a lone surrogate, or has no tokens"
                problem = f"is not text: {cause}. Give valid Unicode."
                raise BadInput(f"input {index} {problem}", each.refusal, index)
        self.lengths = [each.length for each in tokens]
        self.rows = list(map(self.engine.row, tokens))

    def result(self, ending: Ending, size: int) -> Floats:
        """Take the pooler's last steps, which the workers left out, and cut to `dimensions`."""
        if isinstance(ending, NotServed):
            raise ending
        shape = len(ending), len(ending[0]) // 4 if ending else size
        vectors: Floats = np.ndarray(shape, np.float32, bytearray().join(ending))
        if b"\0" in np.isfinite(vectors).tobytes():  # With cold caches, `all` costs far more.
            raise NotServed(NOT_FINITE)
        if self.engine.applies_manifest:
            vectors = scale_and_cut(vectors, self.manifest)
        elif self.options.get("normalize"):
            vectors = unit_length(vectors)
        return shorten(vectors, self.options.get("dimensions"), self.manifest)


def check_is_texts(texts: object) -> None:
    """Refuse what a loop would turn into letters, keys or the names of columns."""
    if isinstance(texts, str | bytes | Mapping) or getattr(texts, "ndim", 1) != 1:
        kind = type(texts).__name__
        raise TypeError(f"texts is a {kind}. Give a list of strings, as in embed([text]).")
