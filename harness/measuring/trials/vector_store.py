"""Keeping a trial's vectors on disk, so that memory does not grow with the trace."""

import os
import struct
import tempfile
from collections.abc import Hashable, Iterator

import numpy as np

from harness.measuring.metrics.equality import Vector

_HEADER = struct.Struct("<qq")


def frame(index: int, vector: bytes) -> bytes:
    return _HEADER.pack(index, len(vector)) + vector


def places(descriptor: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each frame's index, with the offset and the size of its vector."""
    offset = 0
    while header := os.pread(descriptor, _HEADER.size, offset):
        index, size = _HEADER.unpack(header)
        yield index, (offset + _HEADER.size, size)
        offset += _HEADER.size + size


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
