"""What a call may ask for beside its texts, and the manifest that then describes its vectors."""

import reprlib
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from harness.core.errors import InputError
from harness.model.manifest import Manifest

Side = Literal["left", "right"]
_MOST_MS = 1e12


class CallOptions(Struct, frozen=True):
    """The keywords of `Batcher.embed`. None leaves a choice to the batcher and its manifest."""

    class_name: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    deadline_ms: float | None = None
    truncate: bool | None = None
    truncation_side: Side | None = None
    max_length: int | None = None
    normalize: bool | None = None

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Raises InputError for a value that cannot be honoured."""
        for name, value in (("truncate", self.truncate), ("normalize", self.normalize)):
            if not isinstance(value, bool | None):
                raise InputError(f"{name} is {reprlib.repr(value)}. Give true or false.")
        if self.truncation_side not in (None, "left", "right"):
            raise InputError(
                f"the side to truncate is {reprlib.repr(self.truncation_side)}. Give left or right."
            )
        length = self.max_length
        if length is not None and not (type(length) is int and 0 < length <= manifest.max_length):
            raise InputError(
                f"the length limit is {reprlib.repr(length)}, and {manifest.name} takes at most "
                f"{manifest.max_length:,} tokens. Give a whole number from 1 to that."
            )
        wishes: dict[str, Any] = {
            "overlong": {True: "truncate", False: "reject", None: None}[self.truncate],
            "truncation_side": self.truncation_side,
            "max_length": length,
            "normalize": self.normalize,
        }
        changes = {k: v for k, v in wishes.items() if v not in (None, getattr(manifest, k))}
        return replace(manifest, **changes) if changes else manifest


def check_ms(name: str, value: float) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= _MOST_MS):
        raise InputError(f"{name} is {value!r}. Give a finite number of milliseconds, 0 or more.")
