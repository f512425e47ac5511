"""How far apart two engines' vectors of the same texts are. It needs no labels."""

from contextlib import suppress

import numpy as np

from harness.analysis.retrieval import Matrix, cosines
from harness.core.batch import Layout
from harness.core.errors import HarnessError
from harness.execution.workers.direct import Direct
from harness.execution.workload import text_of
from harness.model.engines.registry import open_engine
from harness.records.trial import Distance
from harness.workloads.trace import Trace

_SAMPLE = 100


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
