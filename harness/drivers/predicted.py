"""Timing for the virtual clock from a calibrated cost model, with the noise that it recorded."""

import random
from bisect import bisect_left
from itertools import cycle, islice

from harness.core.batch import Job
from harness.core.errors import InputError
from harness.core.protocols import batch_ns
from harness.drivers.virtual import Timing
from harness.model.cost import CostModel


def predicted_timing(model: CostModel, seed: int, scale: float = 1.0) -> Timing:
    """`scale` makes every call dearer or cheaper, to show what the model's error could do."""
    # In the recorded order, from a random start: slow calls come in spells, and queues feel that.
    noise = islice(cycle(model.noise), random.Random(seed).randrange(len(model.noise)), None)
    idle, cold = (0.0, *model.idle_ns), (0.0, *model.cold_ns)
    handover_ns = round(model.handover_ns)

    def timing(job: Job, idle_ns: int) -> tuple[int, int]:
        if model.packed is None and job.layout.kind == "packed":
            raise InputError(
                "this manifest's model cannot be packed, and a policy asked for the packed layout. "
                "Use token-budget or buckets with it."
            )
        busy_ns = batch_ns(model, job.lengths, job.layout) * next(noise) * scale
        if idle_ns >= idle[-1]:
            busy_ns += cold[-1]
        elif idle_ns:
            n = bisect_left(idle, idle_ns)
            share = (idle_ns - idle[n - 1]) / (idle[n] - idle[n - 1])
            busy_ns += cold[n - 1] + share * (cold[n] - cold[n - 1])
        return round(busy_ns), handover_ns

    return timing
