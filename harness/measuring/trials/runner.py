"""What runs a trial: the interface, what local runners share, and the simulator."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from harness.measuring.metrics.runs import Run, assess
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import Basis, Plan, PolicyInfo, Provenance, Result, Variant
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.measuring.trials.workload import TokenisedTrace, Workload, admit, stage
from harness.model.cost import CostModel, predicted_timing
from harness.model.engines.engine import Engine
from harness.scheduling.loading import portable, source_digest
from harness.scheduling.policy import Policy
from harness.scheduling.specs import (
    describe_cost,
    settings_of,
    spec_of,
    split_contender,
    takes_cost,
)
from harness.scheduling.trial import Trial
from harness.system.messages import Tick, unheard
from harness.traces.trace import Trace

Entrant = tuple[Workload, PolicyInfo]


class Runner(Protocol):
    basis: Basis
    interleave: bool

    def provenance(self) -> Provenance: ...

    def describe(self, specs: Sequence[Any]) -> tuple[PolicyInfo, ...]: ...

    def admit(self, trace: Trace) -> TokenisedTrace: ...

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        """Find out now what would stop the trial, and return about how many seconds it takes."""

    def room(self, plan: Plan) -> int:
        """How many trials can run together."""

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        """Run these trials, in turns if `interleave`. Call `tick` about twice a second."""


def labels(specs: Sequence[str]) -> list[str]:
    """A spec given twice, to compare a policy with itself, is numbered from its second time on."""
    seen: Counter[str] = Counter()
    numbered = []
    for spec in specs:
        seen[spec] += 1
        numbered.append(spec if seen[spec] == 1 else f"{spec} #{seen[spec]}")
    return numbered


class LocalRunner:
    """What the real model and the simulator share: contenders, and a trace as each meets it."""

    interleave = False
    makes_texts = True

    def __init__(self, lineup: ContenderResolver, cost: CostModel | None = None) -> None:
        """`cost` is for `engine`, which the contenders have that set nothing after an @."""
        self.lineup, self.engine = lineup, lineup.engine()
        self.model = self.engine.model
        self._admitted: dict[Engine[Any], TokenisedTrace] = {}
        if cost is not None:
            lineup.set_cost(self.engine, cost)

    def admit(self, trace: Trace, engine: Engine[Any] | None = None) -> TokenisedTrace:
        engine = engine or self.engine
        model, row_of = engine.model, engine.row if self.makes_texts else None
        if self.makes_texts:
            engine.fetch()  # The large download goes first, and fails before any work is spent.
        return admit(
            trace, model.manifest, model.tokenizer, make_texts=self.makes_texts, row_of=row_of
        )

    def as_met_by(self, workload: Workload, policy: PolicyInfo) -> tuple[Contender, Workload]:
        """The same arrivals, with that contender's workers and threads, read by its model."""
        own, conditions = self.lineup.contender(policy.spec), policy.conditions(workload.conditions)
        engine, trace = own.engine, workload.tokenised.trace
        if engine is not self.engine and _reading(engine) != _reading(self.engine):
            if engine not in self._admitted or self._admitted[engine].trace is not trace:
                self._admitted[engine] = self.admit(trace, engine)
            times, role = workload.scenario.arrival_ns, workload.scenario.role
            workload = stage(self._admitted[engine], conditions, role=role, arrival_ns=times)
        timetable = dataclasses.replace(workload.timetable, layers=own.layers)
        return own, dataclasses.replace(workload, timetable=timetable, conditions=conditions)

    def provenance(self) -> Provenance:
        found = provenance(self.model.manifest, _plain(self.lineup.cost(self.engine)))
        return replace(
            found, engine=self.engine.name, versions=found.versions | self.engine.versions
        )

    def resume(self, stored: Result) -> None:
        """Policies go on with the cost model that they began with, whatever is in the cache now."""
        costs = {self.engine: stored.provenance.cost_model} | {
            self.lineup.engine(split_contender(policy.spec)[1]): policy.variant.cost_model
            for policy in stored.plan.policies
            if policy.variant
        }
        for engine, cost in costs.items():
            self.lineup.set_cost(engine, msgspec.convert(cost, CostModel | None))

    def describe(self, policies: Sequence[str | Policy]) -> tuple[PolicyInfo, ...]:
        contenders = [self._resolve(policy, policies) for policy in policies]
        return tuple(map(self._info, contenders, labels([own.spec for own in contenders])))

    def _resolve(self, policy: str | Policy, among: Sequence[str | Policy]) -> Contender:
        spec, known = spec_of(policy), self.lineup.contenders
        if isinstance(policy, str):
            return self.lineup.contender(spec)
        portable(policy, spec)
        # Two objects can differ in what no spec shows, such as a closure or a cost.
        while spec in among or (spec in known and known[spec].source is not policy):
            spec += "'"
        return self.lineup.contender(spec, policy)

    def _info(self, own: Contender, label: str) -> PolicyInfo:
        policy, manifest = own.policy, own.model.manifest
        variant = None
        if own.engine is not self.engine:
            variant = Variant(
                threads=own.engine.threads,
                manifest=manifest.as_dict(),
                manifest_digest=manifest.digest,
                cost_model=_plain(own.cost),
                versions=own.engine.versions,
            )
        return PolicyInfo(
            spec=own.spec,
            label=label,
            settings=settings_of(policy),
            max_batch=policy.max_batch,
            max_wait_ms=policy.max_wait_ms,
            source_sha256=source_digest(policy),
            cost=describe_cost(vars(policy)["cost"]) if takes_cost(type(policy)) else None,
            workers=own.workers,
            variant=variant,
            engine=own.engine.name,
            padding_assumed=own.engine.takes_texts,
        )


def note_lengths(trial: Trial, shared: Workload, own: Workload) -> Trial:
    """A trial keeps its own lengths only where they are not its scenario's."""
    ours, usual = own.tokenised, shared.tokenised
    if (ours.lengths, ours.truncated) != (usual.lengths, usual.truncated):
        trial.length, trial.truncated = ours.lengths, ours.truncated
    return trial


def _reading(engine: Engine[Any]) -> object:
    """Equal for two engines that make the same rows of a trace."""
    return engine.model.manifest.digest, engine.takes_texts, type(engine).row


def _plain(cost: CostModel | None) -> dict[str, Any] | None:
    return msgspec.json.decode(msgspec.json.encode(cost), type=dict[str, Any] | None)


class Simulator(LocalRunner):
    basis: Basis = "predicted"
    makes_texts = False

    def cost(self, policy: PolicyInfo) -> CostModel:
        cost = self.lineup.contender(policy.spec).cost
        assert cost is not None
        return cost

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return len(workload.timetable.requests) / 30_000

    def trial(
        self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick, scale: float = 1.0
    ) -> Trial:
        own, met = self.as_met_by(workload, policy)
        timing = predicted_timing(self.cost(policy), seed, scale)
        trial = own.afresh().play(met.timetable, met.conditions, timing)
        return note_lengths(trial, workload, met)

    def room(self, plan: Plan) -> int:
        return 1

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        return [self.trial(*entry, seed, tick) for entry in entries]

    def run(self, plan: Plan, workload: Workload, policy: int, seed: int, scale: float = 1) -> Run:
        trial = self.trial(workload, plan.policies[policy], seed, unheard, scale)
        trial.policy, trial.round = policy, seed
        return assess(plan, workload.scenario, trial)
