"""What weakens a result: in its inputs, in its timings, and in its method."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product
from statistics import fmean

from harness.measuring.metrics.metrics import has_calls
from harness.measuring.metrics.objective import Objective, limits_on
from harness.measuring.metrics.runs import Run, describe_invalid, typical
from harness.measuring.records.result import Result
from harness.measuring.verdict.ranking import score
from harness.measuring.verdict.summary import Caveat, Summary
from harness.report.page import Place
from harness.system.errors import suggest
from harness.system.messages import counted
from harness.system.percentiles import samples_needed

ASIDE = Place.TERMINAL | Place.WARNINGS
"""The place of a warning that does not bear on the verdict."""
_BUSY_SHARE = 0.1
_MENTIONED_REFUSALS = 0.05
_CLASSES_NAMED = 4
_NEAR_A_LIMIT = 1.25


def caveats(summary: Summary) -> list[Caveat]:
    result, answer = summary.result, summary.answer
    runs = [run for each in summary.contenders for run in each.timed_runs]
    found = [*_about_inputs(result, runs), *_about_method(result)]
    found += _about_timings(summary, runs) if runs and not summary.verifies else ()
    found += [caveat for tool in summary.tools for caveat in tool.warnings(summary)]
    then = result.verdict
    if then and (then.decision, then.policy) != (answer.decision, answer.policy):
        told = f"The release that stored this result judged it otherwise: {then.sentence}"
        found.append(Caveat(told))
    return found


def busy_machine(shares: Sequence[float]) -> Iterator[Caveat]:
    """From the shares of their time that workers waited for a CPU."""
    if shares and (share := fmean(shares)) > _BUSY_SHARE:
        yield Caveat(
            f"The machine was busy: the workers waited for a CPU {share:.0%} of their time, which "
            "the CPU clock leaves out. They still ran slower, so trust the ratios more than the "
            "times.",
            ASIDE,
        )


def _about_inputs(result: Result, runs: Sequence[Run]) -> Iterator[Caveat]:
    plan = result.plan
    if not result.finished:
        resume = " with --resume" if result.command[1:2] in (["run"], ["review"]) else ""
        yield Caveat(f"This result is unfinished. Repeat its command{resume}.")
    classes = result.scenarios[0].class_name if result.scenarios else []
    for name in (plan.limits.classes.keys() - classes) if plan.limits else ():
        told = f"The limits of class {name} check nothing: the trace has no such class."
        yield Caveat(f"{told} {suggest(name, [*dict.fromkeys(classes)][: 2 * _CLASSES_NAMED])}")
    if plan.limits and plan.limits.error_budget == 1:
        yield Caveat("An error_budget of 1 allows every request to fail. For 1%, write 0.01.")
    for doubt in dict.fromkeys(s.doubt for s in result.scenarios if s.role == "load"):
        yield from [Caveat(doubt, ASIDE)] if doubt else []
    if result.kind == "verify":  # Its probes hold texts to refuse.
        return
    firsts = {plan.policies[r.trial.policy].label: r for r in runs if r.trial.scenario == 0}
    refused = {label: run.metrics.not_counted["refused"] for label, run in firsts.items()}
    ours = {label: n for label, n in refused.items() if firsts[label].trial.batches is not None}
    remedy = "Map their lengths with `trace import`, or let the manifest truncate."
    if len(set(ours.values())) > 1:
        counts = ", ".join(f"{count:,} under {label}" for label, count in ours.items())
        yield Caveat(f"The manifests refuse different requests ({counts}). {remedy}")
    elif (count := next(iter(refused.values()), 0)) > _MENTIONED_REFUSALS * len(classes):
        yield Caveat(f"The manifest refuses {count:,} of the {len(classes):,} requests. {remedy}")


def _about_timings(summary: Summary, runs: Sequence[Run]) -> Iterator[Caveat]:
    if invalid := [run for run in runs if not run.valid]:
        kinds = {reason.kind: reason for run in invalid for reason in run.invalid_because}
        why = ". Also, ".join(map(describe_invalid, kinds.values()))
        count = f"{len(invalid)} of {len(runs)}"
        yield Caveat(f"{count} trials are invalid, and left out of comparisons: {why}.")
    if summary.result.kind != "reproduce":  # The published experiment's size is not the user's.
        yield from _too_few(summary, runs[0])
    yield from islice(_ranked_otherwise(summary), 1)


def _about_method(result: Result) -> Iterator[Caveat]:
    plan, trials = result.plan, [trial for trial in result.timed_trials if trial.clock == "cpu"]
    models = [result.provenance_of(n).cost_model or {} for n in range(len(plan.policies))]
    rests_on_costs = result.basis == "predicted" or "tuning" in result.parts
    if rests_on_costs and any(model.get("disturbed") for model in models):
        yield Caveat("The cost model was made on a busy machine. Run `calibrate` on a quiet one.")
    yield from busy_machine([trial.health.waited_share or 0 for trial in trials if trial.health])
    if any(not trial.pinned_cpus for trial in trials):
        told = "This system cannot pin a process to a CPU, so the policies' ratios are noisier."
        yield Caveat(told, ASIDE)
    assumed = dict.fromkeys(policy.engine for policy in plan.policies if policy.padding_assumed)
    if assumed and result.kind != "verify":
        yield Caveat(
            f"Padding and occupied positions on {', '.join(assumed)} are assumed, not seen: each "
            "batch is taken to be padded to its longest text.",
            ASIDE,
        )
    waiting = [plan.policies[trial.policy] for trial in result.trials if trial.engine_waits]
    if waits := dict.fromkeys(policy.engine for policy in waiting):
        yield Caveat(
            f"{', '.join(waits)} sleeps or waits for something outside it, so it was timed by the "
            "wall clock. Other programs can disturb that: use a quiet machine.",
            ASIDE,
        )
    for trial in sorted(result.trials, key=lambda trial: -(trial.engine_threads or 0)):
        if (used := trial.engine_threads or 0) > (most := plan.conditions_of(trial.policy).threads):
            yield Caveat(
                f"{plan.policies[trial.policy].engine} worked on {used} threads, and was allowed "
                f"{most}, so its times are not those of {counted(most, 'CPU')}. Limit its threads "
                f"in its code, or give --threads {used}."
            )
            break


def _too_few(summary: Summary, run: Run) -> Iterator[Caveat]:
    """A percentile of few requests. It bears on the verdict where the answer is near its limit."""
    limits, chosen = limits_on(summary.result.plan.limits, run.scenario), summary.answer.chosen
    told, near = [], False
    for figure in dict.fromkeys([*limits, summary.objective]):
        if figure.is_latency and figure.percent < 100:
            have, need = figure.samples(run.metrics), samples_needed(figure.percent)
            if have < need:
                needs = f"a {figure.figure} needs {need} {figure.requests}"
                told.append(f"{needs}, and a run has {have}")
                if chosen and figure in limits:
                    near = near or _NEAR_A_LIMIT * score(figure, chosen.runs) > limits[figure]
    if told:
        needs = "; ".join(told[:_CLASSES_NAMED])
        text = f"To be confirmed with 99% confidence, {needs}. Use a longer trace."
        yield Caveat(text) if near else Caveat(text, Place.FULL | Place.WARNINGS)


def _ranked_otherwise(summary: Summary) -> Iterator[Caveat]:
    """Pairs of policies of which each leads by the minimum gain: one by text, and one by call."""
    objective = summary.objective
    statistics = dict.fromkeys([objective.statistic if objective.is_latency else "p95", "p50"])
    for (place, scenario), statistic in product(summary.loads.items(), statistics):
        text, call = (Objective(of + statistic, objective.class_name) for of in ("", "call_"))
        rows = [
            (text_ms, call_ms, each.label)
            for each in (summary.at(place) if has_calls(scenario) else ())
            if (text_ms := typical(each.runs, text.of)) and (call_ms := typical(each.runs, call.of))
        ]
        for a, b in combinations(sorted(rows), 2):
            if max(a[0] / b[0], b[1] / a[1]) < 1 - summary.result.plan.min_gain:
                yield Caveat(
                    f"Texts and whole calls rank the policies differently. {a[2]} has the lower "
                    f"{text.words} ({text.amount(a[0])} against {text.cell(b[0])}), but {b[2]} "
                    f"the lower {call.words} ({call.amount(b[1])} against {call.cell(a[1])}). A "
                    f"caller waits for the whole call: to judge by that, use {call.figure} in "
                    "--objective or --slo."
                )
