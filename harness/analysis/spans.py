"""How long a batch held its worker."""

from harness.records.trial import BatchRecord, Trial


def batch_end_ns(trial: Trial, batch: BatchRecord) -> int:
    """A batch that the drain cut short held its worker until its last member's outcome."""
    if batch.end_ns is not None:
        return batch.end_ns
    return max(batch.dispatch_ns, *(trial.end_ns[index] for index in batch.members))
