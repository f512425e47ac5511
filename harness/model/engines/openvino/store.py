"""A model's `Network` as one file in the cache, which workers map and need not parse.

The file holds the arrays, then the description as JSON, then the description's length.
"""

import mmap
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
import numpy as np

from harness.model.architectures.network import Layer, Network
from harness.model.download import sha256_of
from harness.model.model import Model
from harness.model.packed.cache import cache_key
from harness.system.outputs import atomic_writer, write_atomically
from harness.system.places import cache_folder

_VERSION = 1
"""Raised whenever the same model would give another file."""
_ALIGNMENT = 64
_LENGTH_BYTES = 8


class StoredNetwork:
    def __init__(self, model: Model) -> None:
        if not (path := _path_of(model)).exists():
            prepare_store(model)
        with path.open("rb") as file:
            # OpenVINO shares only arrays that can be written to. It writes to none.
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        length = int.from_bytes(self._map[-_LENGTH_BYTES:])
        network, self.layers = msgspec.json.decode(
            self._map[-_LENGTH_BYTES - length : -_LENGTH_BYTES],
            type=tuple[Network, list[Layer]],
            dec_hook=self._part,
        )
        self.network = network.for_length(model.manifest.max_length)

    def release(self) -> None:
        """Drop the mapped weights from memory, once OpenVINO has made its own copies."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def _part(self, _kind: type, place: Any) -> Any:
        if place is None:
            return lambda number: self.layers[number]
        offset, shape, order = place
        return np.ndarray(shape, np.float32, self._map, offset, order=order)


def prepare_store(model: Model) -> None:
    """Write the file, unless the cache holds a sound one."""
    path = _path_of(model)
    seal = path.with_suffix(".seal")
    with suppress(OSError):
        if seal.read_bytes() == sha256_of(path).encode():
            return
    from harness.model.packed.build import read_weights  # With onnx, which no worker needs.

    with atomic_writer(path) as file:
        _write(read_weights(model.manifest, model.files), file)
    write_atomically(seal, sha256_of(path).encode())


def _path_of(model: Model) -> Path:
    manifest = model.manifest
    pinned = [manifest.model, *manifest.model.external_data, manifest.config]
    parts = [each and each.sha256 for each in pinned], manifest.output, manifest.position_offset
    return cache_folder() / "openvino" / f"{cache_key(_VERSION, parts)}.bin"


def _write(network: Network, file: BinaryIO) -> None:
    def place(order: Literal["C", "F"], part: Any) -> Any:
        if callable(part):
            return None
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(np.ravel(part, order).astype(np.float32, copy=False).data)
        return offset, part.shape, order

    tables = msgspec.json.encode(network, enc_hook=partial(place, "C"))
    # A layer at a time, with each matrix by columns, as OpenVINO takes it without a copy.
    by_columns = partial(msgspec.json.encode, enc_hook=partial(place, "F"))
    layers = [by_columns(network.layer(number)) for number in range(network.depth)]
    description = b"[%b,[%b]]" % (tables, b",".join(layers))
    file.write(description + len(description).to_bytes(_LENGTH_BYTES))
