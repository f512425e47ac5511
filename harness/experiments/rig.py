"""What runs a trial: the real model, the simulator, or a server behind a URL."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.experiments.workload import Inputs, Workload
from harness.records.findings import Basis
from harness.records.plan import PolicyInfo
from harness.records.result import Provenance
from harness.records.trial import Trial
from harness.workloads.trace import Trace

Tick = Callable[[], None]


@dataclass(frozen=True)
class Observer:
    """How a long job keeps its user informed."""

    note: Callable[[str], None] = lambda _sentence: None
    advance: Callable[[float, float | None], None] = lambda _done, _total: None


class Rig(Protocol):
    basis: Basis

    def provenance(self) -> Provenance: ...

    def describe(self, specs: Sequence[str]) -> tuple[PolicyInfo, ...]: ...

    def admit(self, trace: Trace) -> Inputs: ...

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        """Find out now what would stop the trial, and return about how many seconds it takes."""

    def trial(self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick) -> Trial:
        """`tick` is to be called about twice a second."""


def labels(specs: Sequence[str]) -> list[str]:
    """A spec given twice, to compare a policy with itself, is numbered from its second time on."""
    seen: Counter[str] = Counter()
    numbered = []
    for spec in specs:
        seen[spec] += 1
        numbered.append(spec if seen[spec] == 1 else f"{spec} #{seen[spec]}")
    return numbered
