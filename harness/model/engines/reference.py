"""One-by-one vectors, made outside the measured process, and once for each distinct input."""

import numpy as np

from harness.core.batch import Layout
from harness.files.vectors import Vector, VectorStore
from harness.model.engines.engine import Engine
from harness.model.pooling import Row


class Reference:
    def __init__(self, engine: Engine[Row]) -> None:
        self.engine = engine
        self._known = VectorStore()

    def vector(self, row: bytes, packed: bool = False) -> Vector:
        """`row` is int32 token IDs."""
        vector = self._known.get((packed, row))
        if vector is None:
            layout = Layout.packed() if packed else Layout.own()
            vector = self.engine.encode([np.frombuffer(row, np.int32)], layout)[0]
            self._known.put((packed, row), vector.tobytes())
        return vector
