"""Is this the text's own vector, and if not, what is it?

A text should get a manifest's vector, or a target's answer to the text alone. One judge serves
functions and servers, in `verify` and in `run`.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np
from msgspec import structs

from harness.measuring.metrics.equality import MISMATCHES_KEPT, Vector, cosine, defect, equal_pairs
from harness.measuring.trials.fresh_texts import ends_in_a_word
from harness.measuring.trials.reference import Reference
from harness.measuring.trials.vector_store import VectorStore
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.model.tokenizer import Tokenizer, Tokens
from harness.scheduling.request import OVERLONG
from harness.scheduling.trial import Equality, Mismatch
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.cases import is_ordinary
from harness.tools.blackbox.record import Call, lone_call
from harness.tools.blackbox.target import Reply, Target

TOLERANCE = 1e-5
_MOST_ROUNDING = 0.015
"""Of a vector's length: a cosine of 0.9999. Arithmetic in float16 stays within it, and int8 not."""
_HEADROOM = 1.25
"""The next run has other batches, and so rounds a little differently."""
_PAUSES_S = (0, 0.01, 0.05, 0.25)
"""Before each try at a target that is busy."""
_USUAL_LIMITS = (32, 64, 77, 100, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)


class Contract:
    """A manifest as the reference: the vectors that it promises, and the texts it refuses."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.name = manifest, f"manifest {manifest.name}"
        self._model = Model(manifest)
        self.tokens = lru_cache(4096)(lambda text: self.tokenizer.encode([text])[0])

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @cached_property
    def _reference(self) -> Reference:
        return Reference(open_engine(self._model))

    def vector(self, text: str) -> Vector | None:
        return None if self.tokens(text).refusal else self._vector(self.tokens(text))

    def truncations(self, text: str) -> Iterator[Vector]:
        """The text's vector when cut at each limit that servers tend to have, the longest first."""
        most = min(self.manifest.max_length, self.tokens(text).length - 1)
        for side in ("right", "left"):
            for limit in sorted({self.manifest.max_length, *_USUAL_LIMITS}, reverse=True):
                if self.tokenizer.min_length < limit <= most:
                    rules = {"max_length": limit, "overlong": "truncate", "truncation_side": side}
                    cutter = self.tokenizer.under(structs.replace(self.manifest, **rules))
                    yield self._vector(*cutter.encode([text]))

    def _vector(self, tokens: Tokens) -> Vector:
        return self._reference.vector(tokens.ids.tobytes(), self._model.always_packed)


class SoloReference:
    """A target's answer to each text in a call of its own, with no other call open."""

    def __init__(self, target: Target, name: str) -> None:
        self.target, self.name = target, name
        self.suffix = ""
        """Added to a text, where that gets past a cache and changes no vector."""
        self.takes_suffix: Callable[[str], bool] = ends_in_a_word
        self.errors: dict[str, Reply] = {}
        self.lost: tuple[Call, Reply] | None = None
        """A call that got no reply. Nothing more is asked until this is cleared."""
        self._vectors, self._known = VectorStore(), set[str]()

    def keep_only(self, texts: Iterable[str]) -> None:
        self._known &= set(texts)

    def get_past_a_cache(self, new_text: str) -> None:
        """Add a space to each text from now on, if that leaves this one's vector as it is."""
        replies = self.target.play([Call((new_text,)), Call((f"{new_text} ",), 1)], cold=True)
        plain, spaced = (reply.vector for reply in replies)
        if plain is not None and spaced is not None and plain.tobytes() == spaced.tobytes():
            self.suffix = " "

    def vector(self, key: str) -> Vector | None:
        for pause_s in _PAUSES_S:
            error = self.errors.get(key)
            if key in self._known or self.lost or (error and error.ending != "busy"):
                break
            time.sleep(pause_s)
            call = lone_call(key + self.suffix if self.takes_suffix(key) else key)
            (reply,) = self.target.play([call], cold=True)
            if reply.vector is not None:
                self._vectors.put(key, reply.vector.tobytes())
                self._known.add(key)
                self.errors.pop(key, None)
            elif reply.ending == "lost":
                self.lost = call, reply
            else:
                self.errors[key] = reply
        return self._vectors.get(key) if key in self._known else None


@dataclass(frozen=True)
class Breach:
    """Something that went wrong, and in which call and text of a case."""

    problem: str
    call: int = 0
    text: int = 0
    difference: float | None = None
    owner: str | None = None
    """The text whose vector it is."""
    norms: tuple[float, float] | None = None


