"""One command's experiment: its plan, its folder, and the result that it may be resuming."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from harness.measuring.commands.rounds import Rounds
from harness.measuring.given_options import taken_by, to_store
from harness.measuring.metrics.objective import Objective, limits_on
from harness.measuring.records.result import Plan, Result
from harness.measuring.records.store import write_record
from harness.measuring.trials.contender import ContenderResolver, FindCost
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.runner import LocalRunner, Runner
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.summary import Summary
from harness.model.cost import cached_cost_model
from harness.model.manifest import Manifest
from harness.scheduling.limits import Limits, is_typed
from harness.scheduling.policy import Policy
from harness.scheduling.request import offered_per_s
from harness.scheduling.specs import BUILT_IN, split_spec
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError, suggest
from harness.system.messages import Observer
from harness.traces.trace import Trace

_MANIFEST_SETTINGS = ("tolerance", "inter_op_threads", "spinning", "warmups")
"""Those that change a trial, and not the digest."""


@dataclass(frozen=True)
class Experiment:
    kind: str
    command: list[str]
    plan: Plan
    folder: Path | None = None
    observer: Observer = field(default_factory=Observer)
    resumed: Result | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    """The options that the user gave. A command may add policies to theirs."""

    def lineup(
        self, manifest: Manifest, find_cost: FindCost = cached_cost_model
    ) -> ContenderResolver:
        first, *others = self.given.get("engine") or [DEFAULT_ENGINE]
        return ContenderResolver(
            manifest, self.plan.conditions.threads, find_cost, first, others, self.plan.limits
        )

    def with_policies(self, runner: Runner, specs: Sequence[str | Policy]) -> "Experiment":
        if self.resumed is not None and isinstance(runner, LocalRunner):
            runner.resume(self.resumed)
        lacks_fixed = isinstance(runner, LocalRunner) and "fixed" not in runner.engine.layouts
        if lacks_fixed and "fixed" in specs and "fixed" not in self.given.get("policies", ()):
            self.observer.note("Policy fixed is left out, as this engine has no fixed width.")
            specs = [spec for spec in specs if spec != "fixed"]
        runner.interleave = self.plan.interleave and runner.basis == "measured"
        return dataclasses.replace(self, plan=replace(self.plan, policies=runner.describe(specs)))

    def stored_load(self, scenario: str) -> float | None:
        """A load that was set from a measurement must stay the same when a run is resumed."""
        scenarios = self.resumed.scenarios if self.resumed else []
        return next((found.load for found in scenarios if found.name == scenario), None)

    def begin(self, runner: Runner, workloads: Sequence[Workload]) -> Result:
        result = Result(
            kind=self.kind,
            basis=runner.basis,
            command=self.command,
            options=to_store(self.given),
            provenance=runner.provenance(),
            plan=self.plan,
            scenarios=[workload.scenario for workload in workloads],
        )
        _check_objective(result)
        _check_limits(self.plan.limits, workloads[0], is_typed(self.given.get("slo", "")))
        changed = _differences(self.resumed, result) if self.resumed else []
        # A command that has no --resume found the earlier result by itself, and may replace it.
        if changed and "resume" in taken_by(self.kind):
            raise InputError(
                f"--resume: {self.folder} was begun with other {', '.join(changed)}. "
                "Leave out what has changed, or start afresh with another --out."
            )
        return self.resumed if self.resumed and not changed else result

    def finish(self, runner: Runner, workloads: Sequence[Workload], result: Result) -> Summary:
        return Rounds(result, workloads, runner, self.save, self.observer).run()

    def save(self, result: Result) -> None:
        if self.folder is not None:
            write_record(self.folder, result)

    def conduct(self, runner: Runner, workloads: Sequence[Workload]) -> Summary:
        return self.finish(runner, workloads, self.begin(runner, workloads))


def _check_objective(result: Result) -> None:
    objective = Objective.parse(result.plan.objective)
    classes = dict.fromkeys(result.scenarios[0].class_name)
    if objective.class_name is not None and objective.class_name not in classes:
        raise InputError(
            f"--objective {result.plan.objective}: the trace has no such class. "
            f"{suggest(objective.class_name, classes)}"
        )
    if objective.figure == "peak-rss" and result.basis == "predicted":
        raise InputError("--objective peak-rss cannot be predicted. Measure it with `run`.")


def _check_limits(limits: Limits | None, workload: Workload, typed: bool) -> None:
    """A file may serve several traces, so a class that it plainly means may be absent from one."""
    scenario, refused = workload.scenario, workload.tokenised.refusals
    known, limited = dict.fromkeys(scenario.class_name), limits.classes if limits else {}
    admitted = {name for index, name in enumerate(scenario.class_name) if index not in refused}
    for name in limited.keys() & known.keys() - admitted:
        raise InputError(
            f"--slo: the manifest refuses every request of class {name}, so its limit would check "
            "nothing. Map their lengths with `trace import`, or let the manifest truncate."
        )
    unlimited = [name.casefold() for name in known if name not in limited]
    for name in (name for name in limited if name not in known):
        near = get_close_matches(name.casefold(), unlimited) or name.lower() in known
        if typed or near or not limits_on(limits, scenario):
            raise InputError(
                f"--slo: trace {scenario.trace} has no class {name}, so its limit would check "
                f"nothing. {suggest(name.lower(), known)} "
                "A limit with no class, as in p95=400, is on all requests."
            )


def _differences(stored: Result, fresh: Result) -> list[str]:
    """An upgrade of batch-budget itself is no difference: it has the same built-in policies."""

    def facts(result: Result) -> dict[str, object]:
        provenance, manifest = result.provenance, result.provenance.manifest or {}
        return asdict(result.plan) | {
            "policies": [
                replace(info, source_sha256=None) if split_spec(info.spec)[0] in BUILT_IN else info
                for info in result.plan.policies
            ],
            "command": result.kind,
            "manifest": [provenance.manifest_digest, *map(manifest.get, _MANIFEST_SETTINGS)],
            "CPU": provenance.cpu,
            "versions": provenance.versions | {"batch-budget": ""},
            "trace or load": [
                replace(scenario, origin={}, doubt=None, calls=None)
                for scenario in result.scenarios
            ],
        }

    before, now = facts(stored), facts(fresh)
    return [name for name in before if before[name] != now[name]]


def at_own_load(experiment: Experiment, runner: Runner, trace: Trace, load: float) -> Workload:
    """`load` times as fast as the trace says; or, if it names a utilisation, as that comes to."""
    tokenised, conditions = runner.admit(trace), experiment.plan.conditions
    if trace.utilisation is None:
        return stage(tokenised, conditions, load=load)
    utilisation = trace.utilisation * load
    scale = experiment.stored_load(trace.name)
    if scale is None:
        baseline = experiment.plan.policies[0]
        capacity = capacity_per_s(runner, tokenised, baseline, conditions, experiment.observer)
        scale = utilisation * capacity / offered_per_s(trace.arrival_ns)
        experiment.observer.note(
            f"{baseline.label} can serve {capacity:,.0f} requests a second here, and {trace.name} "
            f"is set to {utilisation:.0%} of that: {utilisation * capacity:,.0f} a second."
        )
    return stage(tokenised, conditions, load=scale, utilisation=utilisation)
