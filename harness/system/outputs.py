"""Writing files. An output has one owner: it is locked, never an input, and replaced whole.

A command enters `own` before it reads anything. Each reader of users' files calls `check_input`,
and each output appears through `publish`, so no command needs a guard of its own.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from harness.system.errors import InputError, MachineError


@dataclass(frozen=True)
class _Claim:
    files: Sequence[Path]
    """The output, and then the files that describe it."""
    flag: str
    force: bool
    remedy: str

    def check_vacant(self) -> None:
        for file in () if self.force else filter(Path.exists, self.files):
            raise InputError(
                f"{file} exists. Give another {self.flag}, {self.remedy}or --force to replace it."
            )

    def vacate(self) -> None:
        """Remove what described the output's predecessor."""
        self.check_vacant()  # Another program may have written there in the meantime.
        for file in filter(Path.is_file, self.files[1:]):
            destination(file).unlink()


_unwritten: dict[Path, _Claim] = {}
"""The outputs that this process owns and has yet to publish, by their real paths."""


@contextmanager
def own(
    path: Path, force: bool, beside: Sequence[Path] = (), flag: str = "--out", remedy: str = ""
) -> Iterator[None]:
    """Own an output for the block. The files `beside` it are removed when it is replaced."""
    claim, target = _Claim([path, *beside], flag, force, remedy), destination(path)
    for file in beside:
        destination(file)
    with locked(path, flag):
        claim.check_vacant()
        _unwritten[target] = claim
        try:
            yield
        finally:
            _unwritten.pop(target, None)


@contextmanager
def locked(path: Path, flag: str = "--out") -> Iterator[None]:
    """Keep other commands from writing `path`. Folders made for it go again if they stay empty."""
    target = destination(path)
    lock = target.with_name(f".{target.name}.lock")

    def tidy(folders: list[Path]) -> None:
        with suppress(OSError):
            for folder in folders:
                folder.rmdir()

    with ExitStack() as stack:
        with writing(path):
            stack.callback(tidy, list(takewhile(lambda each: not each.exists(), target.parents)))
            target.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            is_ours = True  # Some network file systems have no locks.
        if not is_ours:
            raise InputError(
                f"another command is writing {path}. Wait for it, or give another {flag}."
            )
        stack.callback(lock.unlink, missing_ok=True)
        yield


def check_input(path: Path) -> None:
    """Refuse to read a file that this command is about to replace or remove."""
    for claim in list(_unwritten.values()):
        for file in claim.files:
            with suppress(OSError):
                if file.samefile(path):
                    raise InputError(
                        f"{path} is an input of this command, and {claim.flag} would replace it. "
                        f"Give another {claim.flag}."
                    )


def destination(path: Path) -> Path:
    """The file that a writer replaces. A link stays a link."""
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path} is {what}. Give the name of a file to write.")
    return Path(os.path.realpath(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any `OSError` within the block into a failure to write `path`."""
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
        if claim := _unwritten.pop(destination(path), None):
            claim.vacate()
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
