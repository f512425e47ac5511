"""The size of a model's vectors, and shorter ones for models trained to allow them (Matryoshka)."""

from harness.core.errors import InputError
from harness.model.manifest import Manifest
from harness.model.pooling import Floats, unit_length


def check_dimensions(dimensions: object, size: int, manifest: Manifest) -> None:
    """Refuse a request's `dimensions` before any work is done."""
    if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= size):
        raise InputError(
            f"dimensions is {repr(dimensions)[:40]}, and manifest {manifest.name} has vectors of "
            f"{size}. Give a whole number from 1 to {size}, or leave it out."
        )


def shorten(vectors: Floats, dimensions: int | None, manifest: Manifest) -> Floats:
    """The first components of a vector or of each row, rescaled if the manifest normalises."""
    size = vectors.shape[-1]
    check_dimensions(dimensions, size, manifest)
    if dimensions in (None, size):
        return vectors
    cut = vectors[..., :dimensions]
    return unit_length(cut) if manifest.normalize else cut.copy()
