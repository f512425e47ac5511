"""A server's vectors against a reference, and a name for each fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np
from msgspec.structs import replace

from harness.analysis.equality import (
    MISMATCHES_KEPT,
    OVERLONG_ACCEPTED,
    ROUNDING,
    TRUNCATED,
    Vectors,
    check_equality,
)
from harness.core.progress import Tick
from harness.core.request import OVERLONG, Outcome
from harness.execution.workload import Workload
from harness.files.vectors import Vector, VectorStore
from harness.model.engines.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.model.tokenizer import Tokenizer
from harness.records.trial import Equality, Mismatch, Trial
from harness.remote.protocols import REPEATED_INDEX, WRONG_RESULTS
from harness.remote.rounding import find_rounding
from harness.remote.server import Server

DEPENDS_ON_BATCH = "depends_on_its_batch"
_USUAL_LIMITS = (32, 64, 77, 100, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
_MOST_DIAGNOSED = 25


class Contract:
    """A manifest, and the vectors that it promises."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.reference = Reference(open_engine(Model(manifest), manifest.threads))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.manifest)

    def vector(self, row: bytes) -> Vector:
        return self.reference.vector(row)

    def truncations(self, text: str, length: int) -> Iterator[Vector]:
        """The text's vector when cut at each limit that servers tend to have, the longest first."""
        most = min(self.manifest.max_length, length - 1)
        limits = {self.manifest.max_length, *_USUAL_LIMITS}
        for side in ("right", "left"):
            for limit in sorted(limits, reverse=True):
                if self.tokenizer.min_length < limit <= most:
                    (tokens,) = self._cutter(limit, side).encode([text])
                    yield self.vector(tokens.ids.tobytes())

    def _cutter(self, limit: int, side: str) -> Tokenizer:
        rules = {"max_length": limit, "overlong": "truncate", "truncation_side": side}
        return self.tokenizer.under(replace(self.manifest, **rules))


@dataclass(frozen=True)
class Exchange:
    """One trial against a server: what was sent, and what came back."""

    server: Server
    workload: Workload
    texts: Sequence[str]
    calls: Sequence[Sequence[int]]
    """The requests that went in each call."""
    trial: Trial
    received: VectorStore

    @property
    def completed(self) -> list[int]:
        return [i for i, outcome in enumerate(self.trial.outcome) if outcome is Outcome.COMPLETED]


def check_vectors(
    exchange: Exchange, contract: Contract | None, tolerance: float, tick: Tick
) -> Equality:
    """Against the manifest's vectors or, with no contract, the server's one-by-one answers."""
    server, texts, inputs = exchange.server, exchange.texts, exchange.workload.tokenised
    ids = exchange.workload.scenario.id
    comparable = [index for index in exchange.completed if index not in inputs.refusals]
    faults = _wrong_results(exchange)
    if contract is None:
        server.learn((texts[index] for index in comparable), tick)
        sizes = {i: v.size for i in comparable if (v := server.alone(texts[i])) is not None}
        usual = next(iter(sizes.values()), 0)
        faults += [Mismatch(ids[i], "wrong_size") for i, size in sizes.items() if size != usual]
        comparable = [index for index, size in sizes.items() if size == usual]

    def expected(index: int) -> Vector:
        tick()
        if contract is None:
            return cast(Vector, server.alone(texts[index]))
        return contract.vector(inputs.rows[index])

    vectors = Vectors(comparable, ids, inputs.rows, exchange.received.get, expected)
    equality = check_equality(vectors, tolerance)
    if equality.failed:
        equality = _explained(equality, vectors, exchange, contract, tick)
    if contract is not None:
        faults += _overlong_answers(exchange, contract, equality.rounding_tolerance or tolerance)
    reference = f"manifest {contract.manifest.name}" if contract else "the server's own answers"
    return with_faults(replace(equality, reference=f"{reference}, one by one"), faults)


def with_faults(equality: Equality, faults: Sequence[Mismatch]) -> Equality:
    """A request counts once, under the first fault that was found in it."""
    known = {mismatch.id for mismatch in equality.mismatches}
    new = [fault for fault in faults if fault.id not in known]
    return replace(
        equality,
        passed=equality.passed and not new,
        failed=equality.failed + len(new),
        mismatches=[*new, *equality.mismatches][:MISMATCHES_KEPT],
    )


