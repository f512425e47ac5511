"""Trials on the real model, each checked against one-by-one vectors."""

import dataclasses
from functools import cached_property

from msgspec.structs import replace

from harness.analysis.equality import Vector, Vectors, check_equality
from harness.core.protocols import PositionCost
from harness.core.request import NS_PER_S, Outcome
from harness.drivers.costs import cached_cost_model
from harness.drivers.virtual import exact_timing, play_virtual
from harness.drivers.worker_setup import WorkerSetup
from harness.experiments.local import LocalRig
from harness.experiments.reference import Reference
from harness.experiments.replay import Order, replay
from harness.experiments.rig import Tick
from harness.experiments.spool import Spool
from harness.experiments.warmup import warmups
from harness.experiments.workload import Inputs, Workload, admit
from harness.model.cost import CostModel
from harness.model.download import ModelFiles, fetch
from harness.model.manifest import Manifest
from harness.model.packed import NotPackable, prepare_packed
from harness.records.findings import Basis
from harness.records.plan import PolicyInfo
from harness.records.trial import Equality, Trial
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
            warmups(
                workload.inputs, self.dry_run(workload, policy).batches or [], self.manifest.warmups
            ),
            masked=conditions.inject != "no-mask",
            cut_at=max(longest // 2, 1) if conditions.inject == "truncate" else None,
        )
        rows = workload.inputs.rows
        order = Order(policy, self.cost, workload.script, rows, conditions, setup, spool.fileno())
        trial = replay(order, spool, tick)
        trial.equality = self._equality(workload, trial, spool, tick)
        return trial

    def dry_run(self, workload: Workload, policy: PolicyInfo) -> Trial:
        """The trace's start on the virtual clock. It shows a policy's shapes, and most mistakes."""
        script = dataclasses.replace(
            workload.script, requests=workload.script.requests[:_REHEARSED_REQUESTS]
        )
        timing = exact_timing(self.cost or PositionCost())
        conditions = replace(workload.conditions, faults=())
        dry = play_virtual(script, self.policy(policy.spec), policy.spec, conditions, timing)
        if any(batch.graph == "packed" for batch in dry.batches or ()):
            prepare_packed(self.manifest, self.files)
        return dry

    def _equality(self, workload: Workload, trial: Trial, spool: Spool, tick: Tick) -> Equality:
        rows, batches = workload.inputs.rows, trial.batches or []

        def expected(index: int) -> Vector:
            if index % 64 == 0:
                tick()
            return self.reference.vector(rows[index], batches[trial.batch[index] or 0].graph)

        completed = [i for i, outcome in enumerate(trial.outcome) if outcome is Outcome.COMPLETED]
        vectors = Vectors(completed, workload.scenario.id, rows, spool.get, expected)
        return check_equality(vectors, self.manifest.tolerance)
