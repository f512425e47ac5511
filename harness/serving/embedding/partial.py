"""The folder `OUT.partial`, which keeps an unfinished embedding however the process ends.

Rows reach the disk before the checkpoint that counts them. Whatever lies beyond the checkpoint is
dropped on resuming, so a kill or a full disk at any moment leaves a state to go on from.
"""

import io
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.lib.format import write_array_header_1_0

from harness.model.pooling import Floats
from harness.serving.embedding.texts import Tally
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError, warn
from harness.system.messages import counted
from harness.system.outputs import destination, own, publish, write_atomically, writing


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    manifest_digest: str
    policy: str | None
    engine: str = DEFAULT_ENGINE
    prompt_name: str | None = None
    """For messages. The manifest's digest covers the prompt itself."""
    threads: int
    input_digest: str = ""
    """Of the texts that are done, so that a fault further on can be corrected."""
    dimensions: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)

    @property
    def rows(self) -> int:
        return self.tally.texts


def ids_path(out: Path) -> Path:
    return out.with_suffix(".ids.txt")


class PartialOutput:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out.with_name(f"{out.name}.partial")
        self._vectors, self._ids = self.folder / "vectors.npy", self.folder / "ids.txt"
        self._checkpoint = self.folder / "checkpoint.json"
        self._rows_kept = 0

    @contextmanager
    def held(self, force: bool, resume: bool) -> Iterator[None]:
        """Own the output and this folder. The folder stays if it holds finished rows."""
        published = resume and self._checkpoint.exists() and not self._vectors.exists()
        # Through a link, the vectors have two names, and there may be IDs beside either.
        ids = [ids_path(self.out), ids_path(destination(self.out))]
        with own(self.out, force or published, ids):
            with writing(self.out):
                self.folder.mkdir(exist_ok=True)
            self._check_folder()
            try:
                self._ids.unlink(missing_ok=True)  # A resumed run reads the IDs again anyway.
                yield
            finally:
                if not self._checkpoint.exists():
                    shutil.rmtree(self.folder, ignore_errors=True)
                elif self._rows_kept:
                    warn(
                        f"{self.folder} keeps {counted(self._rows_kept, 'finished row')}. "
                        "To go on from there, give the same command with --resume."
                    )

    def _check_folder(self) -> None:
        ours = (self._vectors.name, self._ids.name, self._checkpoint.name)
        for path in self.folder.iterdir():
            if path.name not in ours and not path.name.startswith(f".{self._checkpoint.name}."):
                raise InputError(
                    f"{self.folder} holds {path.name}, which embed did not write. Move it away, "
                    "or give another --out."
                )

    def discard(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    def earlier_work(self, force: bool, resume: bool) -> Checkpoint | None:
        """Return the checkpoint to go on from, or None for a fresh start."""
        if not self._checkpoint.exists() or (force and not resume):
            return None
        if not resume:
            raise InputError(
                f"{self.folder} holds rows from a run that did not finish. Add --resume to go on "
                "from there, or --force to start again."
            )
        with suppress(OSError, ValueError):
            found = msgspec.json.decode(self._checkpoint.read_bytes(), type=Checkpoint)
            # The last run may have ended between publishing the vectors and tidying up.
            if not self._vectors.exists() and self.out.stat().st_size == _size(found):
                shutil.move(destination(self.out), self._vectors)
                destination(ids_path(self.out)).unlink(missing_ok=True)
            if min(found.rows, found.threads) > 0 and self._vectors.stat().st_size >= _size(found):
                return found
        raise self.cannot_resume("it is damaged, or from a newer release.")

    def cannot_resume(self, cause: str) -> InputError:
        return InputError(
            f"--resume cannot go on from {self.folder}: {cause} To start again, give --force "
            "without --resume."
        )

    def rows(self, kept: Checkpoint) -> Floats:
        """Map the finished rows into memory."""
        return np.memmap(
            self._vectors, "<f4", "r", len(_header(kept)), (kept.rows, kept.dimensions)
        )

    def add_ids(self, ids: Iterable[str]) -> None:
        with writing(self.out), self._ids.open("ab") as file:
            file.write("".join(f"{name}\n" for name in ids).encode(errors="backslashreplace"))

    def add(self, block: Floats, after: Checkpoint) -> None:
        data = block.astype("<f4", copy=False).tobytes()
        with writing(self.out):
            self._write(after, _size(after) - len(data), data)
            write_atomically(self._checkpoint, msgspec.json.encode(after))
        self._rows_kept = after.rows

    def publish(self, last: Checkpoint) -> None:
        with writing(self.out):
            self._write(last, 0, _header(last))
            publish(self._vectors, self.out)
            if self._ids.exists():
                publish(self._ids, ids_path(self.out))
            self.discard()

    def _write(self, checkpoint: Checkpoint, offset: int, data: bytes) -> None:
        self._vectors.touch()
        with self._vectors.open("r+b") as file:
            file.seek(offset)
            file.write(data)
            file.truncate(_size(checkpoint))
            file.flush()
            os.fsync(file.fileno())


def _header(checkpoint: Checkpoint) -> bytes:
    """NumPy pads it for any number of rows, so the rows can be written before it."""
    shape = (checkpoint.rows, checkpoint.dimensions)
    buffer = io.BytesIO()
    write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def _size(checkpoint: Checkpoint) -> int:
    return len(_header(checkpoint)) + 4 * checkpoint.rows * checkpoint.dimensions
