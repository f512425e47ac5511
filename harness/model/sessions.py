"""ONNX Runtime's sessions on a model's graphs, and the one place that sets their options."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort

from harness.model.batches import Piece, pad
from harness.model.manifest import Manifest
from harness.model.pooling import Floats, Pooler, Rows
from harness.system.errors import InputError, MachineError, suggest

_FATAL_ONLY = 4  # Every error also arrives as an exception, which gets a message of our own.
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TYPES = {
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(float)": "float32",
    "tensor(bool)": "bool",
}


class CannotLoad(MachineError):
    """ONNX Runtime refused a graph of our own making."""


class PaddedSession:
    """The stock graph, the model's own or ours, run on rows that are padded on the right."""

    def __init__(self, path: Path, manifest: Manifest, threads: int) -> None:
        self._manifest = manifest
        self._session = open_session(path, manifest, threads, derived=bool(manifest.config))
        self._types: dict[str, str] = {}
        for wanted in self._session.get_inputs():
            if wanted.name not in _INPUTS or wanted.type not in _TYPES:
                raise self._error(
                    f"the graph takes {wanted.name} ({wanted.type}), and only "
                    f"{', '.join(_INPUTS)} can be fed. Export it for feature extraction."
                )
            self._types[wanted.name] = _TYPES[wanted.type]
        for name in ("input_ids", "attention_mask"):
            if name not in self._types:
                raise self._error(f"the graph takes no {name}. Export it with that input.")
        outputs = [output.name for output in self._session.get_outputs()]
        if manifest.output not in outputs:
            raise self._error(
                f"the graph has no output {manifest.output}. {suggest(manifest.output, outputs)}"
            )

    def run(self, rows: Rows, pooler: Pooler, width: int | None = None) -> Floats:
        manifest, width = self._manifest, width or max(map(len, rows))
        ids, mask = pad(rows, width, manifest)
        feed = {"input_ids": ids, "attention_mask": mask}
        if "token_type_ids" in self._types:
            feed["token_type_ids"] = np.zeros_like(ids)
        if "position_ids" in self._types:
            feed["position_ids"] = np.tile(
                np.arange(width) + manifest.position_offset, (len(rows), 1)
            )
        typed = {name: feed[name].astype(kind, copy=False) for name, kind in self._types.items()}
        try:
            (states,) = self._session.run([manifest.output], typed)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise self._error(
                f"the graph failed on a batch of {len(rows)} × {width} tokens. Check that it takes "
                "any batch size, that neither max_length nor the policy's width is above its "
                f"limit, and that the tokenizer is its own. The cause: {runtime_cause(error)}."
            ) from error
        if manifest.pooling == "none" and states.ndim == 2:
            return pooler.finish(states)
        if manifest.pooling == "none" or states.ndim != 3 or states.shape[:2] != ids.shape:
            raise self._error(
                f'pooling = "{manifest.pooling}" does not fit output {manifest.output}, of shape '
                f'{states.shape}. "none" takes [batch, dim]; the others take [batch, tokens, dim].'
            )
        unpadded = (own[: len(row)] for own, row in zip(states, rows, strict=True))
        return pooler.pool(unpadded, rows)

    def _error(self, cause: str) -> InputError:
        return InputError(f"manifest {self._manifest.name}: {cause}")


class PackedSession:
    """The whole packed graph, or one stage of it."""

    def __init__(self, path: Path, manifest: Manifest, threads: int, shared: bool = False) -> None:
        session = open_session(path, manifest, threads, derived=True, shared=shared)
        self._session, self._manifest = session, manifest
        names = [wanted.name for wanted in session.get_inputs()]
        self._given = [name for name in names if name in ("ids", "positions", "groups")]
        self._carried = [name for name in names if name not in self._given]
        self._outputs = [output.name for output in session.get_outputs()]
        # An input that is also an output is never fetched: ONNX Runtime 1.23 would give a view
        # of the input's memory, which dangles once the input is freed.
        self._computed = [name for name in self._outputs if name not in names]

    def run(self, piece: Piece, carried: Sequence[Floats] = ()) -> list[Floats]:
        feed = {name: piece.inputs[name] for name in self._given}
        feed.update(zip(self._carried, piece.share_of(carried), strict=True))
        try:
            feed.update(zip(self._computed, self._session.run(self._computed, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise InputError(
                f"manifest {self._manifest.name}: the packed graph failed on a batch of "
                f"{piece.keys.stop} tokens. Check that the tokenizer is the model's own. "
                f"The cause: {runtime_cause(error)}."
            ) from error
        return [feed[name] for name in self._outputs]


def open_session(
    path: Path, manifest: Manifest, threads: int, *, derived: bool = False, shared: bool = False
) -> ort.InferenceSession:
    """Open a graph. `derived` says that we wrote it, so a failure is not the model's fault.

    `shared` is for sessions that run by turns: they use one arena, and do not spin between turns.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = manifest.inter_op_threads
    # Inter-op threads are used only in parallel mode.
    modes = ort.ExecutionMode
    parallel = manifest.inter_op_threads > 1
    options.execution_mode = modes.ORT_PARALLEL if parallel else modes.ORT_SEQUENTIAL
    options.log_severity_level = _FATAL_ONLY
    for pool in ("intra_op", "inter_op"):
        options.add_session_config_entry(
            f"session.{pool}.allow_spinning", str(int(manifest.spinning))
        )
    # A memory pattern saves no time, and a shape's second call grows the arena to make room for it.
    options.enable_mem_pattern = False
    if shared:
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        if derived:
            raise CannotLoad(
                f"ONNX Runtime {ort.__version__} cannot load the graph that batch-budget built for "
                f"manifest {manifest.name}: {runtime_cause(error)}. The model is not at fault. "
                "Check the free memory, or install the onnxruntime that requirements.lock names."
            ) from error
        raise InputError(
            f"ONNX Runtime {ort.__version__} cannot load {path} of manifest {manifest.name}: "
            f"{runtime_cause(error)}. Pin an ONNX file, with its external data if it has any; "
            "`batch-budget manifest init` finds both."
        ) from error
    if derived:
        release_freed_memory()
    return session


def runtime_cause(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its error codes."""
    return " ".join(str(error).split(" : ", 3)[-1].split()).rstrip(".")


def release_freed_memory() -> None:
    """Give freed memory back to the system. After loading, that is a third of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@cache
def _register_shared_arena() -> None:
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    ort.create_and_register_allocator(
        ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT), None
    )
