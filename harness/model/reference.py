# ALIAS: the whole file.
from typing import Any

from harness.files.vectors import Vector
from harness.model.encoder import Encoder
from harness.model.engines import reference


class Reference(reference.Reference):
    def __init__(self, manifest: Any, threads: int) -> None:
        super().__init__(Encoder(manifest, None, threads))

    def vector(self, row: bytes, packed: Any = False) -> Vector:
        return super().vector(row)
