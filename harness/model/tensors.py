"""Tensors from safetensors files: one file, or the shards that an index names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from harness.system.errors import InputError

INDEX_SUFFIX = ".index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
_AGAIN = "Download it again; in a git clone, run `git lfs pull`."


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Tensors:
    """Reads a model's tensors. A file is opened for each, so its pages do not stay in RSS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in [path.parent / shard for shard in shards_of(path)] or [path]:
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118  It is no dict.
                    self.shapes[name] = tuple(tensors.get_slice(name).get_shape())
                    self._files[name] = file

    def read(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A tensor in float32, which must have the shape that the model's configuration implies."""
        if name not in self.shapes:
            raise InputError(
                f"{self.path} has no tensor {name}, which the model's config.json implies. "
                "Take both files from the same model."
            )
        file = self._files[name]
        if self.shapes[name] != shape:
            raise InputError(
                f"tensor {name} in {file} has the shape {list(self.shapes[name])}, and the model's "
                f"config.json implies {list(shape)}. Take both files from the same model."
            )
        with _opened(file) as tensors:
            if (dtype := tensors.get_slice(name).get_dtype()) not in _FLOATS:
                raise InputError(
                    f"tensor {name} in {file} is {dtype}. Give the model's weights before "
                    "quantisation: float32, float16 or bfloat16."
                )
            if dtype == "BF16":
                import_module("ml_dtypes")  # It teaches NumPy bfloat16.
            stored = tensors.get_tensor(name)
        values: NDArray[np.float32] = stored.astype(np.float32, copy=False)
        if not np.isfinite([values.min(), values.max()]).all():
            raise InputError(f"tensor {name} in {file} holds NaN or infinity. {_AGAIN}")
        return values


def shards_of(path: Path) -> list[str]:
    """The files that an index names, from its own folder; none if `path` is no index."""
    if not path.name.endswith(INDEX_SUFFIX):
        return []
    try:
        index = msgspec.json.decode(path.read_text("utf-8-sig", "replace"), type=_Index)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not an index of shards: {error}. {_AGAIN}") from error
    shards = sorted(set(index.weight_map.values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise InputError(f"{path} must name shards, each a file in its own folder. {_AGAIN}")
    return shards


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{file} is truncated, or is not a safetensors file ({error}). {_AGAIN}"
        ) from error
