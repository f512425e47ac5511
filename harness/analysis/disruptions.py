"""Whether a policy serves the others when a caller leaves, time runs out or a worker dies.

A review brings these about on purpose, and a request's ID begins with the part that it plays.
"""

from collections.abc import Iterator, Sequence

from harness.analysis.findings import Finding
from harness.analysis.runs import Run
from harness.core.request import WORKER_DIED, Outcome
from harness.records.verification import Topic

DISRUPTED, DRAINED = "disruptions", "the drain"
"""The names of the two traces."""
DISRUPTIONS: dict[Topic, str] = {
    "cancellation": "cancellation",
    "deadlines": "deadlines",
    "worker_death": "a worker's death",
    "drain": "the drain",
}
"""Each one's check, as `--json` names it."""
_ENDINGS: dict[Topic, Outcome] = {
    "cancellation": Outcome.CANCELLED,
    "deadlines": Outcome.EXPIRED,
    "worker_death": Outcome.FAILED,
    "drain": Outcome.UNFINISHED,
}


class Disrupted(Finding, frozen=True):
    ending: Outcome
    struck: int
    """The requests that were meant to end so, and did."""
    completed: int
    harmed: list[str]
    """Those that should have got their vectors, and did not."""


def disruptions(runs: Sequence[Run]) -> Iterator[tuple[str, bool | None, Disrupted]]:
    """Nothing is shown where no request was struck. The vectors have checks of their own."""
    for topic, ending in _ENDINGS.items():
        endings = [
            (name, outcome, reason)
            for run in runs
            if run.scenario.role == "check" and run.scenario.trace in (DISRUPTED, DRAINED)
            for name, outcome, reason in zip(
                run.scenario.id, run.trial.outcome, run.trial.reason, strict=True
            )
            if name.startswith(topic) or (topic == "worker_death" and reason == WORKER_DIED)
        ]
        struck = [
            name
            for name, outcome, reason in endings
            if outcome is ending and (ending is not Outcome.FAILED or reason == WORKER_DIED)
        ]
        # A policy may limit its queue, and a slow machine lets the death strike an earlier batch.
        harmed = [
            name
            for name, outcome, reason in endings
            if outcome not in (Outcome.COMPLETED, Outcome.REJECTED)
            and name not in struck
            and reason != WORKER_DIED
        ]
        completed = sum(outcome is Outcome.COMPLETED for _, outcome, _ in endings)
        if endings:
            found = Disrupted(ending, len(struck), completed, harmed)
            yield DISRUPTIONS[topic], False if harmed else True if struck else None, found
