"""Does each request hold its own vector?

The test is the largest difference in any component. Cosine is reported, but decides nothing: a
truncated text can reach 0.99 with the whole one.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.scheduling.trial import Equality, Mismatch
from harness.system.messages import counted

Vector = NDArray[np.float32]
MISMATCHES_KEPT = 100
Matrix = NDArray[np.float32]
TRUNCATED = "silently_truncated"
OVERLONG_ACCEPTED = "overlong_yet_answered"
SCALE = "scale"
ROUNDING = "rounding"
_EXCUSES = {
    TRUNCATED: "if it may cut overlong texts short, add --allow-truncation",
    OVERLONG_ACCEPTED: "if it has another length limit, give a --manifest with that limit",
    SCALE: "one side normalises and the other does not, so set `normalize` alike in both",
}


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
        problem = "missing" if got is None else defect(got, want.size) or defect(want, want.size)
        difference = None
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
    return Equality(
        passed=not failed,
        compared=len(vectors.indexes),
        max_abs_diff=max(differences, default=None),
        min_cosine=min(cosines, default=None),
        tolerance=tolerance,
        failed=failed,
        mismatches=list(kept.values()),
        hidden_swaps=equal_pairs(vectors.inputs[index] for index in vectors.indexes),
    )


def excuses(equality: Equality) -> dict[str, str]:
    """For each problem that a server may have on purpose, say how to accept it."""
    problems = {mismatch.problem for mismatch in equality.mismatches}
    found = {problem: how for problem, how in _EXCUSES.items() if problem in problems}
    if equality.rounded:
        found[ROUNDING] = (
            f"{counted(equality.rounded, 'vector')} differed by no more than rounding, "
            f"which --tolerance {equality.rounding_tolerance:g} would pass"
        )
    return found


def cosine(a: Vector, b: Vector) -> float:
    x, y = a.astype(np.float64), b.astype(np.float64)
    return min(float(x @ y / np.sqrt((x @ x) * (y @ y))), 1.0)


def equal_pairs(inputs: Iterable[Hashable]) -> int:
    """Count the pairs of equal inputs, between which a swap would not show."""
    return sum(count * (count - 1) // 2 for count in Counter(inputs).values())


def defect(vector: Vector, size: int) -> str | None:
    """What a comparison of differences would miss: `NaN > tolerance` is false."""
    if vector.size != size:
        return "wrong_size"
    if not np.isfinite(vector).all():
        return "not_finite"
    return None if vector.any() else "zero"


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


def cosines(vectors: Matrix, baseline: Matrix) -> Matrix:
    """For each text that has a vector in both; none at all if the two differ in size."""
    if vectors.shape != baseline.shape:
        return np.empty(0, np.float32)
    both = vectors.any(axis=1) & baseline.any(axis=1)
    similarity: Matrix = (
        (unit_rows(vectors[both]) * unit_rows(baseline[both])).sum(axis=1).clip(max=1)
    )
    return similarity


def unit_rows(vectors: Matrix) -> Matrix:
    scaled: Matrix = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return scaled


def mismatch(wrong: Mismatch) -> str:
    if wrong.belongs_to is not None:
        return f"{wrong.id} holds the vector of {wrong.belongs_to}"
    if wrong.problem == SCALE:
        return f"{wrong.id} differs in scale alone"
    if wrong.problem == "different":
        return f"{wrong.id} differs by {wrong.max_abs_diff:.2g}"
    return f"{wrong.id}: {wrong.problem.replace('_', ' ')}"
