"""Embeds a retrieval set under each policy, and under each change of contract."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.analysis.retrieval import Matrix, agreement, cosines, rank
from harness.core.cost import PositionCost
from harness.core.errors import InputError
from harness.core.progress import Observer
from harness.core.request import NS_PER_S
from harness.execution.contender import Contender
from harness.execution.workers.direct import Direct
from harness.execution.workers.virtual import exact_timing
from harness.execution.workload import TokenisedTrace, admit, stage, undisturbed
from harness.experiments.runners.distance import paired_cosines
from harness.experiments.runners.model import ModelRunner
from harness.model.engines.engine import Engine
from harness.model.manifest import Manifest
from harness.options.declared import Options
from harness.records.findings import ContractChange, Retrieval, RetrievalScore
from harness.records.plan import Conditions, PolicyInfo
from harness.workloads.corpus import RetrievalSet, read_retrieval
from harness.workloads.trace import Arrival, Trace

_BURST = 32


@dataclass(frozen=True)
class RetrievalTask:
    name: str
    data: RetrievalSet
    changes: Sequence[Manifest] = ()
    """Other contracts, each to be priced under the baseline policy."""


def read_task(options: Options, changes: Sequence[Manifest] = ()) -> RetrievalTask | None:
    path = options.retrieval
    if path is None and changes:
        raise InputError("a second --manifest, or --truncate-at, needs --retrieval FILE. Add it.")
    if path is None:
        return None
    return RetrievalTask(path.name, read_retrieval(path, options.encoding), changes)


def truncating(manifest: Manifest, max_length: int) -> Manifest:
    if max_length > manifest.max_length:
        raise InputError(
            f"--truncate-at {max_length} is above the manifest's {manifest.max_length}. Lower it."
        )
    name = f"{manifest.name}, truncated at {max_length}"
    return replace(manifest, name=name, max_length=max_length, overlong="truncate")


def contract_change(runner: ModelRunner, manifest: Manifest, trace: Trace) -> ContractChange:
    """It needs no labels. Both manifests get the same texts, evenly from the trace."""
    other = runner.lineup.engine_for(manifest)
    found = paired_cosines(runner.direct(runner.engine), Direct(other), trace)
    return ContractChange(
        manifest=manifest.name,
        texts=len(found),
        min_cosine=float(found.min()) if len(found) else None,
        mean_cosine=float(found.mean()) if len(found) else None,
    )


def score_retrieval(
    task: RetrievalTask, runner: ModelRunner, policies: Sequence[PolicyInfo], observer: Observer
) -> Retrieval:
    texts = [*task.data.questions, *task.data.passages]
    # Shuffled, so that batches mix questions with passages; in bursts, so that no queue overflows.
    order = random.Random(0).sample(range(len(texts)), len(texts))
    arrivals = [Arrival(str(n), n // _BURST * 60 * NS_PER_S, texts[i]) for n, i in enumerate(order)]
    trace = Trace(task.name, tuple(arrivals))
    entries = [(runner.lineup.contender(info.spec), n) for n, info in enumerate(policies)]
    first = entries[0][0]
    others = [runner.lineup.engine_for(manifest, first.engine) for manifest in task.changes]
    entries += [(dataclasses.replace(first, engine=engine), 0) for engine in others]
    observer.note(f"Embedding {len(texts):,} texts {len(entries)} times for retrieval.")
    split = len(task.data.questions)
    kinds = ["query" if index < split else "document" for index in order]
    scores: list[RetrievalScore] = []
    for used, policy in entries:
        tokenised, manifest = _admit(trace, kinds, used.engine), used.model.manifest
        shuffled = _embed(
            used,
            runner.direct(used.engine),
            tokenised,
            lambda n: observer.advance(len(scores) + n, len(entries)),
        )
        vectors = shuffled[np.argsort(order)]
        ranking = rank(vectors[:split], vectors[split:], task.data.relevant, task.data.own)
        if not scores:
            baseline, baseline_ranking = vectors, ranking
        similarity = cosines(vectors, baseline)
        scores.append(
            RetrievalScore(
                policy=policy,
                manifest=manifest.name,
                changes_contract=len(scores) >= len(policies)
                or manifest.digest != first.model.manifest.digest,
                recall=ranking.recall,
                mrr=ranking.mrr,
                agreement=agreement(ranking, baseline_ranking),
                min_cosine=float(similarity.min()) if len(similarity) else None,
                mean_cosine=float(similarity.mean()) if len(similarity) else None,
                refused=len(tokenised.refusals),
                truncated=tokenised.truncated,
            )
        )
    return Retrieval(task.name, split, len(task.data.passages), scores)


def _admit(trace: Trace, kinds: list[str], engine: Engine[Any]) -> TokenisedTrace:
    """Tokenise each question and passage with the model's prompt for its kind."""
    engine.fetch()
    model, applies = engine.model, engine.applies_manifest
    names = [model.manifest.prompt_name_for(kind) if applies else None for kind in kinds]
    return admit(
        trace,
        model.manifest,
        model.tokenizer,
        make_texts=True,
        row_of=engine.row,
        prompt_names=names,
    )


def _embed(
    own: Contender, direct: Direct, tokenised: TokenisedTrace, advance: Callable[[float], None]
) -> Matrix:
    """The policy's own batches, cut on the virtual clock and run on the real engine."""
    conditions = undisturbed(Conditions())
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
