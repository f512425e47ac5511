"""What a verification or a review has tried, and what it has not."""

from dataclasses import dataclass

from harness.analysis.disruptions import DISRUPTIONS
from harness.analysis.gates import PROBES
from harness.analysis.summary import Summary
from harness.records.verification import Obstacle, Topic, Untested

_PROBED: tuple[Topic, ...] = (
    "lone_calls", "concurrent_calls", "text_lengths", "unusual_texts", "refused_texts"
)  # fmt: skip


@dataclass(frozen=True)
class Coverage:
    tested: list[Topic]
    """For every policy or target."""
    not_tested: list[Untested]
    """Or not in full, for at least one of them."""


def coverage(summary: Summary) -> Coverage | None:
    result = summary.result
    if result.verifications:
        first, *others = result.verifications
        gaps = {gap.topic: gap for found in result.verifications for gap in found.not_tested}
        tested = [topic for topic in first.tested if all(topic in o.tested for o in others)]
        return Coverage(tested, list(gaps.values()))
    if result.kind not in ("verify", "review"):
        return None
    ran = {result.scenarios[trial.scenario].trace for trial in result.trials}
    tested = [*_PROBED] if PROBES in ran else []
    if any(load.trace != PROBES and load.trace in ran for load in summary.loads.values()):
        tested.append("own_texts")
    not_tested = [
        Untested(t, "own_texts") for t in _PROBED[2:] if result.finished and t not in tested
    ]
    for topic, name in DISRUPTIONS.items():
        checks = [c for each in summary.contenders for c in each.checks if c.name == name]
        if len(checks) == len(summary.contenders) and all(c.passed is not None for c in checks):
            tested.append(topic)
        else:
            because: Obstacle = "never_happened" if checks else "needs_review"
            not_tested.append(Untested(topic, because))
    if result.retrieval is None:
        return Coverage(tested, [*not_tested, Untested("task_quality", "no_labels")])
    return Coverage([*tested, "task_quality"], not_tested)
