"""Retrieval quality from vectors. A row of zeros stands for a text that got no vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]
DEPTHS = (1, 5, 10)
_QUESTIONS_AT_ONCE = 256


@dataclass(frozen=True)
class Ranking:
    recall: dict[int, float]
    mrr: float
    top: list[frozenset[int]]
    """Each question's best passages, to the greatest of `DEPTHS`."""


def rank(
    questions: Matrix,
    passages: Matrix,
    relevant: Sequence[frozenset[int]],
    own: Mapping[int, int] | None = None,
) -> Ranking:
    """By cosine. Every question counts: one with no vector, or whose passage has none, misses.

    `own` gives the passage that is a question itself, which is left out of its ranking.
    """
    unit_passages, findable = _unit(passages), np.asarray(passages.any(axis=1))
    recall = dict.fromkeys(DEPTHS, 0.0)
    reciprocal = 0.0
    top = []
    for start in range(0, len(questions), _QUESTIONS_AT_ONCE):
        block = questions[start : start + _QUESTIONS_AT_ONCE]
        for offset, scores in enumerate(block @ unit_passages.T):
            order = np.argsort(-scores, kind="stable")
            order = order[findable[order]] if block[offset].any() else order[:0]
            order = order[order != (own or {}).get(start + offset, -1)]
            wanted = relevant[start + offset]
            places = np.flatnonzero(np.isin(order, list(wanted)))
            if len(places):
                reciprocal += 1 / (int(places[0]) + 1)
                for depth in DEPTHS:
                    recall[depth] += int((places < depth).sum()) / len(wanted)
            top.append(frozenset(order[: DEPTHS[-1]].tolist()))
    count = len(questions)
    return Ranking({k: hits / count for k, hits in recall.items()}, reciprocal / count, top)


def agreement(ranking: Ranking, baseline: Ranking) -> float:
    """The mean overlap of each question's top passages."""
    overlaps = [
        len(ours & theirs) / max(len(ours), len(theirs)) if ours or theirs else 1.0
        for ours, theirs in zip(ranking.top, baseline.top, strict=True)
    ]
    return sum(overlaps) / len(overlaps)


def cosines(vectors: Matrix, baseline: Matrix) -> Matrix:
    """For each text that has a vector in both; none at all if the two differ in size."""
    if vectors.shape != baseline.shape:
        return np.empty(0, np.float32)
    both = vectors.any(axis=1) & baseline.any(axis=1)
    similarity: Matrix = (_unit(vectors[both]) * _unit(baseline[both])).sum(axis=1).clip(max=1)
    return similarity


def _unit(vectors: Matrix) -> Matrix:
    scaled: Matrix = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return scaled
