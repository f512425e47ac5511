"""Embedding a retrieval set under each policy and each change of contract, and scoring it.

A row of zeros stands for a text that got no vector.
"""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.measuring.metrics.equality import Matrix, cosines, unit_rows
from harness.measuring.options import Options
from harness.measuring.records.result import PolicyInfo, Result
from harness.measuring.trials.contender import Contender
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.workload import TokenisedTrace, admit, stage, undisturbed
from harness.model.engines.engine import Engine
from harness.model.manifest import Manifest
from harness.model.model import load_manifest
from harness.scheduling.cost import PositionCost
from harness.scheduling.request import NS_PER_S, Arrival
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import exact_timing
from harness.system.errors import InputError
from harness.system.messages import Observer
from harness.tools.retrieval.report import SCORES, Retrieval, RetrievalScore
from harness.traces.corpus import RetrievalSet, read_retrieval
from harness.traces.trace import Trace

DEPTHS = (1, 5, 10)
_QUESTIONS_AT_ONCE = 256
_BURST, _GAP_NS = 32, 60 * NS_PER_S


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
    """Rank passages by cosine. A question with no vector, or whose passage has none, misses.

    `own` gives the passage that is a question itself, which is left out of its ranking.
    """
    unit_passages, findable = unit_rows(passages), np.asarray(passages.any(axis=1))
    recall, reciprocal, top = dict.fromkeys(DEPTHS, 0.0), 0.0, []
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


@dataclass(frozen=True)
class RetrievalTask:
    name: str
    data: RetrievalSet
    changes: Sequence[Manifest] = ()
    """Other contracts, each to be priced under the baseline policy."""

    def score(
        self, result: Result, runner: ModelRunner, policies: Sequence[PolicyInfo], seen: Observer
    ) -> None:
        """Add the scores to a result, unless it is a resumed one that has them."""
        if SCORES.of(result) is not None:
            return
        data, lineup = self.data, runner.lineup
        texts, split = [*data.questions, *data.passages], len(data.questions)
        # Shuffled, so that batches mix questions with passages; in bursts, so no queue overflows.
        order = random.Random(0).sample(range(len(texts)), len(texts))
        arrivals = (Arrival(str(n), n // _BURST * _GAP_NS, texts[i]) for n, i in enumerate(order))
        trace = Trace(self.name, tuple(arrivals))
        kinds = ["query" if index < split else "document" for index in order]
        entries = [(lineup.contender(info.spec), n) for n, info in enumerate(policies)]
        first = entries[0][0]
        others = [lineup.engine_for(manifest, first.engine) for manifest in self.changes]
        entries += [(dataclasses.replace(first, engine=engine), 0) for engine in others]
        seen.note(f"Embedding {len(texts):,} texts {len(entries)} times for retrieval.")
        scores: list[RetrievalScore] = []
        for used, policy in entries:
            tokenised, manifest = _admit(trace, kinds, used.engine), used.model.manifest
            vectors = _embed(
                used, runner, tokenised, lambda n: seen.advance(len(scores) + n, len(entries))
            )[np.argsort(order)]
            ranking = rank(vectors[:split], vectors[split:], data.relevant, data.own)
            if not scores:
                baseline, baseline_ranking = vectors, ranking
            similarity = cosines(vectors, baseline)
            is_changed = manifest.digest != first.model.manifest.digest
            score = RetrievalScore(
                policy=policy,
                manifest=manifest.name,
                changes_contract=is_changed or len(scores) >= len(policies),
                recall=ranking.recall,
                mrr=ranking.mrr,
                agreement=agreement(ranking, baseline_ranking),
                min_cosine=float(similarity.min()) if len(similarity) else None,
                mean_cosine=float(similarity.mean()) if len(similarity) else None,
                refused=len(tokenised.refusals),
                truncated=tokenised.truncated,
            )
            scores.append(score)
        SCORES.put(result, Retrieval(self.name, split, len(data.passages), scores))


def read_task(options: Options, manifest: Manifest) -> RetrievalTask:
    path, changes = options.retrieval, [*map(load_manifest, options.manifest[1:])]
    assert path is not None
    for length in options.truncate_at:
        if length > manifest.max_length:
            raise InputError(
                f"--truncate-at {length} is above the manifest's {manifest.max_length}. Lower it."
            )
        name = f"{manifest.name}, truncated at {length}"
        changes.append(replace(manifest, name=name, max_length=length, overlong="truncate"))
    return RetrievalTask(path.name, read_retrieval(path, options.encoding), changes)


def _admit(trace: Trace, kinds: list[str], engine: Engine[Any]) -> TokenisedTrace:
    """Tokenise each question and passage with the model's prompt for its kind."""
    engine.fetch()
    manifest, tokenizer = engine.model.manifest, engine.model.tokenizer
    names = [manifest.prompt_name_for(kind) if engine.applies_manifest else None for kind in kinds]
    return admit(trace, manifest, tokenizer, make_texts=True, row_of=engine.row, prompt_names=names)


def _embed(
    own: Contender, runner: ModelRunner, tokenised: TokenisedTrace, advance: Callable[[float], None]
) -> Matrix:
    """The policy's own batches, cut on the virtual clock and run on the real engine."""
    conditions, direct = undisturbed(Conditions()), runner.direct(own.engine)
    timetable = stage(tokenised, conditions).timetable
    batches = own.afresh().play(timetable, conditions, exact_timing(PositionCost())).batches or []
    vectors = np.zeros((len(tokenised.rows), 1), np.float32)
    for number, batch in enumerate(batches):
        rows = [tokenised.rows[index] for index in batch.members]
        found = direct.encode(rows, batch.shape)
        if not number:
            vectors = np.zeros((len(tokenised.rows), found.shape[1]), np.float32)
        vectors[batch.members] = np.nan_to_num(found, posinf=0, neginf=0)
        advance(number / len(batches))
    return vectors
