"""How one process writes numbered vectors to a file, and another finds them."""

import os
import struct
from collections.abc import Iterator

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