def agree(a: Vector | None, b: Vector | None, tolerance: float) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return bool(np.allclose(a, b, rtol=0, atol=tolerance))


def _wrong_results(exchange: Exchange) -> list[Mismatch]:
    found = [
        Mismatch(request_id, reason)
        for request_id, reason in zip(
            exchange.workload.scenario.id, exchange.trial.reason, strict=True
        )
        if reason in WRONG_RESULTS
    ]
    # A repeated index leaves another one missing: the cause goes first.
    return sorted(found, key=lambda mismatch: mismatch.problem != REPEATED_INDEX)


def _overlong_answers(exchange: Exchange, contract: Contract, tolerance: float) -> list[Mismatch]:
    ids, refusals = exchange.workload.scenario.id, exchange.workload.tokenised.refusals
    overlong = [index for index in exchange.completed if refusals.get(index) == OVERLONG]
    cut = {i for i in overlong[:_MOST_DIAGNOSED] if _was_cut(exchange, i, contract, tolerance)}
    return [Mismatch(ids[i], TRUNCATED if i in cut else OVERLONG_ACCEPTED) for i in overlong]


def _was_cut(exchange: Exchange, index: int, contract: Contract, tolerance: float) -> bool:
    got, text = exchange.received.get(index), exchange.texts[index]
    cuts = contract.truncations(text, exchange.workload.tokenised.lengths[index])
    return any(agree(got, cut, tolerance) for cut in cuts)


def _explained(
    equality: Equality, vectors: Vectors, exchange: Exchange, contract: Contract | None, tick: Tick
) -> Equality:
    """Rounding is set apart first, so that it can hide neither a fault nor that fault's name."""

    def has_a_cause(index: int, difference: float) -> bool:
        """A small difference can also come from a swap of like texts, or from a lost token."""
        if any(m.id == vectors.ids[index] and m.belongs_to for m in equality.mismatches):
            return True
        return contract is not None and _was_cut(exchange, index, contract, difference / 2)

    rounding = find_rounding(vectors, equality.tolerance, has_a_cause)
    wrong, tolerance = equality.mismatches, rounding.tolerance or equality.tolerance
    if rounding.differences:
        others = [index for index in vectors.indexes if index not in rounding.differences]
        wrong = check_equality(vectors, equality.tolerance, others, tolerance).mismatches
    slight = [
        Mismatch(vectors.ids[index], ROUNDING, difference)
        for index, difference in islice(rounding.differences.items(), MISMATCHES_KEPT)
    ]
    if contract is None:  # The reference is the same text alone, so its company made the change.
        slight = [replace(found, problem=DEPENDS_ON_BATCH) for found in slight]
    named = _diagnosed(wrong, exchange, contract, tolerance, tick)
    return replace(
        equality,
        mismatches=[*named, *slight][:MISMATCHES_KEPT],
        rounded=len(rounding.differences),
        rounding_tolerance=rounding.tolerance,
    )


def _diagnosed(
    mismatches: list[Mismatch],
    exchange: Exchange,
    contract: Contract | None,
    tolerance: float,
    tick: Tick,
) -> list[Mismatch]:
    """Why vectors differ, where that can be told. The named ones go first."""
    place = {request_id: n for n, request_id in enumerate(exchange.workload.scenario.id)}
    suspects = [place[found.id] for found in mismatches if found.problem == "different"]
    if contract is not None:
        del suspects[_MOST_DIAGNOSED:]
    exchange.server.learn((exchange.texts[index] for index in suspects), tick)
    causes = {}
    for index in suspects:
        alone = exchange.server.alone(exchange.texts[index])
        if alone is not None and not agree(exchange.received.get(index), alone, tolerance):
            causes[index] = DEPENDS_ON_BATCH
        elif contract is not None and _was_cut(exchange, index, contract, tolerance):
            causes[index] = TRUNCATED
        tick()
    named = [
        replace(found, problem=causes.get(place[found.id], found.problem)) for found in mismatches
    ]
    return sorted(named, key=lambda mismatch: mismatch.problem == "different")
