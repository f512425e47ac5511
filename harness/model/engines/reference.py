"""One-by-one vectors, made outside the measured process, and once for each distinct input."""

from collections.abc import Callable
from typing import Any

from harness.core.batch import Layout
from harness.files.vectors import Vector, VectorStore
from harness.model.engines.engine import Engine
from harness.model.pooling import Floats


class Reference:
    def __init__(
        self, engine: Engine[Any], encode: Callable[[list[bytes], Layout], Floats] | None = None
    ) -> None:
        """`encode` runs rows, if the engine is not to run in this process."""
        self.engine, self._encode = engine, encode or self._here
        self._known = VectorStore()

    def vector(self, row: bytes, packed: bool = False) -> Vector:
        vector = self._known.get((packed, row))
        if vector is None:
            vector = self._encode([row], Layout.packed() if packed else Layout.own())[0]
            self._known.put((packed, row), vector.tobytes())
        return vector

    def _here(self, rows: list[bytes], layout: Layout) -> Floats:
        return self.engine.encode([*map(self.engine.input, rows)], layout)