@dataclass
class Judge:
    reference: Contract | SoloReference
    alone: SoloReference
    """The target's own answers."""
    tolerance: float
    rounding: float = 0
    """Differences up to this share of a vector's length pass."""
    size: int | None = None

    def __post_init__(self) -> None:
        self.accepted_rounding = self._largest_rounding = 0.0
        self._compared = self._diagnosed = self._rounded = 0
        self._largest: float | None = None
        self._smallest_cosine: float | None = None
        self._cuts = False
        self._right: set[int] = set()
        """Hashes of the texts and vectors that have passed together, which mostly come again."""

    def apart(self) -> "Judge":
        """One with the same rules, which has counted nothing yet."""
        return replace(self)

    def refusal(self, text: str) -> str | None:
        """Say why the text is owed no vector, if it is not."""
        return self.reference.tokens(text).refusal if isinstance(self.reference, Contract) else None

    def among(self, texts: Callable[[], Sequence[str]]) -> Callable[[str, Vector], Breach | None]:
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

    def equality(self, mismatches: Sequence[Mismatch], rows: Iterable[bytes]) -> Equality:
        """All that it has judged, the worst first. `rows` are the inputs, empty if refused."""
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
            hidden_swaps=equal_pairs(filter(None, rows)),
            reference=f"{self.reference.name}, one by one",
            rounded=self._rounded,
            rounding_tolerance=_passing(self._largest_rounding),
        )

    def _judge(
        self, text: str, got: Vector, owners: Callable[[int], tuple[list[str], Vector]]
    ) -> Breach | None:
        if (pair := hash((text, got.tobytes()))) in self._right:
            self._compared += 1
            return None
        if (refusal := self.refusal(text)) is not None:
            return self._overlong(text, got) if refusal == OVERLONG else None
        if (want := self.reference.vector(text)) is None:
            return None
        self._compared += 1
        self.size = self.size or want.size
        blank = got.size == want.size == self.size and not (got.any() or want.any())
        if blank and not is_ordinary(text):
            return None  # A model may find no word that it knows.
        if problem := defect(got, self.size) or defect(want, self.size):
            return Breach(problem)
        difference, similarity = _difference(got, want), cosine(got, want)
        self._largest = max(difference, self._largest or 0.0)
        if self._smallest_cosine is None or similarity < self._smallest_cosine:
            self._smallest_cosine = similarity
        if difference <= self.tolerance:
            self._right.add(pair)
            return None
        if (owner := self._owner(text, got, want, *owners(got.size))) is not None:
            return Breach(problems.MISPLACED, difference=difference, owner=owner)
        if (share := _share(got, want)) <= self.rounding:
            self.accepted_rounding = max(self.accepted_rounding, difference)
            return None
        problem = self._cause(text, got, want)
        slight = self.reference is self.alone and share <= _MOST_ROUNDING
        if slight or problem == problems.ROUNDING:
            self._rounded += 1
            self._largest_rounding = max(self._largest_rounding, difference)
        norms = (_norm(got), _norm(want)) if problem == problems.SCALE else None
        return Breach(problem, difference=difference, norms=norms)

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
            return problems.TRUNCATED if cut else problems.ROUNDING
        scaled = rest <= min(share / 4, _MOST_ROUNDING)
        self._diagnosed += 1
        if self._diagnosed <= MISMATCHES_KEPT:
            slack = max(self.tolerance, difference / 8)
            alone = self.alone.vector(text)
            if alone is not None and alone.shape == got.shape and _difference(got, alone) > slack:
                return problems.DEPENDS_ON_BATCH
            if not scaled and self._was_cut(text, got, slack):
                return problems.TRUNCATED
        return problems.SCALE if scaled else problems.DIFFERENT

    def _overlong(self, text: str, got: Vector) -> Breach:
        self._diagnosed += 1
        slack = max(self.tolerance, _passing(self._largest_rounding) or 0)
        if self._diagnosed <= MISMATCHES_KEPT:  # The rest are taken to be like these.
            self._cuts = self._was_cut(text, got, slack)
        return Breach(problems.TRUNCATED if self._cuts else problems.OVERLONG_ACCEPTED)

    def _was_cut(self, text: str, got: Vector, slack: float) -> bool:
        if not isinstance(self.reference, Contract) or defect(got, self.size or got.size):
            return False
        cuts = (cut for cut in self.reference.truncations(text) if cut.shape == got.shape)
        return any(_difference(_scaled(got, cut), cut) <= slack for cut in cuts)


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
