"""Reading the JSON files that we wrote ourselves. Each carries its `format` and its `kind`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from harness.core.errors import InputError
from harness.files.atomic import check_input

T = TypeVar("T")


class _Envelope(msgspec.Struct):
    format: int
    kind: str


def read_versioned(path: Path, what: str, kinds: Mapping[str, type[T]], newest: int) -> T:
    check_input(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Give the path of a {what}."
        ) from None
    foreign = InputError(f"{path} is not a batch-budget {what}. Give the path of one.")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        if isinstance(error, msgspec.ValidationError) or b'"format"' not in data[:40]:
            raise foreign from None
        raise InputError(
            f"{path} is truncated or damaged ({error}). Copy it again, or make the {what} again."
        ) from None
    if envelope.format > newest:
        raise InputError(
            f"{path} has format {envelope.format}, from a newer release; this one reads up to "
            f"format {newest}. Upgrade batch-budget."
        )
    if envelope.kind not in kinds or envelope.format < 1:
        raise foreign
    try:
        return msgspec.json.decode(data, type=kinds[envelope.kind])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{path} is not a whole {what} ({error}). Give the file that the command stored, "
            "not what --json printed."
        ) from None
