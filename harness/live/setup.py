"""Getting a policy and its workers ready for live callers, with no trace to go by."""

from dataclasses import replace
from typing import Any

from harness.core.batch import Layout
from harness.core.engine import DEFAULT_ENGINE
from harness.core.request import NS_PER_S, Request, length_band
from harness.execution.contender import Contender
from harness.execution.workers.messages import Shape, WorkerSetup
from harness.model.engines.engine import Engine
from harness.records.plan import Conditions

_REHEARSED_LENGTHS = (16, 256, 8, 64, 32, 128)
_BURST = 18


def default_policy(engine: Engine[Any]) -> str:
    """Choose `continuous`, in whole batches for a model that cannot be packed."""
    manifest = engine.model.manifest
    if engine.name != DEFAULT_ENGINE or manifest.counts_words or not engine.model.why_not_packed:
        return "continuous"
    # A stock int8 graph's vectors depend on their batch.
    return "continuous:pack=false" + ",max_batch=1" * (manifest.dtype == "int8")


def worker_setup(own: Contender, conditions: Conditions) -> WorkerSetup:
    """A rehearsal on the virtual clock shows most of a policy's mistakes before any call."""
    model, manifest = own.model, own.model.manifest
    samples = model.tokenizer.encode(["", "Is it warm?", "Warm up the encoder. " * 20])
    lengths = [min(length, manifest.max_length) for length in _REHEARSED_LENGTHS] * 4
    requests = [
        # A burst, and then lone requests.
        Request(str(i), n, max(0, i - _BURST) * NS_PER_S, length_band(n), characters=5 * n, index=i)
        for i, n in enumerate(lengths)
    ]
    trial = replace(own, source=own.policy).rehearse(own.timetable(requests), Conditions())
    packs = {batch.layout == "packed" for batch in trial.batches or ()}
    # A layout() of the user's own may choose otherwise under traffic that no rehearsal foresees.
    if not own.policy.layout.__module__.startswith("harness.") and not model.always_packed:
        packs |= {False, not own.engine.why_not_packed}
    rows = [own.engine.row(sample) for sample in samples if not sample.refusal][-2:]
    warmups: list[Shape] = []
    for packed in sorted(packs, reverse=True):
        own.engine.prepare(layout := Layout.packed() if packed else Layout.own())
        warmups.append(([], layout))
        warmups += [(rows, layout)] * max(manifest.warmups, 1)  # It shows the size.
    return WorkerSetup(
        own.engine,
        warmups,
        in_layers=True in packs and bool(own.layers),
        unscaled=True,
        on_thread=bool(own.engine.origin and own.engine.origin.is_object),
        timeout_ms=conditions.batch_timeout_ms,
    )
