"""The folder that holds a model's derived graphs, and the child process that fills it.

The graphs are used only beside a seal, which is written after their check and holds their digest.
"""

import hashlib
import json
import platform
import sys
import time
from pathlib import Path

import msgspec

from harness.model.download import ModelFiles, sha256_of
from harness.model.manifest import Manifest
from harness.scheduling.batch import LONG_TOKENS
from harness.system.errors import HarnessError, InputError, MachineError
from harness.system.places import cache_folder
from harness.system.processes import Child

BUILDER_VERSION = 11
"""Raised whenever the same source would give another graph."""
GRAPH_FILE = "graph.onnx"
PADDED_FILE = "padded.onnx"
WEIGHTS_FILE = "weights.bin"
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


class Recipe(msgspec.Struct, frozen=True):
    """Everything but the weights that shapes the graphs."""

    quantize: str | None
    first_token_only: bool
    padded: bool
    """Also write a padded graph, for a model that brings none."""
    blocked: bool
    calibrated_with: str | None
    """The SHA-256 of the tokenizer that reads the calibration texts, if there are any."""
    positions: int
    """Those that a rotary model's graphs cover."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Recipe":
        return cls(
            quantize=manifest.quantize,
            first_token_only=manifest.pools_first_token,
            padded=manifest.config is not None and not manifest.quantize,
            # Elsewhere, ONNX Runtime may run a convolution with a slower, general kernel.
            blocked=platform.machine() == "x86_64",
            calibrated_with=(
                manifest.tokenizer.sha256 if manifest.quantize == "int8-calibrated" else None
            ),
            positions=max(manifest.max_length, LONG_TOKENS),
        )


def step_file(number: int) -> str:
    return f"step-{number:04}.onnx"


def steps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.onnx"))


def folder_of(manifest: Manifest) -> Path:
    key = cache_key(
        BUILDER_VERSION,
        manifest.model.sha256,
        sorted(data.sha256 for data in manifest.model.external_data),
        manifest.config and manifest.config.sha256,
        manifest.output,
        manifest.position_offset,
        msgspec.structs.astuple(Recipe.of(manifest)),
    )
    return cache_folder() / "packed" / key


def stock_graph(manifest: Manifest, files: ModelFiles) -> Path:
    if manifest.config is None:
        return files.model
    return folder_of(msgspec.structs.replace(manifest, quantize=None)) / PADDED_FILE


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


def prepare_folder(manifest: Manifest, files: ModelFiles) -> None:
    """Build and check the graphs, unless the cache holds sound ones."""
    if not is_sealed(manifest):
        _build_in_child(manifest, files)


def seal_of(manifest: Manifest) -> Path:
    """Name a manifest's seal. Those that share graphs but ask for other checks have one each."""
    import onnxruntime

    asked = (manifest.max_length, manifest.pooling, manifest.normalize, manifest.tolerance)
    return folder_of(manifest) / f"{cache_key(onnxruntime.__version__, *asked)}.seal"


def digest_of(folder: Path) -> bytes:
    files = [*sorted(folder.glob("*.onnx")), folder / WEIGHTS_FILE]
    return "".join(f"{sha256_of(file)}  {file.name}\n" for file in files).encode()


def is_sealed(manifest: Manifest) -> bool:
    try:
        return seal_of(manifest).read_bytes() == digest_of(folder_of(manifest))
    except OSError:
        return False


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _build_in_child(manifest: Manifest, files: ModelFiles) -> None:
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
