"""How two stored results differ in what they rest on, which may explain a change in a figure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.analysis.findings import Finding
from harness.analysis.provenance import facts, topic_of
from harness.analysis.runs import method_of
from harness.records.result import Result


class Unlikeness(Finding, frozen=True):
    """A way in which the two results differ that can mislead, with what each side has."""

    kind: Literal[
        "lone", "unfinished", "basis", "predicted", "traffic", "cpu", "method", "yardstick"
    ]
    a: str = ""
    b: str = ""
    """For `lone` and `unfinished`, `a` names the side. For `lone`, `b` has its policies."""


@dataclass(frozen=True)
class Difference:
    topic: str
    name: str
    a: str | None
    b: str | None


def unlike_jobs(a: Result, b: Result, pairs: Sequence[tuple[int, int]]) -> list[str]:
    def job(result: Result, side: int) -> dict[str, object]:
        loads = [s for s in result.scenarios if s.role == "load"]
        inputs = [(s.trace_digest, s.inputs_digest, s.utilisation or s.load) for s in loads]
        manifests = [result.provenance_of(pair[side]).manifest_digest for pair in pairs]
        engines = [result.engine_of(pair[side]) for pair in pairs]
        return {"manifest": manifests, "engine": engines, "inputs": inputs}

    return [name for name, value in job(a, 0).items() if value != job(b, 1)[name]]


def differences(a: Result, b: Result) -> list[Difference]:
    before, after = facts(a), facts(b)
    # A policy that only one result has is named in a warning, and not setting by setting.
    lone = set(map(topic_of, a.plan.policies)) ^ set(map(topic_of, b.plan.policies))
    return [
        Difference(*key, before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and key != ("result", "created") and key[0] not in lone
    ]


def unlikenesses(
    a: Result, b: Result, pairs: list[tuple[int, int]], corrected: bool
) -> Iterator[Unlikeness]:
    def differ(read: Callable[[Result], object]) -> bool:
        return read(a) != read(b)

    for side, (name, result) in enumerate((("A", a), ("B", b))):
        paired = {pair[side] for pair in pairs}
        if lone := [p.label for n, p in enumerate(result.plan.policies) if n not in paired]:
            yield Unlikeness("lone", name, ", ".join(lone))
        if not result.finished:
            yield Unlikeness("unfinished", name)
    if predicted := "predicted" in (a.basis, b.basis):
        yield Unlikeness("predicted" if a.basis == b.basis else "basis", a.basis, b.basis)
    if differ(lambda r: [(s.trace_digest, s.load) for s in r.scenarios if s.role == "load"]):
        yield Unlikeness("traffic")
    if differ(lambda result: (result.provenance.cpu, result.provenance.cpus)):
        yield Unlikeness("cpu")
    if not corrected and not predicted:
        (ours, _), (theirs, _) = method_of(a), method_of(b)
        yield Unlikeness("yardstick" if ours == theirs else "method", ours, theirs)
