"""The folder that holds a model's derived graphs, and the child process that fills it.

The graphs are used only beside a seal, which is written after their check and holds their digest.
"""

import hashlib
import json
import platform
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from harness.core.errors import InputError, MachineError
from harness.files.places import cache_folder
from harness.model.download import ModelFiles, sha256_of
from harness.model.manifest import Manifest

BUILDER_VERSION = 10
"""Raised whenever the same source would give another graph."""
GRAPH_FILE = "graph.onnx"
PADDED_FILE = "padded.onnx"
WEIGHTS_FILE = "weights.bin"
PROGRESS_MARK = "progress: "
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
        self.cause = cause


class Recipe(msgspec.Struct, frozen=True):
    """Everything but the weights that shapes the graphs."""

    quantize: str | None
    first_token_only: bool
    padded: bool
    """Also write a padded graph, for a model that brings none."""
    blocked: bool
    calibrated_with: str | None
    """The SHA-256 of the tokenizer that reads the calibration texts, if there are any."""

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
        )


def step_file(number: int) -> str:
    return f"step-{number:04}.onnx"


def steps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.onnx"))


def folder_of(manifest: Manifest) -> Path:
    key = _key(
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
    """Where the manifest alone says so."""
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
    """Manifests that share graphs have a seal each, if they ask for different checks."""
    asked = (manifest.max_length, manifest.pooling, manifest.normalize, manifest.tolerance)
    return folder_of(manifest) / f"{_key(_runtime_version(), *asked)}.seal"


def digest_of(folder: Path) -> bytes:
    files = [*sorted(folder.glob("*.onnx")), folder / WEIGHTS_FILE]
    return "".join(f"{sha256_of(file)}  {file.name}\n" for file in files).encode()


def is_sealed(manifest: Manifest) -> bool:
    try:
        return seal_of(manifest).read_bytes() == digest_of(folder_of(manifest))
    except OSError:
        return False


def _runtime_version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _build_in_child(manifest: Manifest, files: ModelFiles) -> None:
    """Building takes more memory than running, and a process never gives it all back."""
    # -P keeps a `harness` in the user's own folder from being taken for this package.
    start = (
        "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
        "from harness.model.packed.build import main; main()"
    )
    command = [sys.executable, "-P", "-c", start, json.dumps(list(map(str, sys.path)))]
    with TemporaryFile() as setup, TemporaryFile() as errors:
        setup.write(msgspec.json.encode((manifest, files), enc_hook=str))
        setup.seek(0)
        with subprocess.Popen(command, stdin=setup, stdout=subprocess.PIPE, stderr=errors) as child:
            try:
                last_line = _follow(child, manifest)
            except BaseException:
                child.kill()
                raise
        errors.seek(0)
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == 0:
        return
    if not last_line:
        raise MachineError(
            f"the graphs' builder ended with status {child.returncode} ({last_words}). "
            "Check the free memory: it needs about three times the model's size in float32."
        )
    kind, cause = json.loads(last_line)
    if kind == "unpackable":
        raise NotPackable(manifest, cause)
    raise InputError(cause) if kind == "input" else MachineError(cause)


def _follow(child: "subprocess.Popen[bytes]", manifest: Manifest) -> str:
    """Show the builder's progress, and return its report of a failure if it makes one."""
    # Deriving from an ONNX file may be only a look at whether the model can be packed.
    shown = manifest.config is not None or sys.stderr.isatty()
    due, failure = 0.0, ""
    for line in map(bytes.decode, child.stdout or ()):
        if line.startswith("["):
            failure = line
        elif shown and line.startswith(PROGRESS_MARK) and time.monotonic() >= due:
            stage = line.removeprefix(PROGRESS_MARK).strip()
            print(f"Building the graphs of {manifest.name}: {stage}.", file=sys.stderr)
            due = time.monotonic() + _PROGRESS_PERIOD_S
    return failure
