"""The latency that no policy could beat, and the least padding of any bucket bounds."""

import math
from collections.abc import Iterator
from typing import Any

from harness.analysis.bound import bound_of, distance, least_ms
from harness.analysis.metrics import Objective
from harness.analysis.runs import by_load
from harness.analysis.summary import Summary
from harness.records.bound import Weakness
from harness.report.blocks import Block, Grid, Sentence
from harness.report.text import NEVER, NOTHING, number, percent

_FIGURES = Objective("p50"), Objective("p95")
_WEAKNESSES: dict[Weakness, str] = {
    "cancellations": "Requests that may be cancelled are taken to cost nothing, which weakens the "
    "bound. If nearly all may be, there is none.",
    "backlog": "The backlog grows so long that part of it is left out, which weakens the bound.",
    "no_request": "There is no bound, since the manifest refuses every request.",
    "falling_cost": "There is no bound, since in this cost model more work can take less time.",
}


def times(ratio: float | None) -> str:
    return NOTHING if ratio is None else NEVER if ratio == math.inf else f"{ratio:,.2f}×"


def distances(summary: Summary) -> Iterator[Block]:
    result, rows = summary.result, []
    for contender in summary.contenders:
        for runs in by_load(contender.runs):
            if (bound := bound_of(result, runs[0])) and (bound.p50_ms or bound.p95_ms):
                rows.append([contender.info.label])
                for figure in _FIGURES:
                    ratio = distance(result, runs, figure)
                    rows[-1] += [number(least_ms(bound, figure)), times(ratio)]
    headers = ("policy", "p50 bound, ms", "its p50", "p95 bound, ms", "its p95")
    yield Grid("Distance from the bound, which no policy could beat", headers, rows)
    yield from weaknesses(summary)


def weaknesses(summary: Summary) -> Iterator[Block]:
    for weakness in dict.fromkeys(bound.weakness for bound in summary.result.bounds):
        if weakness is not None:
            yield Sentence(_WEAKNESSES[weakness], "note")


def method(summary: Summary) -> Iterator[Block]:
    if speeds := [bound.speed for bound in summary.result.bounds]:
        yield Sentence(
            "The bound knows every arrival in advance, gives up the requests that the percentile "
            f"leaves out, and runs every batch in {min(speeds):.2f} of its usual time, the "
            "simulator's luckiest noise. So expect no policy to reach it.",
            "note",
        )
    rows = [
        [str(len(each.bounds)), "/".join(map(str, each.bounds)), percent(each.padding_share)]
        for each in summary.result.least_padding
    ]
    title = "The least padding, were each request padded to its bucket's bound"
    yield Grid(title, ("buckets", "best bounds", "padding"), rows, left=2)


def bound_document(summary: Summary) -> dict[str, Any] | None:
    """The figures at the top hold for every run: they are the least over loads and workers."""
    result = summary.result
    if not result.bounds:
        return None
    policies = [
        {
            "label": contender.info.label,
            "policy": runs[0].trial.policy,
            "scenario": runs[0].scenario.name,
            **{f"{f.figure}_ms": least_ms(bound_of(result, runs[0]), f) for f in _FIGURES},
            **{f"{f.figure}_ratio": distance(result, runs, f) for f in _FIGURES},
        }
        for contender in summary.contenders
        for runs in by_load(contender.runs)
    ]
    least = {f"{f.figure}_ms": [least_ms(bound, f) for bound in result.bounds] for f in _FIGURES}
    return {
        **{key: min(ms or 0 for ms in each) or None for key, each in least.items()},
        "reason": " ".join(map(str, weaknesses(summary))) or None,
        "policies": policies,
        "least_padding": result.least_padding,
    }
