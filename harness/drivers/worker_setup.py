"""What a pool tells a new worker process."""

from dataclasses import dataclass

from harness.core.batch import Layout
from harness.model.download import ModelFiles
from harness.model.manifest import Manifest

Shape = tuple[list[bytes], Layout]
"""Rows of int32 token IDs, and their layout."""


@dataclass(frozen=True)
class WorkerSetup:
    manifest: Manifest
    files: ModelFiles
    threads: int
    warmups: list[Shape]
    """Run before the worker counts as ready. They say which graphs to load, even with no rows."""
    masked: bool = True
    """False, and `cut_at`, break the encoder on purpose for `verify --inject`."""
    cut_at: int | None = None


@dataclass(frozen=True)
class Ready:
    resting_bytes: int
