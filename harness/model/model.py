"""Loading a model: its manifest, its checked files, its tokenizer and its pooling."""

import os
import sys
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from harness.model.download import ModelFiles, fetch
from harness.model.manifest import NO_MODEL, Manifest, is_repository_name, read_manifest
from harness.model.packed import cache
from harness.model.pooling import Pooler
from harness.scheduling.batch import Layout
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec, needs_our_graphs
from harness.system.places import cache_folder, locate
from harness.tool_table import tool_module

if TYPE_CHECKING:
    from harness.model.tokenizer import Tokenizer
_RUNTIME_BYTES = 200 * 2**20
_HARMLESS = ("Assumed prefix:", "Assumed max_length:")
"""A prompt has a rule of its own, and a text that is over the limit is refused."""


class Model:
    """A manifest with its checked files, tokenizer and pooling, each loaded on first use."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.always_packed = manifest.graph == "packed"
        self._checked: set[Path] = set()

    @cached_property
    def files(self) -> ModelFiles:
        return fetch(self.manifest)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from harness.model.tokenizer import Tokenizer

        return Tokenizer(self.manifest)

    @cached_property
    def pooler(self) -> Pooler:
        return Pooler(self.manifest, self.files)

    def leave_unscaled(self) -> None:
        """Leave normalising and `truncate_dim` to whoever gets the vectors, from here on."""
        self.pooler = Pooler(replace(self.manifest, normalize=False, truncate_dim=None), self.files)

    def layout(self, asked: Layout) -> Layout:
        """Return the layout that runs, since a manifest may pack whatever a policy asks for."""
        return Layout.packed() if self.always_packed else asked

    @cached_property
    def why_not_packed(self) -> str | None:
        """The reason why it cannot be packed, or None. For ONNX, only a build can tell."""
        try:
            if self.manifest.quantize or not self.manifest.config:
                self.packed_graphs()
        except cache.NotPackable as error:
            return error.cause
        return None

    def packed_graphs(self) -> Path:
        """The folder of the packed graph and its steps, built if need be. Raises NotPackable."""
        cache.refuse_unpackable(self.manifest)
        return self._built(self.manifest)

    def stock_graph(self) -> Path:
        """The model's own ONNX file or, for safetensors, the padded graph that is built of them."""
        if self.manifest.config:
            self._built(replace(self.manifest, quantize=None))
        return cache.stock_graph(self.manifest, self.files)

    @cached_property
    def dimensions(self) -> int | None:
        """The size of its vectors. None for an ONNX graph that does not declare its width."""
        manifest, files = self.manifest, self.files
        if manifest.dense:
            size = self.pooler.dense[-1].outputs
        elif files.config:
            from harness.model.architectures.registry import read_config

            size = read_config(files.config).hidden_size
        else:
            from harness.model.onnx_file import read_graph

            *_, size = read_graph(files.model).shapes.get(manifest.output) or [0]
        return min(size, manifest.truncate_dim or size) or None

    @property
    def most_worker_bytes(self) -> int:
        """The memory that a worker needs at most: the weights twice, and the runtime."""
        if self.manifest.counts_words:
            return _RUNTIME_BYTES
        files = self.files
        parts = {
            files.model,
            *files.model.parent.glob("*.safetensors" if files.config else "*data"),
        }
        return 2 * sum(path.stat().st_size for path in parts) + _RUNTIME_BYTES

    def _built(self, manifest: Manifest) -> Path:
        """Build and check the graphs, unless the cache holds sound ones. Return their folder."""
        folder = cache.folder_of(manifest)
        is_checked = folder in self._checked and (folder / cache.WEIGHTS_FILE).exists()
        if not (is_checked or cache.is_sealed(manifest)):
            cache.build_in_child(manifest, self.files)
        self._checked.add(folder)
        return folder

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it with what has been checked, so no worker hashes the weights again."""
        return {key: part for key, part in vars(self).items() if key not in ("tokenizer", "pooler")}


def load_manifest(name_or_path: str | Path, engine: EngineSpec = DEFAULT_ENGINE) -> Manifest:
    """Load a built-in manifest or a file, or pin a repository if `engine` can run it."""
    if name_or_path == NO_MODEL.name:
        return NO_MODEL
    if not (path := _kept_manifest(name_or_path)):
        return read_manifest(locate("manifest", name_or_path))
    if not path.is_file():
        any_architecture = not needs_our_graphs(engine)
        tool_module("pin.init").pin_at_first_use(str(name_or_path), path, any_architecture)
    _repeat_assumptions(str(name_or_path), path)
    guesses = tuple(line for line in _assumptions(path) if not line.startswith(_HARMLESS))
    return replace(read_manifest(path), guesses=guesses)


def _kept_manifest(given: str | Path) -> Path | None:
    """Where OWNER/NAME is kept. None for a path: a mistyped one should not be sent to the hub."""
    owner, slash, name = str(given).partition("/")
    is_path = owner == "manifests" or name.lower().endswith(".toml") or os.path.lexists(owner)
    if is_path or not slash or not is_repository_name(str(given)):
        return None
    return cache_folder() / "manifests" / f"{owner}--{name}.toml"


def _assumptions(path: Path) -> list[str]:
    """The comments in which pinning noted what it assumed."""
    lines = path.read_text("utf-8", "replace").split("\n")
    return [line.removeprefix("# ") for line in lines if line.startswith("# Assumed")]


@lru_cache
def _repeat_assumptions(repository: str, path: Path) -> None:
    """Print a cached manifest's assumptions, once a process: nobody reads comments in a cache."""
    for line in _assumptions(path):
        if not (line.startswith("Assumed prefix:") and read_manifest(path).needs_prompt_name):
            print(f"{repository}: {line}", file=sys.stderr)
