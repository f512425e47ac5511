"""Does each request hold its own vector?

The test is the largest difference in any component. Cosine is reported, but decides nothing: a
truncated text can reach 0.99 with the whole one.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from harness.analysis.findings import Finding
from harness.files.vectors import Vector
from harness.records.trial import Equality, Mismatch
from harness.records.verification import OVERLONG_ACCEPTED, ROUNDING, SCALE, TRUNCATED

MISMATCHES_KEPT = 100


class Excuse(Finding, frozen=True):
    """A problem that a server may have on purpose. For rounding: how many, and what would pass."""

    problem: str
    vectors: int = 0
    tolerance: float | None = None


@dataclass(frozen=True)
class Vectors:
    """Vectors by request index, fetched one at a time so that none need stay in memory."""

    indexes: Sequence[int]
    """The requests to compare."""
    ids: Sequence[str]
    inputs: Sequence[Hashable]
    """Equal for requests whose inputs are equal."""
    received: Callable[[int], Vector | None]
    expected: Callable[[int], Vector]


def check_equality(vectors: Vectors, tolerance: float) -> Equality:
    differences, cosines = [], []
    failed = 0
    kept: dict[int, Mismatch] = {}
    for index in vectors.indexes:
        got, want = vectors.received(index), vectors.expected(index)
        problem, difference = _defect(got, want), None
        if got is not None and problem is None:
            difference = float(np.abs(got - want).max())
            differences.append(difference)
            cosines.append(cosine(got, want))
            problem = None if difference <= tolerance else "different"
        if problem is not None:
            failed += 1
            if len(kept) < MISMATCHES_KEPT:
                kept[index] = Mismatch(vectors.ids[index], problem, difference)
    for index, owner in _owners(vectors, kept, tolerance).items():
        kept[index] = replace(kept[index], problem="misplaced", belongs_to=vectors.ids[owner])
    copies = Counter(vectors.inputs[index] for index in vectors.indexes)
    return Equality(
        passed=not failed,
        compared=len(vectors.indexes),
        max_abs_diff=max(differences, default=None),
        min_cosine=min(cosines, default=None),
        tolerance=tolerance,
        failed=failed,
        mismatches=list(kept.values()),
        hidden_swaps=sum(count * (count - 1) // 2 for count in copies.values()),
    )


def excuses(equality: Equality) -> list[Excuse]:
    problems = {mismatch.problem for mismatch in equality.mismatches}
    found = [
        Excuse(problem) for problem in (TRUNCATED, OVERLONG_ACCEPTED, SCALE) if problem in problems
    ]
    if equality.rounded:
        found.append(Excuse(ROUNDING, equality.rounded, equality.rounding_tolerance))
    return found


def cosine(a: Vector, b: Vector) -> float:
    x, y = a.astype(np.float64), b.astype(np.float64)
    return min(float(x @ y / np.sqrt((x @ x) * (y @ y))), 1.0)


def _defect(got: Vector | None, want: Vector) -> str | None:
    """What a comparison of differences would miss: `NaN > tolerance` is false."""
    if got is None:
        return "missing"
    if got.shape != want.shape:
        return "wrong_size"
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return "not_finite"
    return None if got.any() and want.any() else "zero"


def _owners(vectors: Vectors, mismatches: dict[int, Mismatch], tolerance: float) -> dict[int, int]:
    """For each wrong vector that is right for another request, that request."""
    suspects = [index for index, found in mismatches.items() if found.problem == "different"]
    owners: dict[int, int] = {}
    if suspects:
        strays = np.array([vectors.received(index) for index in suspects])
        for candidate in vectors.indexes:
            fits = np.abs(strays - vectors.expected(candidate)).max(axis=1) <= tolerance
            for place in np.flatnonzero(fits):
                index = suspects[place]
                # Among equal texts, the nearest in the order of arrival is the likeliest owner.
                if index not in owners or abs(candidate - index) < abs(owners[index] - index):
                    owners[index] = candidate
    return owners
