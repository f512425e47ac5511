"""Is this the text's own vector, and if not, what is it?

One judge serves functions and servers, in `verify` and in `run`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from harness.measuring.metrics.equality import (
    MISMATCHES_KEPT,
    OVERLONG_ACCEPTED,
    ROUNDING,
    SCALE,
    TRUNCATED,
    Vector,
    cosine,
)
from harness.scheduling.request import OVERLONG
from harness.scheduling.trial import Equality, Mismatch
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.cases import is_ordinary

TOLERANCE = 1e-5
# Each is the length of a difference, as a share of the vector's.
FLOAT16, BFLOAT16 = 2**-10, 2**-8
_MOST_ROUNDING = 0.015
"""A cosine of 0.9999. Arithmetic in float16 stays within it, and int8 does not."""
_HEADROOM = 1.25
"""The next run has other batches, and so rounds a little differently."""


class VectorSource(Protocol):
    """What a text should get."""

    name: str

    def vector(self, text: str) -> Vector | None: ...

    def refusal(self, text: str) -> str | None:
        """Why the text is owed no vector, if it is not."""

    def truncations(self, text: str) -> Iterator[Vector]: ...


@dataclass(frozen=True)
class Wrong:
    problem: str
    difference: float | None = None
    owner: str | None = None
    """The text whose vector it is."""
    norms: tuple[float, float] | None = None


class Judge:
    def __init__(
        self, reference: VectorSource, alone: VectorSource, tolerance: float, rounding: float = 0
    ) -> None:
        """`alone` has the target's own answers. Differences up to the share `rounding` pass."""
        self.reference, self.alone = reference, alone
        self.tolerance, self.rounding = tolerance, rounding
        self.size: int | None = None
        self.accepted_rounding = 0.0
        self._compared = self._diagnosed = self._rounded = 0
        self._largest: float | None = None
        self._smallest_cosine: float | None = None
        self._largest_rounding, self._cuts = 0.0, False
        self._right: set[int] = set()
        """Hashes of the texts and vectors that have passed together, which mostly come again."""

    def apart(self) -> "Judge":
        """One with the same rules, which has counted nothing yet."""
        judge = Judge(self.reference, self.alone, self.tolerance, self.rounding)
        judge.size = self.size
        return judge

    def among(self, texts: Callable[[], Sequence[str]]) -> Callable[[str, Vector], Wrong | None]:
        """Judges vectors that could have been mixed up with those of these texts."""

        @cache
        def owners(size: int) -> tuple[list[str], Vector]:
            found = {text: self.reference.vector(text) for text in texts()}
            usable = {t: v for t, v in found.items() if v is not None and not defect(v, size)}
            return list(usable), np.array(list(usable.values()))

        return lambda text, got: self._judge(text, got, owners)

    def agree(self, got: Vector, want: Vector) -> bool:
        return got.shape == want.shape and (
            _difference(got, want) <= self.tolerance or _share(got, want) <= self.rounding
        )

    def equality(self, mismatches: Sequence[Mismatch], hidden_swaps: int = 0) -> Equality:
        """All that it has judged, with the worst mismatches first."""
        ranked = sorted(mismatches, key=lambda mismatch: problems.rank(mismatch.problem))
        firsts = {mismatch.problem: mismatch for mismatch in reversed(ranked)}.values()
        # However many there are of one problem, each other one is kept too.
        kept = list(dict.fromkeys([*firsts, *ranked]))[:MISMATCHES_KEPT]
        return Equality(
            passed=not mismatches,
            compared=self._compared,
            max_abs_diff=self._largest,
            min_cosine=self._smallest_cosine,
            tolerance=max(self.tolerance, _passing(self.accepted_rounding) or 0),
            failed=len(mismatches),
            mismatches=sorted(kept, key=lambda mismatch: problems.rank(mismatch.problem)),
            hidden_swaps=hidden_swaps,
            reference=f"{self.reference.name}, one by one",
            rounded=self._rounded,
            rounding_tolerance=_passing(self._largest_rounding),
        )

    def _judge(
        self, text: str, got: Vector, owners: Callable[[int], tuple[list[str], Vector]]
    ) -> Wrong | None:
        if (pair := hash((text, got.tobytes()))) in self._right:
            self._compared += 1
            return None
        if (refusal := self.reference.refusal(text)) is not None:
            return self._overlong(text, got) if refusal == OVERLONG else None
        if (want := self.reference.vector(text)) is None:
            return None
        self._compared += 1
        if self.size is None:
            self.size = want.size
        if want.size == got.size == self.size and not (
            got.any() or want.any() or is_ordinary(text)
        ):
            return None  # A model may find no word that it knows.
        if problem := defect(got, self.size) or defect(want, self.size):
            return Wrong(problem)
        difference, similarity = _difference(got, want), cosine(got, want)
        self._largest = max(difference, self._largest or 0.0)
        if self._smallest_cosine is None or similarity < self._smallest_cosine:
            self._smallest_cosine = similarity
        if difference <= self.tolerance:
            self._right.add(pair)
            return None
        if (owner := self._owner(text, got, want, *owners(got.size))) is not None:
            return Wrong(problems.MISPLACED, difference, owner)
        if _share(got, want) <= self.rounding:
            self.accepted_rounding = max(self.accepted_rounding, difference)
            return None
        problem = self._cause(text, got, want)
        if _share(got, want) <= _MOST_ROUNDING and problem in (
            ROUNDING,
            problems.DEPENDS_ON_BATCH if self.reference is self.alone else None,
        ):
            self._rounded += 1
            self._largest_rounding = max(self._largest_rounding, difference)
        norms = (_norm(got), _norm(want)) if problem == SCALE else None
        return Wrong(problem, difference, norms=norms)

    def _owner(
        self, text: str, got: Vector, want: Vector, texts: list[str], vectors: Vector
    ) -> str | None:
        """The text whose vector it plainly is, even if it is rounded or has another scale."""
        if not texts:
            return None
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True) / _norm(got)
        for scale in (1, lengths)[: 1 + (_share(got, want) > _MOST_ROUNDING)]:
            distances = np.linalg.norm(vectors - got * scale, axis=1)
            nearest = int(distances.argmin())
            other, theirs = texts[nearest], vectors[nearest]
            seen = got if isinstance(scale, int) else _scaled(got, theirs)
            own = _share(got if isinstance(scale, int) else _scaled(got, want), want)
            alike = other.casefold().split() == text.casefold().split() and own <= _MOST_ROUNDING
            plain = _share(seen, theirs) <= min(own / 4, _MOST_ROUNDING)
            if plain and not alike and _share(theirs, want) > self.rounding / 4 and own > 1e-6:
                return other
        return None

    def _cause(self, text: str, got: Vector, want: Vector) -> str:
        if self.reference is self.alone:  # The same text alone, so its company made the change.
            return problems.DEPENDS_ON_BATCH
        difference, share = _difference(got, want), _share(got, want)
        rest = _share(_scaled(got, want), want)
        if share <= _MOST_ROUNDING and rest > share / 4:
            # A lost token stands out above rounding, so only the worst are asked about one.
            worst = difference > self._largest_rounding
            cut = worst and self._was_cut(text, got, difference / 2)
            return TRUNCATED if cut else ROUNDING
        scaled = rest <= min(share / 4, _MOST_ROUNDING)
        self._diagnosed += 1
        if self._diagnosed <= MISMATCHES_KEPT:
            slack = max(self.tolerance, difference / 8)
            alone = self.alone.vector(text)
            if alone is not None and alone.shape == got.shape and _difference(got, alone) > slack:
                return problems.DEPENDS_ON_BATCH
            if not scaled and self._was_cut(text, got, slack):
                return TRUNCATED
        return SCALE if scaled else problems.DIFFERENT

    def _overlong(self, text: str, got: Vector) -> Wrong:
        self._diagnosed += 1
        slack = max(self.tolerance, _passing(self._largest_rounding) or 0)
        if self._diagnosed <= MISMATCHES_KEPT:  # The rest are taken to be like these.
            self._cuts = self._was_cut(text, got, slack)
        return Wrong(TRUNCATED if self._cuts else OVERLONG_ACCEPTED)

    def _was_cut(self, text: str, got: Vector, slack: float) -> bool:
        return not defect(got, self.size or got.size) and any(
            cut.shape == got.shape and _difference(_scaled(got, cut), cut) <= slack
            for cut in self.reference.truncations(text)
        )


def defect(vector: Vector, size: int) -> str | None:
    """What a comparison of differences would miss: `NaN > tolerance` is false."""
    if vector.size != size:
        return "wrong_size"
    if not np.isfinite(vector).all():
        return "not_finite"
    return None if vector.any() else "zero"


def _difference(a: Vector, b: Vector) -> float:
    return float(np.abs(a - b).max(initial=0))


def _norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector.astype(np.float64)))


def _share(got: Vector, want: Vector) -> float:
    return _norm(got - want) / (_norm(want) or math.ulp(0))


def _scaled(vector: Vector, like: Vector) -> Vector:
    return vector * np.float32(_norm(like) / _norm(vector))


def _passing(difference: float) -> float | None:
    """A tolerance that passes it: 1, 2 or 5 times a power of ten."""
    if not difference:
        return None
    needed = _HEADROOM * difference
    steps = (float(f"{step}e{math.floor(math.log10(needed))}") for step in (1, 2, 5, 10))
    return next(step for step in steps if step >= needed)
