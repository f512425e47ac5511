"""A verdict before it has words, and the findings that it can rest on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.analysis.comparison import Comparison
from harness.analysis.findings import Finding
from harness.analysis.gates import Check, failures
from harness.analysis.runs import Run, by_load
from harness.records.findings import Decision, Retrieval
from harness.records.plan import PolicyInfo
from harness.records.verification import Verification

Plain = Literal[
    "not_all_run", "none_completed", "invalid_baseline", "invalid_replay", "new_vectors"
]
Proof = Literal["gates", "vectors", "nothing"]
"""What a policy that fails no gate has passed. Without limits, nothing judges late requests."""
Settler = Literal["valid_trials", "lower_load", "measurement", "repeats"]


@dataclass(frozen=True)
class Assessment:
    """All that is known of one contender."""

    info: PolicyInfo
    runs: list[Run]
    checks: list[Check]
    comparison: Comparison | None
    """None for the baseline."""

    @property
    def failures(self) -> list[Check]:
        return failures(self.checks)

    @property
    def is_beaten(self) -> bool:
        """More rounds could not make it the winner."""
        lost = self.comparison is not None and self.comparison.standing == "loses"
        return lost or not all(run.vectors_equal for run in self.runs)

    @property
    def vectors_checked(self) -> bool:
        return any(run.vectors_checked for run in self.runs)

    @property
    def timed_runs(self) -> list[Run]:
        return [run for runs in by_load(self.runs) for run in runs]

    @property
    def valid_at_every_load(self) -> bool:
        return all(any(run.valid for run in runs) for runs in by_load(self.runs))

    def runs_at(self, scenario: int) -> list[Run]:
        return [run for run in self.runs if run.trial.scenario == scenario]


@dataclass(frozen=True)
class Ruling:
    """A verdict before it has words."""

    decision: Decision
    chosen: PolicyInfo | None
    reason: Finding | Plain
    remarks: Sequence[Finding | Plain] = ()

    @property
    def lead(self) -> Comparison | None:
        """The comparison that decided, or that is yet to."""
        return getattr(self.reason, "comparison", None)

    @property
    def policy(self) -> str | None:
        return self.chosen.spec if self.chosen else None


class Fails(Finding, frozen=True):
    label: str
    check: Check
    on_invalid_trials: bool


class Passes(Finding, frozen=True):
    """The baseline, which had no challenger."""

    proof: Proof


class Wins(Finding, frozen=True):
    comparison: Comparison
    baseline: Fails | None = None
    """Where that is why it wins."""


class WinsHere(Finding, frozen=True):
    """By a gain that may be this trace's luck, which `tune` does not act on."""

    label: str
    comparison: Comparison


class Preferred(Finding, frozen=True):
    """To others that would do."""

    others: int
    over_luckier: str | None


class Undecided(Finding, frozen=True):
    labels: list[str]
    comparison: Comparison
    """The first one's."""
    settled_by: Settler
    baseline: Fails | None = None


class Loses(Finding, frozen=True):
    label: str
    comparison: Comparison
    saves: Literal["padding", "encoder-time"] | None
    """The gain that might tempt a reader."""


class Verified(Finding, frozen=True):
    labels: list[str]
    compared: int
    largest_difference: float


class Unverified(Finding, frozen=True):
    labels: list[str]
    first: Check


class Broken(Finding, frozen=True):
    labels: list[str]
    worst: Verification


class Retrieved(Finding, frozen=True):
    retrieval: Retrieval


class Worse(Finding, frozen=True):
    by_label: dict[str, Comparison]


class Incomplete(Finding, frozen=True):
    share: float


class Refused(Finding, frozen=True):
    refused: int
    offered: int
