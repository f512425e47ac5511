"""Trials on the real model, each checked against one-by-one vectors."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from msgspec.structs import replace

from harness.analysis.equality import Vectors, check_equality
from harness.core.batch import Layout
from harness.core.progress import Tick
from harness.core.request import NS_PER_S, Outcome
from harness.execution.contender import Contender, Lineup
from harness.execution.workers.memory import USABLE_MEMORY, check_room
from harness.execution.workers.messages import Shape, WorkerSetup
from harness.execution.workers.turns import IDLE_KEPT_NS
from harness.execution.workload import TokenisedTrace, Workload
from harness.experiments.runners.base import Entrant, LocalRunner, note_lengths
from harness.experiments.runners.trial import TrialSetup, interleave, replay
from harness.files.vectors import Vector, VectorStore
from harness.machine.cpus import available_cpus, free_memory_bytes
from harness.model.engines.reference import Reference
from harness.policies.contender import split_contender
from harness.policies.load import portable
from harness.records.findings import Basis
from harness.records.plan import Plan, PolicyInfo
from harness.records.trial import BatchRecord, Trial

START_UP_S = 1.2
_REHEARSED_REQUESTS = 5000


class ModelRunner(LocalRunner):
    basis: Basis = "measured"

    def __init__(self, lineup: Lineup) -> None:
        super().__init__(lineup)
        self.reference = cache(Reference)
        self._rehearsed: dict[str, tuple[WorkerSetup, int]] = {}

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        dry = self.dry_run(workload, policy)
        workers = policy.conditions(workload.conditions).workers
        if policy.label not in self._rehearsed:
            own = _worker_setup(*self.as_met_by(workload, policy), dry, cpu_clock=False), workers
            baseline = list(self._rehearsed.values())[: self.interleave]
            check_room([*baseline, own])
            self._rehearsed[policy.label] = own
        at_once = min(workers, max(available_cpus(), 1))
        start_s = START_UP_S * workers / at_once
        if not self.interleave:
            return start_s + max(workload.scenario.duration_ns, *dry.end_ns) / NS_PER_S
        batches, size = dry.batches or [], len(workload.timetable.requests)
        idle_ns = min(IDLE_KEPT_NS * len(batches) / 2, max(dry.end_ns))
        work_ns = sum(batch.busy_ns for batch in batches) / at_once
        return start_s + (work_ns + idle_ns) * size / len(dry.end_ns) / NS_PER_S

    def room(self, plan: Plan) -> int:
        """As many as fit if the largest come together, and never fewer than a pair."""
        needs = [
            policy.conditions(plan.conditions).workers
            * self.lineup.contender(policy.spec).model.most_worker_bytes
            for policy in plan.policies
        ]
        free = USABLE_MEMORY * free_memory_bytes()
        return max(sum(total <= free for total in accumulate(sorted(needs, reverse=True))), 2)

    def trial(self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick) -> Trial:
        if self.interleave:
            return self.together([(workload, policy)], seed, tick)[0]
        return self.in_real_time(workload, policy, tick)

    def in_real_time(self, workload: Workload, policy: PolicyInfo, tick: Tick) -> Trial:
        store = VectorStore()
        trial = replay(self._setup(workload, policy, store, cpu_clock=False), tick)
        return self._checked(workload, policy, trial, store, tick)

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        stores = [VectorStore() for _ in entries]
        setups = [self._setup(*e, s, cpu_clock=True) for e, s in zip(entries, stores, strict=True)]
        return [
            self._checked(*entry, trial, store, tick)
            for entry, trial, store in zip(entries, interleave(setups, tick), stores, strict=True)
        ]

    def dry_run(self, workload: Workload, policy: PolicyInfo) -> Trial:
        """The trace's start on the virtual clock. It shows a policy's shapes, and most mistakes."""
        own, met = self.as_met_by(workload, policy)
        start = dataclasses.replace(
            met.timetable, requests=met.timetable.requests[:_REHEARSED_REQUESTS]
        )
        return own.rehearse(start, replace(met.conditions, faults=()))

    def _setup(
        self, workload: Workload, policy: PolicyInfo, store: VectorStore, *, cpu_clock: bool
    ) -> TrialSetup:
        own, met = self.as_met_by(workload, policy)
        workers = _worker_setup(own, met, self.dry_run(workload, policy), cpu_clock=cpu_clock)
        instance = None if isinstance(own.source, str) else portable(own.policy, own.spec)
        alone, rows = replace(policy, spec=split_contender(policy.spec)[0]), met.tokenised.rows
        return TrialSetup(
            alone, instance, own.cost, met.timetable, rows, met.conditions, workers, store.fileno()
        )

    def _checked(
        self, workload: Workload, policy: PolicyInfo, trial: Trial, store: VectorStore, tick: Tick
    ) -> Trial:
        """Against the one-by-one vectors of its own engine."""
        own, met = self.as_met_by(workload, policy)
        reference, rows, batches = (
            self.reference(own.engine),
            met.tokenised.rows,
            trial.batches or [],
        )
        store.scan()

        def expected(index: int) -> Vector:
            if index % 64 == 0:
                tick("checking the vectors", 1)
            return reference.vector(rows[index], batches[trial.batch[index] or 0].graph == "packed")

        completed = [i for i, outcome in enumerate(trial.outcome) if outcome is Outcome.COMPLETED]
        vectors = Vectors(completed, met.scenario.id, rows, store.get, expected)
        trial.equality = check_equality(vectors, own.engine.tolerance)
        return note_lengths(trial, workload, met)


def _worker_setup(own: Contender, met: Workload, dry: Trial, *, cpu_clock: bool) -> WorkerSetup:
    inject, tokenised = met.conditions.inject, met.tokenised
    return WorkerSetup(
        own.engine,
        warmups(tokenised, dry.batches or [], own.model.manifest.warmups),
        in_layers=bool(own.layers),
        cpu_clock=cpu_clock,
        inject=inject,
        cut_at=max(max(map(len, tokenised.rows)) // 8, 1) if inject == "truncate" else None,
    )


def warmups(tokenised: TokenisedTrace, batches: Sequence[BatchRecord], calls: int) -> list[Shape]:
    """For each graph that the policy uses: its largest shape, then its commonest ones."""
    shapes: list[Shape] = []
    for graph in sorted({batch.graph for batch in batches}) or ["stock"]:
        shapes.append(([], Layout.packed() if graph == "packed" else Layout.own()))
        ranked = _ranked(tokenised, [batch for batch in batches if batch.graph == graph])
        shapes += [
            ([tokenised.rows[index] for index in batch.members], Layout(batch.layout, batch.width))
            for batch in (ranked * calls)[:calls]
        ]
    return shapes


def _ranked(tokenised: TokenisedTrace, batches: Sequence[BatchRecord]) -> list[BatchRecord]:
    def shape(batch: BatchRecord) -> tuple[int, int]:
        lengths = [tokenised.lengths[index] for index in batch.members]
        return Layout(batch.layout, batch.width).occupied_positions(lengths), len(lengths)

    examples = {shape(batch): batch for batch in batches}
    uses, largest = Counter(map(shape, batches)), max(examples, default=None)
    return [examples[key] for key in sorted(uses, key=lambda key: (key != largest, -uses[key]))]
