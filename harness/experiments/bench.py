"""Trials on the real model, each checked against one-by-one vectors."""

import dataclasses
from collections import Counter
from functools import cached_property

from harness.analysis.equality import Vector, Vectors, check_equality
from harness.core.batch import Layout
from harness.core.protocols import PositionCost
from harness.core.request import NS_PER_S, Outcome
from harness.drivers.costs import cached_cost_model
from harness.drivers.virtual import exact_timing, play_virtual
from harness.drivers.worker_setup import Shape, WorkerSetup
from harness.experiments.local import LocalRig
from harness.experiments.provenance import provenance
from harness.experiments.reference import Reference
from harness.experiments.replay import Order, replay
from harness.experiments.rig import Tick
from harness.experiments.spool import Spool
from harness.experiments.workload import Inputs, Workload, admit
from harness.model.cost import CostModel
from harness.model.download import ModelFiles, fetch
from harness.model.manifest import Manifest
from harness.model.packed import NotPackable, prepare_packed
from harness.records.findings import Basis
from harness.records.plan import PolicyInfo
from harness.records.result import Provenance
from harness.records.trial import BatchRecord, Equality, Trial
from harness.workloads.trace import Trace

START_UP_S = 1.2
_REHEARSED_REQUESTS = 5000


class Bench(LocalRig):
    basis: Basis = "measured"

    def __init__(self, manifest: Manifest, threads: int, cost: CostModel | None = None) -> None:
        super().__init__(manifest, cost or cached_cost_model(manifest, threads))
        self.reference = Reference(manifest, threads)

    @cached_property
    def files(self) -> ModelFiles:
        return fetch(self.manifest)

    def provenance(self) -> Provenance:
        return provenance(self.manifest)

    def admit(self, trace: Trace) -> Inputs:
        _ = self.files  # The large download goes first, and fails before any work is spent.
        return admit(trace, self.manifest, self.tokenizer, make_texts=True)

    def can_pack(self) -> bool:
        try:
            prepare_packed(self.manifest, self.files)
        except NotPackable:
            return False
        return True

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        dry = self.dry_run(workload, policy)
        return START_UP_S + max(workload.scenario.duration_ns, *dry.end_ns) / NS_PER_S

    def trial(self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick) -> Trial:
        conditions, spool = workload.conditions, Spool()
        longest = max(map(len, workload.inputs.rows)) // 4
        setup = WorkerSetup(
            self.manifest,
            self.files,
            conditions.threads,
            self._warmups(workload, self.dry_run(workload, policy).batches or []),
            masked=conditions.inject != "no-mask",
            cut_at=max(longest // 2, 1) if conditions.inject == "truncate" else None,
        )
        rows = workload.inputs.rows
        order = Order(
            policy.spec, self.cost, workload.script, rows, conditions, setup, spool.fileno()
        )
        trial = replay(order, spool, tick)
        trial.equality = self._equality(workload, trial, spool, tick)
        return trial

    def dry_run(self, workload: Workload, policy: PolicyInfo) -> Trial:
        """The trace's start on the virtual clock. It shows a policy's shapes, and most mistakes."""
        script = dataclasses.replace(
            workload.script, requests=workload.script.requests[:_REHEARSED_REQUESTS]
        )
        timing = exact_timing(self.cost or PositionCost())
        dry = play_virtual(
            script, self.policy(policy.spec), policy.spec, workload.conditions, timing
        )
        if any(batch.graph == "packed" for batch in dry.batches or ()):
            prepare_packed(self.manifest, self.files)
        return dry

    def _warmups(self, workload: Workload, batches: list[BatchRecord]) -> list[Shape]:
        """For each graph that the policy uses: its largest shape, then its commonest ones."""
        lengths, rows = workload.inputs.lengths, workload.inputs.rows
        warmups: list[Shape] = []
        for graph in sorted({batch.graph for batch in batches}):
            shapes = [
                (
                    (
                        len(b.members),
                        len(b.members) * (b.width or 0) or sum(lengths[i] for i in b.members),
                    ),
                    b,
                )
                for b in batches
                if b.graph == graph
            ]
            example = dict(shapes)
            largest = max(example, key=lambda shape: shape[1])
            common = [shape for shape, _ in Counter(shape for shape, _ in shapes).most_common()]
            order = [largest, *(shape for shape in common if shape != largest)]
            for call in range(self.manifest.warmups):
                batch = example[order[call % len(order)]]
                warmups.append(
                    ([rows[i] for i in batch.members], Layout(batch.layout, batch.width))
                )
            if not self.manifest.warmups:
                warmups.append(([], Layout.packed() if graph == "packed" else Layout.own()))
        return warmups

    def _equality(self, workload: Workload, trial: Trial, spool: Spool, tick: Tick) -> Equality:
        rows, batches = workload.inputs.rows, trial.batches or []

        def expected(index: int) -> Vector:
            if index % 64 == 0:
                tick()
            return self.reference.vector(rows[index], batches[trial.batch[index] or 0].graph)

        completed = [i for i, outcome in enumerate(trial.outcome) if outcome is Outcome.COMPLETED]
        vectors = Vectors(completed, workload.scenario.id, rows, spool.get, expected)
        return check_equality(vectors, self.manifest.tolerance)
