"""What a trial's vectors are compared with: one-by-one vectors, and another engine's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from harness.measuring.metrics.equality import Matrix, Vector, cosines
from harness.measuring.trials.vector_store import VectorStore
from harness.measuring.trials.workload import text_of
from harness.measuring.workers.direct import Direct
from harness.model.engines.engine import Engine
from harness.model.engines.registry import open_engine
from harness.model.pooling import Floats
from harness.scheduling.batch import Layout
from harness.scheduling.trial import Distance
from harness.system.errors import HarnessError
from harness.traces.trace import Trace

_SAMPLE = 100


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


def paired_cosines(one: Direct, other: Direct, trace: Trace) -> Matrix:
    """For texts taken evenly from the trace, which both accept."""
    sample, model = trace.requests[:: len(trace.requests) // _SAMPLE + 1], one.engine.model
    limit, both = model.manifest.max_length, (one, other)
    texts = [text_of(arrival, n, model.tokenizer, limit) for n, arrival in enumerate(sample)]
    pairs = [
        [
            used.encode([used.engine.row(tokens)], Layout.own())[0]
            for used, tokens in zip(both, pair, strict=True)
        ]
        for pair in zip(*(used.engine.model.tokenizer.encode(texts) for used in both), strict=True)
        if not any(tokens.refusal for tokens in pair)
    ]
    if not pairs or len(pairs[0][0]) != len(pairs[0][1]):
        return np.zeros(0, np.float32)
    return cosines(*map(np.array, zip(*pairs, strict=True)))


def from_float32(direct: Direct, trace: Trace) -> Distance | None:
    """None where the default engine has no float32 vectors of that size to compare with."""
    model = direct.engine.model
    with suppress(HarnessError):
        if model.manifest.dtype == "float32" and not model.manifest.quantize:
            default = Direct(open_engine(model))
            default.load(Layout.own())
            if len(found := np.nan_to_num(paired_cosines(direct, default, trace))):
                least, mean = float(found.min()), float(found.mean())
                return Distance(texts=len(found), min_cosine=least, mean_cosine=mean)
    return None
