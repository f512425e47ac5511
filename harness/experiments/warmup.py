"""What a worker runs before a trial, chosen from a dry run's batches."""

from collections import Counter
from collections.abc import Sequence

from harness.core.batch import Layout
from harness.drivers.worker_setup import Shape
from harness.experiments.workload import Inputs
from harness.records.trial import BatchRecord


def warmups(inputs: Inputs, batches: Sequence[BatchRecord], calls: int) -> list[Shape]:
    """For each graph that the policy uses: its largest shape, then its commonest ones."""
    shapes: list[Shape] = []
    for graph in sorted({batch.graph for batch in batches}) or ["stock"]:
        shapes.append(([], Layout.packed() if graph == "packed" else Layout.own()))
        ranked = _ranked(inputs, [batch for batch in batches if batch.graph == graph])
        shapes += [
            ([inputs.rows[index] for index in batch.members], Layout(batch.layout, batch.width))
            for batch in (ranked * calls)[:calls]
        ]
    return shapes


def _ranked(inputs: Inputs, batches: Sequence[BatchRecord]) -> list[BatchRecord]:
    def shape(batch: BatchRecord) -> tuple[int, int]:
        lengths = [inputs.lengths[index] for index in batch.members]
        return Layout(batch.layout, batch.width).occupied_positions(lengths), len(lengths)

    examples = {shape(batch): batch for batch in batches}
    uses, largest = Counter(map(shape, batches)), max(examples, default=None)
    return [examples[key] for key in sorted(uses, key=lambda key: (key != largest, -uses[key]))]
