"""The folder that holds a model's derived graphs, and the child process that fills it.

The graphs are used only beside a seal, which is written after their check and holds their digest.
"""

import hashlib
import json
import platform
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from harness.model.download import ModelFiles, sha256_of
from harness.model.manifest import Manifest
from harness.scheduling.batch import LONG_TOKENS
from harness.system.errors import HarnessError, InputError, MachineError
from harness.system.places import cache_folder
from harness.system.processes import Child

BUILDER_VERSION = 13
"""Raised whenever the same source would give another graph."""
GRAPH_FILE = "graph.onnx"
PADDED_FILE = "padded.onnx"
WEIGHTS_FILE = "weights.bin"
NETWORK_FILE = "network.json"
"""The network and its layers, with their arrays' places among the weights, for other engines."""
_PROGRESS_PERIOD_S = 2


class NotPackable(InputError):
    """No packed graph can be made of this model. Its stock graph may still be fine."""

    def __init__(self, manifest: Manifest, cause: str) -> None:
        drop = ', and remove graph = "packed" and quantize' if manifest.graph == "packed" else ""
        remedy = (
            "Of ONNX files, packing takes a plain float32 export of a BERT model. Pin the model's "
            f"safetensors, or use a padded policy such as token-budget{drop}."
        )
        if manifest.config:
            remedy = "Remove quantize to run it in float32."
        super().__init__(f"manifest {manifest.name} cannot be packed: {cause}. {remedy}")
        self.manifest, self.cause = manifest, cause

    def __reduce__(self) -> tuple[object, ...]:
        return NotPackable, (self.manifest, self.cause)


def is_blocked() -> bool:
    """Whether ONNX Runtime has its blocked convolution here, and not only a slower, general one."""
    return platform.machine() == "x86_64"


def positions_for(manifest: Manifest) -> int:
    """The positions that a rotary model's graphs cover."""
    return max(manifest.max_length, LONG_TOKENS)


def steps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.onnx"))


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix in (".onnx", ".bin", ".json"))


def folder_of(manifest: Manifest) -> Path:
    """Name a folder after everything that shapes the graphs."""
    key = _key(
        BUILDER_VERSION,
        manifest.model.sha256,
        sorted(data.sha256 for data in manifest.model.external_data),
        manifest.config and manifest.config.sha256,
        manifest.output,
        manifest.position_offset,
        manifest.pools_first_token,
        manifest.quantize,
        manifest.quantize == "int8-calibrated" and manifest.tokenizer.sha256,
        is_blocked(),
        positions_for(manifest),
    )
    return cache_folder() / "packed" / key


def stock_graph(manifest: Manifest, files: ModelFiles) -> Path:
    if manifest.config is None:
        return files.model
    return folder_of(replace(manifest, quantize=None)) / PADDED_FILE


def refuse_unpackable(manifest: Manifest) -> None:
    """Raise `NotPackable` if the manifest alone shows that the model cannot be packed."""
    if manifest.dtype != "float32":
        kind = "already quantised" if manifest.dtype == "int8" else f"in {manifest.dtype}"
        raise NotPackable(manifest, f"its graph is {kind}")
    if manifest.pooling == "none":
        raise NotPackable(
            manifest,
            'pooling = "none" leaves the pooling to the graph; name the output that has '
            "a state for each token, and its pooling",
        )


def seal_of(manifest: Manifest) -> Path:
    """Name a manifest's seal. Those that share graphs but ask for other checks have one each."""
    import onnxruntime

    asked = (manifest.max_length, manifest.pooling, manifest.normalize, manifest.tolerance)
    return folder_of(manifest) / f"{_key(onnxruntime.__version__, *asked)}.seal"


def digest_of(folder: Path) -> bytes:
    return "".join(f"{sha256_of(file)}  {file.name}\n" for file in files_in(folder)).encode()


def is_sealed(manifest: Manifest) -> bool:
    try:
        return seal_of(manifest).read_bytes() == digest_of(folder_of(manifest))
    except OSError:
        return False


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def build_in_child(manifest: Manifest, files: ModelFiles) -> None:
    """Build the graphs in a child, since a process never gives back all that memory."""
    # Deriving from an ONNX file may be only a look at whether the model can be packed.
    shown, due_s = manifest.config is not None or sys.stderr.isatty(), 0.0
    child = Child("harness.model.packed.build")
    try:
        child.connection.send((manifest, files))
        while child.connection.poll(None) and (stage := child.connection.recv()):
            if isinstance(stage, HarnessError):
                raise stage
            if shown and time.monotonic() >= due_s:
                print(f"Building the graphs of {manifest.name}: {stage}.", file=sys.stderr)
                due_s = time.monotonic() + _PROGRESS_PERIOD_S
    except (EOFError, ConnectionError):
        raise MachineError(
            "the graphs' builder ended unexpectedly. "
            "Check the free memory: it needs about three times the model's size in float32."
        ) from None
    finally:
        child.kill()
