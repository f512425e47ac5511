"""What the gates' checks find. A `load` is named only where there are several."""

from typing import Literal

from harness.analysis.equality import Excuse
from harness.analysis.findings import Finding
from harness.analysis.metrics import Objective
from harness.analysis.runs import Run
from harness.analysis.starvation import Starvation
from harness.records.plan import PolicyInfo
from harness.records.result import Provenance
from harness.records.trial import Mismatch

Plain = Literal[
    "no_vectors", "no_probes", "none_overlong", "no_retrieval", "no_mixed_batches", "none_waited",
    "no_limits", "none_counted",
]  # fmt: skip
Item = Literal["model", "tokenizer", "overlong", "traces", "versions", "cpu", "sources"]


class Unrecorded(Finding, frozen=True):
    items: list[Item]


class Recorded(Finding, frozen=True):
    provenance: Provenance
    trace_digest: str
    baseline: PolicyInfo


class NotRun(Finding, frozen=True):
    policies_and_loads: list[tuple[str, str]]
    same_inputs: bool


class NoValidTrial(Finding, frozen=True):
    policy: str
    load: str


class Covered(Finding, frozen=True):
    policies: list[str]
    loads: list[str]
    valid: int
    trials: int


class Mapped(Finding, frozen=True):
    compared: int
    first_astray: Mismatch | None


class Tolerance(Finding, frozen=True):
    largest: float
    tolerance: float
    first_wrong: Mismatch | None
    excuses: list[Excuse]


class Answered(Finding, frozen=True):
    completed: int
    offered: int
    lost_ids: list[str]
    scenario: str


class OverlongRan(Finding, frozen=True):
    id: str
    tokens: int


class OverlongStopped(Finding, frozen=True):
    truncated: int
    refused: int


class Recall(Finding, frozen=True):
    depth: int
    """The greatest at which recall fell, if it fell at any."""
    recall: float
    baseline: float
    agreement_depth: int
    agreement: float


class Unserved(Finding, frozen=True):
    worst: Starvation
    scenario: str
    on_purpose: bool = False
    """The scenario is a check that overloads the workers."""


class EmptyClass(Finding, frozen=True):
    name: str


class Latency(Finding, frozen=True):
    figure: Objective
    value_ms: float
    limit_ms: float
    load: str | None
    held: int
    runs: int
    oldest_age_ms: float
    median_run: Run
    """The one whose figure `value_ms` is."""


class Errors(Finding, frozen=True):
    errors: int
    counted: int
    budget: float
    load: str | None
