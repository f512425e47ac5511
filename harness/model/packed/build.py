"""The process that writes a model's graphs, checks them, and seals them."""

import dataclasses
import fcntl
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.model.architectures.network import UnknownArchitecture
from harness.model.architectures.registry import read_network
from harness.model.batches import PackedBatch
from harness.model.download import ModelFiles
from harness.model.manifest import Manifest
from harness.model.onnx_file import read_bert
from harness.model.packed import cache
from harness.model.packed.graph import write_graphs
from harness.model.pooling import Pooler, Rows
from harness.model.sessions import CannotLoad, PackedSession, PaddedSession, release_freed_memory
from harness.system.errors import InputError, MachineError, describe_exception
from harness.system.outputs import write_atomically
from harness.system.processes import serve_parent

MIN_INT8_COSINE = 0.98
"""On random tokens, which quantise worse than text does. A wrong graph stays far below it."""
Report = Callable[[str], object]


def build(manifest: Manifest, files: ModelFiles, report: Report) -> None:
    """Write, check and seal a model's graphs. `report` is told each stage."""
    try:
        _build(manifest, files, report)
    except (UnknownArchitecture, InputError) as error:
        if manifest.config and isinstance(error, InputError):
            raise
        # A model with a graph of its own can do without ours.
        raise cache.NotPackable(manifest, str(error).rstrip(".")) from None
    except CannotLoad:
        raise
    except (MachineError, OSError) as error:
        raise MachineError(
            f"cannot cache the model's graphs: {str(error).rstrip('.')}. "
            "BATCH_BUDGET_CACHE names another folder for the cache."
        ) from None
    except Exception as error:
        raise MachineError(f"the graphs' builder failed: {describe_exception(error)}.") from None


def _build(manifest: Manifest, files: ModelFiles, report: Report) -> None:
    if manifest.config and manifest.quantize:  # Int8 is checked against the float32 graph.
        _build(replace(manifest, quantize=None), files, report)
    folder = cache.folder_of(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if cache.is_sealed(manifest):  # Another process got here first.
            return
        try:
            vocabulary = _derive(manifest, files, folder, report)
            release_freed_memory()
            # Two float32 graphs from one description have nothing to teach each other.
            if manifest.quantize or not manifest.config:
                report("checking the vectors")
                _check(manifest, files, _sample_rows(manifest, vocabulary))
            write_atomically(cache.seal_of(manifest), cache.digest_of(folder))
        finally:
            unsealed = [] if any(folder.glob("*.seal")) else cache.files_in(folder)
            for file in [*unsealed, *folder.glob(".*.partial")]:
                file.unlink()


def _derive(manifest: Manifest, files: ModelFiles, folder: Path, report: Report) -> int:
    """Write the graphs, and return the size of their vocabulary."""
    if files.config:
        network = read_network(files.config, files.model)
    else:
        network = read_bert(files.model, manifest.output, manifest.position_offset)
    if network.positions is None:  # Rotary positions allow any length.
        network = dataclasses.replace(network, max_length=cache.positions_for(manifest))
    if manifest.max_length > network.max_length:
        raise InputError(
            f"max_length is {manifest.max_length}, and the model has {network.max_length} "
            "positions; lower max_length."
        )
    write_graphs(network, manifest, folder, report)
    return len(network.words)


def _sample_rows(manifest: Manifest, vocabulary: int) -> Rows:
    """Draw short, equal and longest rows. One holds the padding ID, a special case for some."""
    draw = np.random.default_rng(0).integers
    lengths = [min(length, manifest.max_length) for length in (9, 2, 33, 9, 1024)]
    rows = [draw(vocabulary, size=length, dtype=np.int32) for length in lengths]
    rows[0][len(rows[0]) // 2] = min(manifest.pad_id, vocabulary - 1)
    return rows


def _check(manifest: Manifest, files: ModelFiles, rows: Rows) -> None:
    pooler, batch = Pooler(manifest, files), PackedBatch(rows, manifest)
    stock = PaddedSession(cache.stock_graph(manifest, files), manifest, 1)
    expected = np.concatenate([stock.run([row], pooler) for row in rows])
    del stock
    release_freed_memory()
    packed = PackedSession(cache.folder_of(manifest) / cache.GRAPH_FILE, manifest, 1)
    found = batch.vectors(packed.run(batch.whole)[0], pooler)
    if found.shape != expected.shape:
        raise UnknownArchitecture(f"output {manifest.output} is not the last layer's states")
    # Each test is written so that NaN fails it.
    if manifest.quantize:
        norms = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        cosine = ((found * expected).sum(axis=1) / norms).min()
        if not cosine >= MIN_INT8_COSINE:
            raise UnknownArchitecture(
                f"in int8 its vectors have a cosine of {cosine:.3f} with the stock graph's, "
                f"and {MIN_INT8_COSINE} is the least allowed"
            )
    elif not (difference := np.abs(found - expected).max()) <= manifest.tolerance:
        raise UnknownArchitecture(
            f"its packed vectors differ from the stock graph's by {difference:.2g}, "
            f"and its tolerance is {manifest.tolerance:g} (if that is only rounding, raise it)"
        )


def _serve(parent: Connection) -> None:
    manifest, files = parent.recv()
    warnings.simplefilter("ignore")
    build(manifest, files, parent.send)
    parent.send(None)


if __name__ == "__main__":
    serve_parent(_serve)
