"""Searching among simulated settings, on every core, and picking those to replay."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from harness.measuring.metrics.objective import Objective
from harness.measuring.records.result import Plan, finite
from harness.measuring.trials.contender import ContenderResolver, Costs
from harness.measuring.trials.runner import Simulator
from harness.measuring.trials.workload import Workload
from harness.measuring.verdict.comparison import compare
from harness.measuring.verdict.gates import against_limits, first_failure
from harness.model.manifest import Manifest
from harness.scheduling.loading import load_policy
from harness.scheduling.specs import spell, split_contender, split_spec, with_settings
from harness.system.cpus import Cpus, available_cpus
from harness.system.errors import InputError, missing_extra
from harness.system.messages import Observer
from harness.tools.predict.parallel import in_processes
from harness.tools.predict.replica import ReplicaSimulator
from harness.tools.tune.record import Candidate
from harness.tools.tune.space import Family

AT_ONCE = 8
"""Candidates that are proposed together. It is not the core count, so a seed means one search."""
Proposal = tuple[str, str]
"""A family, and a spec of it."""
Judge = Callable[[Sequence[Proposal]], list[Candidate]]
_SAFE_SHARE = 0.8
"""A prediction that comes nearer to a limit than this may well miss it for real."""
_PENALTY = 100.0
_FINALISTS = (2, 4)


def predict(runner: Simulator, plan: Plan, workload: Workload, proposal: Proposal) -> Candidate:
    """Every candidate meets the same noise, so that chance does not pick the winner."""
    family, spec = proposal
    run = runner.run(replace(plan, policies=runner.describe([spec])), workload, 0, plan.seed)
    shares = [ms / limit_ms for _, ms, limit_ms in against_limits(plan.limits, [run])]
    return Candidate(
        spec=spec,
        family=family,
        passed=first_failure(plan.limits, [run]) is None,
        objective=finite(Objective.parse(plan.objective).of(run.metrics)),
        p95_ms=finite(run.metrics.latency_ms.p95),
        busy_ms=run.metrics.busy_ms or 0.0,
        limit_share=finite(max(shares, default=None)),
    )


def may_lead_by_luck(
    runner: Simulator, plan: Plan, workload: Workload, spec: str, rival: str
) -> bool:
    plan = replace(plan, policies=runner.describe([rival, spec]))
    theirs, ours = (runner.run(plan, workload, number, plan.seed) for number in (0, 1))
    return compare(plan, [ours], [theirs]).may_be_luck


@contextmanager
def judges(
    runner: ReplicaSimulator, plan: Plan, workload: Workload, apart: bool
) -> Iterator[Judge]:
    """`apart` is in other processes, which can open an engine only by its name."""
    if not apart:
        yield lambda proposals: [predict(runner, plan, workload, each) for each in proposals]
        return
    lineup = runner.model.manifest, runner.engine.name, runner.lineup.costs
    start = partial(_predictor, plan, workload, *lineup, runner.cpus)
    with in_processes(min(max(int(available_cpus()), 1), AT_ONCE), start) as answers:
        yield lambda proposals: [candidate for _, candidate in sorted(answers(proposals))]


def _predictor(
    plan: Plan, workload: Workload, manifest: Manifest, engine: str, costs: Costs, cpus: Cpus
) -> Callable[[Proposal], Candidate]:
    lineup = ContenderResolver(manifest, plan.conditions.threads, engine=engine, limits=plan.limits)
    lineup.costs = costs
    return partial(predict, ReplicaSimulator(lineup, cpus), plan, workload)


try:
    import optuna
except ModuleNotFoundError:
    raise missing_extra("tune", "tune") from None


def search(
    baseline: str,
    families: Sequence[Family],
    count: int,
    seed: int,
    judge: Judge,
    observer: Observer,
) -> list[Candidate]:
    """The baseline comes first."""
    by_spec = {family.spec: family for family in families}

    def propose(trial: optuna.Trial) -> Proposal:
        family = by_spec[str(trial.suggest_categorical("family", list(by_spec)))]
        # A policy's settings are learned from all its configurations together.
        chosen = {
            key: values[trial.suggest_int(f"{family.name}.{key}/{len(values)}", 0, len(values) - 1)]
            for key, values in family.ranges.items()
        }
        changed = {k: v for k, v in chosen.items() if spell(v) != family.defaults[k]}
        spec = with_settings(family.spec, changed)
        try:
            load_policy(split_contender(spec)[0])
        except InputError:  # The draw is at odds with a parameter that the user fixed.
            spec = family.spec
        return family.name, spec

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=count // 4)
    optimiser = optuna.create_study(sampler=sampler)
    for spec in by_spec:
        optimiser.enqueue_trial({"family": spec})
    # Each family at its defaults comes first, and so wins a tie against a longer spec.
    plain = {baseline: split_spec(baseline)[0]} | {f.spec: f.name for f in families}
    known = {c.spec: c for c in judge([(family, spec) for spec, family in plain.items()])}
    for asked in range(0, count, AT_ONCE):
        trials = [optimiser.ask() for _ in range(min(AT_ONCE, count - asked))]
        proposals = [propose(trial) for trial in trials]
        fresh = [proposal for proposal in dict.fromkeys(proposals) if proposal[1] not in known]
        known |= {candidate.spec: candidate for candidate in judge(fresh)}
        for trial, (_, spec) in zip(trials, proposals, strict=True):
            optimiser.tell(trial, _loss(known[spec]))
        observer.advance(asked, count, "searching in the simulator")
    return list(known.values())


def finalists(candidates: Sequence[Candidate], count: int | None) -> list[str]:
    """The best of each configuration first, and then of each family.

    One wrong prediction must not take every place. But the replays have no front process, so
    what misses a limit as a whole replica gets a place only if everything does.
    """
    # Of settings that behave alike, the first tried stands for all; the baseline is the very first.
    distinct: dict[tuple[float | None, ...], Candidate] = {}
    for candidate in candidates:
        distinct.setdefault((candidate.objective, *_place(candidate)), candidate)
    baseline, *others = distinct.values()
    ranked = sorted([c for c in others if c.passed] or others, key=_loss)

    def leaders(kind: Callable[[Candidate], Hashable]) -> list[str]:
        best: dict[Hashable, str] = {}
        for candidate in ranked:
            if candidate.passed and _loss(candidate) < _loss(baseline):
                best.setdefault(kind(candidate), candidate.spec)
        return list(best.values())

    first = leaders(lambda candidate: split_contender(candidate.spec)[1])
    order = [*first, *leaders(lambda candidate: candidate.family), *(c.spec for c in ranked)]
    least, most = _FINALISTS
    return list(dict.fromkeys(order))[: count or min(max(len(first), least), most)]


def plainest(
    specs: Sequence[str], candidates: Sequence[Candidate], by_luck: Callable[[str, str], bool]
) -> list[str]:
    """A family's defaults stand in for settings whose lead over them may be the traffic's luck.

    The best of many settings always leads by something. The baseline is no stand-in, since the
    verdict asks the same of whatever beats it.
    """
    by_spec, found = {candidate.spec: candidate for candidate in candidates}, []
    for tuned in map(by_spec.__getitem__, specs):
        kind = tuned.family, split_contender(tuned.spec)[1]
        plain = next(c for c in candidates if (c.family, split_contender(c.spec)[1]) == kind)
        safe = plain not in (tuned, candidates[0]) and _loss(plain) < _PENALTY / 2
        found.append(plain.spec if safe and by_luck(tuned.spec, plain.spec) else tuned.spec)
    return list(dict.fromkeys(found))


def marked(candidates: Sequence[Candidate], best: Sequence[str]) -> list[Candidate]:
    """Mark the Pareto front, and the finalists."""
    front, least_ms = set(), math.inf
    for p95_ms, busy_ms in sorted(_place(c) for c in candidates if c.passed):
        if busy_ms < least_ms:
            front.add((p95_ms, busy_ms))
            least_ms = busy_ms
    return [
        replace(c, on_front=c.passed and _place(c) in front, finalist=c.spec in best)
        for c in candidates
    ]


def _place(candidate: Candidate) -> tuple[float, float]:
    return candidate.p95_ms or math.inf, candidate.busy_ms


def _loss(candidate: Candidate) -> float:
    """Those that hold the limits safely, by objective; then the rest, by how near they come."""
    if candidate.objective is None:
        return 3 * _PENALTY
    objective = math.log(max(candidate.objective, 1e-9))
    share = candidate.limit_share
    if candidate.passed and (share or 0) <= _SAFE_SHARE:
        return objective
    return _PENALTY * (1 if candidate.passed else 2) + (math.log(share) if share else objective)
