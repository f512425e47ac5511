"""A live caller's texts on their way through the scheduler, and the ways in which that can fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harness.model.manifest import Manifest
from harness.model.tokenizer import Tokenizer, Tokens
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

    def __init__(self, message: str, reason: str, index: int | None = None) -> None:
        super().__init__(message, reason, index)  # All of them, so that it can be pickled.
        self.reason, self.index = reason, index

    def __str__(self) -> str:
        return str(self.args[0])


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


Ending = list[bytes] | NotServed


@dataclass(eq=False, slots=True)
class LiveCall:
    """Each text is one request. The caller gets a vector for every one of them, or one error."""

    rows: list[bytes]
    """As the engine takes them."""
    lengths: list[int]
    characters: list[int]
    deadline_ns: int | None
    class_name: str | None = None
    answer: Callable[[Ending], object] = lambda _ending: None
    """Called from any thread. If the policy is stuck it may be called again: the first counts."""
    request_ids: list[str] = field(default_factory=list)
    vectors: dict[int, bytes] = field(default_factory=dict)
    failure: str | None = None
    failed_place: int = 0
    excess: int = 0
    """If the queue was full: by how many texts."""

    def succeed(self) -> None:
        self.answer([self.vectors[place] for place in range(len(self.rows))])


_LONGEST_CLASS = 64


def check_class(name: object) -> None:
    """A class goes into metrics and recordings, so it must be a name and not a text."""
    is_name = isinstance(name, str) and name.isprintable() and name == name.strip()
    if name is not None and not (is_name and 0 < len(str(name)) <= _LONGEST_CLASS):
        raise BadInput(
            f"the class is not a name. Give 1 to {_LONGEST_CLASS} printable characters, with no "
            "space at either end.",
            INVALID,
        )


def tokenise(
    tokenizer: Tokenizer, manifest: Manifest, texts: Sequence[str], prompt_name: str | None = None
) -> list[Tokens]:
    """Raises BadInput for the first text that the manifest refuses."""
    parts = [tokenizer.enough_of(text) for text in texts]
    tokens = tokenizer.encode(parts, prompt_name)
    for index, each in enumerate(tokens):
        if each.refusal == OVERLONG:
            size = each.size if parts[index] is texts[index] else f"over {each.length:,} tokens"
            raise BadInput(
                f"input {index} is too long (overlong): it has {size}, and "
                f"{manifest.name} takes at most {manifest.max_length:,}. Split it, or set "
                "truncate to true in the call.",
                OVERLONG,
                index,
            )
        if each.refusal is not None:
            raise BadInput(
                f"input {index} is not text: it is no string, holds a lone surrogate, or has no "
                "tokens. Give valid Unicode.",
                each.refusal,
                index,
            )
    return tokens
