"""What a trial's vectors are compared with: one-by-one vectors, and another engine's."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from harness.measuring.metrics.equality import Matrix, Vector, cosines
from harness.measuring.trials.vector_store import VectorStore
from harness.measuring.trials.workload import text_of
from harness.measuring.workers.direct import Direct
from harness.model.engines.engine import Engine
from harness.model.engines.registry import open_engine
from harness.scheduling.batch import Layout
from harness.scheduling.trial import Distance
from harness.system.cpus import available_cpus
from harness.system.errors import HarnessError
from harness.traces.trace import Trace

_SAMPLE = 100
_CHUNK = 64
Wanted = tuple[bytes, bool]
"""A row, and whether it runs on the packed graph."""


class Reference:
    """The vector of each text alone. Each is made once."""

    def __init__(self, engine: Engine[Any], direct: Direct | None = None) -> None:
        self.engine, self._direct = engine, direct or Direct(engine)
        self._known = VectorStore()

    def vector(self, row: bytes, packed: bool = False) -> Vector:
        if (vector := self._known.get((row, packed))) is None:
            vector = self._make((row, packed))
            self._known.put((row, packed), vector.tobytes())
        return vector

    def make_ahead(self, wanted: Iterable[Wanted], tick: Callable[[], object]) -> None:
        """Make these vectors on every CPU, if the engine can run in several threads."""
        new = [each for each in dict.fromkeys(wanted) if each not in self._known]
        threads = 1 if self.engine.foreign else int(available_cpus()) // self.engine.threads
        for packed in {packed for _, packed in new}:
            self._direct.load(self.engine.model.layout(_layout(packed)))
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            make = pool.map if threads > 1 else map
            for chunk in (new[start : start + _CHUNK] for start in range(0, len(new), _CHUNK)):
                tick()
                for each, vector in zip(chunk, make(self._make, chunk), strict=True):
                    self._known.put(each, vector.tobytes())

    def _make(self, wanted: Wanted) -> Vector:
        row, packed = wanted
        vector: Vector = self._direct.encode([row], _layout(packed))[0]
        return vector


def _layout(packed: bool) -> Layout:
    return Layout.packed() if packed else Layout.own()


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
