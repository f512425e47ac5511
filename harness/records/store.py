"""A result is a folder that holds `result.json`."""

import secrets
from datetime import datetime
from pathlib import Path

import msgspec

from harness.core.errors import InputError
from harness.files.atomic import write_atomically

FILE_NAME = "result.json"
DEFAULT_PARENT = Path("runs")


def new_folder(out: Path | None, kind: str, force: bool) -> Path:
    """Where a new result goes. Nothing is made until the first write."""
    if out is None:
        # The random part keeps apart two runs that start in the same second.
        return DEFAULT_PARENT / f"{datetime.now():%Y%m%d-%H%M%S}-{kind}-{secrets.token_hex(2)}"
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder for the result.")
    if (out / FILE_NAME).exists() and not force:
        resume = ", --resume to finish it" if kind in ("run", "review") else ""
        raise InputError(
            f"--out {out} already holds a result. Give another folder{resume}, "
            "or --force to replace it."
        )
    return out


def write_record(folder: Path, record: msgspec.Struct) -> None:
    if folder.parent == DEFAULT_PARENT and not DEFAULT_PARENT.exists():
        # Runs stay out of whichever repository they are made in.
        write_atomically(DEFAULT_PARENT / ".gitignore", b"*\n")
    write_atomically(folder / FILE_NAME, msgspec.json.encode(record) + b"\n")
