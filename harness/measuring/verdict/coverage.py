"""What a verification or a review has tried, and what it has not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from harness.measuring.verdict.gates import PROBES
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Sentence
from harness.report.text import joined
from harness.system.messages import counted

Topic = Literal[
    "lone_calls",
    "reused_buffers",
    "concurrent_calls",
    "call_sizes",
    "similar_texts",
    "silence",
    "cancellation",
    "text_lengths",
    "unusual_texts",
    "refused_texts",
    "own_texts",
    "cached_vectors",
    "right_model",
    "deadlines",
    "worker_death",
    "drain",
    "task_quality",
]
Obstacle = Literal[
    "outside",
    "cannot_leave",
    "one_text_a_call",
    "nothing_refused",
    "large_calls_refused",
    "large_calls_slow",
    "own_reference",
    "own_texts",
    "stopped",
    "turned_away",
    "out_of_time",
    "no_labels",
    "needs_review",
    "never_happened",
]
_PROBED: tuple[Topic, ...] = (
    "lone_calls", "concurrent_calls", "text_lengths", "unusual_texts", "refused_texts"
)  # fmt: skip
_DISRUPTIONS: tuple[Topic, ...] = ("cancellation", "deadlines", "worker_death", "drain")
_TOPICS: dict[Topic, str] = {
    "silence": "a call after silence",
    "own_texts": "your trace",
    "cached_vectors": "swaps that its cache has kept",
    "right_model": "whether it runs the right model",
    "worker_death": "a worker's death",
    "drain": "a graceful shutdown",
}
_OBSTACLES: dict[Obstacle, str] = {
    "outside": "which cannot be brought about from outside",
    "cannot_leave": "since the caller of a plain function cannot leave",
    "one_text_a_call": "since --request takes one text",
    "nothing_refused": "since it refused no text",
    "large_calls_refused": "since it refuses larger calls",
    "large_calls_slow": "since larger calls would take too long",
    "own_reference": "which takes --manifest or --reference",
    "own_texts": "since --trace takes their place",
    "stopped": "since the search stopped at a fault before it had covered them",
    "turned_away": "since it refused most of their good texts",
    "out_of_time": "since --budget-s ran out",
    "no_labels": "which takes a policy and labels (--retrieval)",
    "needs_review": "which `batch-budget review` tests",
    "never_happened": "since every request ended too soon to be affected",
}


class Untested(Struct, frozen=True, omit_defaults=True):
    topic: Topic
    because: Obstacle
    most_texts: int | None = None
    """The largest call that was answered, where larger ones were not."""


@dataclass(frozen=True)
class Coverage:
    tested: list[Topic]
    """For every policy or target."""
    not_tested: list[Untested]
    """Or not in full, for at least one of them."""

    def blocks(self) -> Iterator[Block]:
        if self.tested:
            yield Sentence(f"Tested: {listed(self.tested)}.")
        yield from (Sentence(f"Not tested: {told}.") for told in gaps(self.not_tested))

    def document(self) -> dict[str, Any]:
        return {
            "tested": self.tested,
            "not_tested": [gap.topic for gap in self.not_tested],
            "why_not_tested": {gap.topic: next(gaps([gap])) for gap in self.not_tested},
        }


def probe_coverage(summary: Summary, disrupted: Mapping[Topic, Obstacle | None] = {}) -> Coverage:
    """For policies. `disrupted` says which disruptions were tried, or why one was not."""
    result = summary.result
    ran = {result.scenarios[trial.scenario].trace for trial in result.trials}
    tested = [*_PROBED] if PROBES in ran else []
    if any(load.trace != PROBES and load.trace in ran for load in summary.loads.values()):
        tested.append("own_texts")
    others: dict[Topic, Obstacle | None] = {
        **{topic: "own_texts" for topic in _PROBED[2:] if result.finished and topic not in tested},
        **{topic: disrupted.get(topic, "needs_review") for topic in _DISRUPTIONS},
        "task_quality": None if "retrieval" in result.parts else "no_labels",
    }
    tested += [topic for topic, why in others.items() if why is None]
    return Coverage(tested, [Untested(topic, why) for topic, why in others.items() if why])


def listed(topics: Sequence[Topic]) -> str:
    return joined([_TOPICS.get(topic, topic.replace("_", " ")) for topic in topics])


def gaps(untested: Sequence[Untested]) -> Iterator[str]:
    """A clause for each obstacle."""
    for because in dict.fromkeys(gap.because for gap in untested):
        own = [gap for gap in untested if gap.because == because]
        what = listed([gap.topic for gap in own])
        if own[0].most_texts is not None:
            what = f"calls of more than {counted(own[0].most_texts, 'text')}"
        yield f"{what}, {_OBSTACLES[because]}"
