"""Vectors kept on disk, so that memory does not grow with a trace.

The file has no name, so nothing is left of it however the process ends.
"""

import os
import tempfile
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from harness.files.frames import places

Vector = NDArray[np.float32]


class VectorStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, int]] = {}

    def __del__(self) -> None:
        self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

    def put(self, key: Hashable, vector: bytes) -> None:
        self._places[key] = (self._file.seek(0, os.SEEK_END), len(vector))
        self._file.write(vector)

    def get(self, key: Hashable) -> Vector | None:
        if key not in self._places:
            return None
        offset, size = self._places[key]
        return np.frombuffer(os.pread(self.fileno(), size, offset), np.float32)

    def scan(self) -> None:
        """Finds the frames that another process has written."""
        self._places.update(places(self.fileno()))
