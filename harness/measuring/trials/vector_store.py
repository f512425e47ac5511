"""Keeping a trial's vectors on disk, so that memory does not grow with the trace."""

import os
import tempfile
from collections.abc import Hashable

import numpy as np

from harness.measuring.metrics.equality import Vector
from harness.measuring.workers.messages import FRAME


class VectorStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, int]] = {}

    def __del__(self) -> None:
        self._file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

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
        """Find the vectors that another process has written, each after its `FRAME`."""
        offset = 0
        while header := os.pread(self.fileno(), FRAME.size, offset):
            index, size = FRAME.unpack(header)
            self._places[index] = (offset + FRAME.size, size)
            offset += FRAME.size + size
