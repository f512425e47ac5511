"""Writes that a kill cannot leave half done."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness.core.errors import InputError, MachineError


def destination(path: Path) -> Path:
    """The file that a writer replaces. A link stays a link."""
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path} is {what}. Give the name of a file to write.")
    return Path(os.path.realpath(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Whatever the system refuses within the block is told as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"cannot write {path}: {error.strerror or error}. Free some space, or write elsewhere."
        ) from error


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only when the block ends well."""
    target = destination(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w+b") as file:
                yield file
            publish(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def publish(finished: Path, path: Path) -> None:
    """Move a finished file into place: the one way in which an output appears."""
    with finished.open("rb") as file:
        os.fsync(file.fileno())
        try:
            finished.replace(destination(path))
        except OSError as error:
            if error.errno != errno.EXDEV or finished.parent == destination(path).parent:
                raise
            with atomic_writer(path) as copy:  # A link leads to another disk.
                shutil.copyfileobj(file, copy)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(data)


def refuse_to_overwrite(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise InputError(f"{path} exists. Give another --out, or --force to replace it.")
