"""What holds of the answer for any contenders, limits, deadlines and overloads."""

import html
import io
import math
import random
import re
from dataclasses import dataclass
from functools import cache

import pytest
from msgspec.structs import replace
from rich.console import Console

from harness import load_result
from harness.measuring.commands.result import show_result
from harness.measuring.display.outline import page
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import by_load, typical
from harness.measuring.records.store import write_record
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.summary import summarise
from harness.report.html import render
from harness.scheduling.cost import PositionCost
from harness.scheduling.limits import read_limits
from harness.scheduling.trial import Conditions, Equality, Mismatch
from harness.serving.measured import measured
from harness.system.errors import InputError
from harness.tools.capacity.record import CAPACITY, Capacity, LoadPoint, PolicyCapacity
from harness.tools.sweep.points import SWEEP, Sweep
from tests.measuring.verdict.test_verdict import CALM
from tests.support import COST, play, result, scenario, script

SPECS = ("single", "fixed", "longest", "buckets", "adaptive", "tei:max_concurrent_requests=4")
OBJECTIVES = ("p95", "p95", "p50", "max", "short:p95", "padding", "outcomes", "occupied-positions")
RIGHT = Equality(passed=True, compared=24, max_abs_diff=0, min_cosine=1, tolerance=1e-5)
WRONG = replace(RIGHT, passed=False, failed=1, mismatches=[Mismatch("r1", "misplaced", 0.2, "r2")])
each_seed = pytest.mark.parametrize("seed", range(10, 40))


@dataclass(frozen=True)
class Entrant:
    spec: str
    trials: list
    rate_per_s: float | None


@cache
def blank(specs):
    return result(list(specs), [(0, 9)], [[]] * len(specs))


def drawn(seed):
    """Some entrants, and a function that makes a result of them in any order."""
    draw = random.Random(seed)

    def sometimes(*values):
        return draw.choice(values) if draw.random() < 0.4 else None

    kind = draw.choice(["run", "run", "run", "review", "tune", "sweep", "capacity"])
    loads = [1.0, 3.0] if kind == "sweep" or draw.random() < 0.25 else [1.0]
    gap_ms, at, arrivals = draw.choice([1, 8, 30, 100]), 0, []
    for n in range(24):
        at += draw.expovariate(1 / gap_ms)
        arrivals.append((at, draw.choice([8, 12, 80, 200]) if n else 8))
    deadline_ms, rounds = sometimes(5, 40, 200), draw.choice([1, 2, 3, 5])
    conditions = {"max_queue": sometimes(2, 8), "drain_ms": sometimes(20, 200) or 30_000}
    limit = f"{draw.choice(['p95', 'short:p95', 'max'])}={draw.choice([10, 40, 150, 900])}"
    slo = sometimes(limit, f"{limit},error_budget=0.2")
    deadlines = dict.fromkeys(range(24), deadline_ms) if deadline_ms else None
    scripts = [script([(ms / load, n) for ms, n in arrivals], deadlines) for load in loads]
    is_unfinished, invalid = draw.random() < 0.1, draw.choice([0, 0, 0, 0.3, 1])

    def entrant(spec):
        speed, noise = draw.choice([0.5, 1, 1, 2]), draw.choice([0.01, 0.2])
        equality, trials = WRONG if draw.random() < 0.08 else RIGHT, []
        for round_ in range(rounds - (is_unfinished and draw.random() < 0.5)):
            for place, played in enumerate(scripts):
                factor = speed * draw.lognormvariate(0, noise)
                cost = PositionCost(COST.call_ns * factor, COST.position_ns * factor)
                trial = play(spec, played, cost, **conditions)
                health = replace(CALM, other_cpus=2 * (draw.random() < invalid))
                trials.append(
                    replace(trial, round=round_, scenario=place, equality=equality, health=health)
                )
        return Entrant(spec, trials, draw.uniform(20, 60) if draw.random() < 0.7 else None)

    plan = {
        "conditions": Conditions(**conditions),
        "limits": read_limits(slo) if slo else None,
        "objective": draw.choice(OBJECTIVES),
        "repeats": rounds,
    }

    def make(entrants):
        specs = tuple(each.spec for each in entrants)
        stored = replace(blank(specs), kind=kind, finished=not is_unfinished, parts={})
        stored.plan = replace(stored.plan, **plan)
        stored.scenarios = [
            replace(scenario(played, f"load {load:g}"), load=load)
            for load, played in zip(loads, scripts, strict=True)
        ]
        stored.trials = [replace(t, policy=n) for n, e in enumerate(entrants) for t in e.trials]
        places = list(range(len(specs)))
        if kind == "sweep":
            stored.kind = "run"
            SWEEP.put(
                stored,
                Sweep(
                    varied={"load": loads}, policies=specs, origins=places, values=[{}] * len(specs)
                ),
            )
        if kind == "capacity":
            stored.trials, stored.basis = [], "predicted"
            rows = [row(n, each.rate_per_s) for n, each in enumerate(entrants)]
            CAPACITY.put(stored, Capacity(target_rate_per_s=None, policies=rows))
        stored.command = ["batch-budget", stored.kind, "--trace", "trace"]
        return stored

    return [entrant(draw.choice(SPECS)) for _ in range(draw.randint(1, 4))], make


def row(policy, rate):
    figures = {"p50_ms": 1, "p95_ms": 2, "class_p95_ms": {}, "error_share": 0}
    point = LoadPoint(basis="predicted", load=1, rate_per_s=rate or 1, passed=bool(rate), **figures)
    span = rate and (0.9 * rate, 1.1 * rate)
    return PolicyCapacity(
        policy=policy,
        basis="predicted",
        load=rate and 1,
        rate_per_s=rate,
        range_per_s=span,
        points=[point],
    )


def figures(summary, each, other):
    """At each load, on the rounds that both ran. Lower is better."""
    if capacity := CAPACITY.of(summary.result):
        return [-(capacity.policies[each.number].rate_per_s or 0)]
    shared = {run.trial.round for run in other.runs}
    loads = by_load(run for run in each.runs if run.trial.round in shared)
    wanted = (summary.objective, Objective("p50"), Objective("p95"), Objective("max"))
    values = [typical(runs, figure.of) for runs in loads for figure in wanted]
    return [math.inf if value is None else value for value in values]


def ran(summary):
    return [each for each in summary.contenders if each.runs or not summary.result.trials]


@each_seed
def test_the_order_of_the_challengers_changes_nothing(seed):
    (baseline, *challengers), make = drawn(seed)
    orders = [[baseline, *challengers], [baseline, *reversed(challengers)]]
    one, other = (summarise(make(order)) for order in orders)
    assert one.answer.decision == other.answer.decision
    assert (one.chosen is None) == (other.chosen is None)
    if one.chosen is not None and orders[0][one.chosen] is not orders[1][other.chosen]:
        a, b = one.answer.chosen, other.answer.chosen
        assert (a.faults, figures(one, a, b)) == (b.faults, figures(other, b, a))


@each_seed
def test_the_answer_neither_fails_nor_loses_requests_where_another_does_not(seed):
    entrants, make = drawn(seed)
    summary = summarise(make(entrants))
    chosen, sound = summary.answer.chosen, [each for each in ran(summary) if not each.failures]
    if chosen is None:
        assert not sound or any(check.passed is False for check in summary.shared_checks)
    elif sound:
        assert not chosen.failures and chosen.lost == min(each.lost for each in sound)
    else:  # A sweep may name one that holds the limits at some of its loads.
        assert not chosen.runs or (SWEEP.of(summary.result) and not chosen.has_wrong_vectors)


@each_seed
def test_only_a_baseline_that_is_not_shown_to_be_worse_is_worse_on_every_figure(seed):
    entrants, make = drawn(seed)
    summary = summarise(make(entrants))
    chosen, is_whole = summary.answer.chosen, ran(summary) == summary.contenders
    for other in ran(summary) if chosen else ():
        pairs = [
            *zip(figures(summary, other, chosen), figures(summary, chosen, other), strict=True)
        ]
        if not other.failures and other.lost <= chosen.lost and all(a < b for a, b in pairs):
            assert chosen.number == 0 and not SWEEP.of(summary.result)
            if (found := other.comparison) and found.standing == "wins" and is_whole:
                assert summary.result.kind == "tune" and found.may_be_luck


@each_seed
def test_the_terminal_the_page_json_and_the_server_name_one_policy(seed, tmp_path):
    entrants, make = drawn(seed)
    stored = make(entrants)
    stored.verdict = verdict(summary := summarise(stored))
    write_record(tmp_path, stored)
    opened, console = load_result(tmp_path), Console(width=80, file=io.StringIO())
    show_result(console, opened, full=False, logged=True)
    document, chosen = opened.to_dict(), summary.answer.chosen
    named = [
        re.search(r"^Run +(.*)", console.file.getvalue(), re.MULTILINE)[1],
        re.sub("<.*?>", "", re.search(r"<dt>Run</dt>(.*)", render(page(summary)))[1]),
        document["answer"]["run"],
    ]
    assert {html.unescape(each).partition(", on ")[0] for each in named} == {
        chosen.label if chosen else "Nothing"
    }
    assert document["verdict"]["policy"] == (chosen and chosen.info.spec)
    assert sorted(document["ranking"]) == sorted(each.spec for each in entrants)
    assert not re.search(r"\b(None|inf|nan)\b(?! of)", str(list(document["answer"].values())))
    if chosen:
        assert measured(tmp_path).spec == document["verdict"]["policy"]
    else:
        with pytest.raises(InputError, match="names nothing to serve"):
            measured(tmp_path)

    failing = {each.info.spec.partition(":")[0] for each in summary.contenders if each.failures}
    advised = re.findall(r"as (\S+) does", str([document["advice"], document["next_steps"]]))
    advised += re.findall(r"ll back to ([\w-]+)", document.get("rollback", ""))
    passing = {each.info.spec.partition(":")[0] for each in summary.contenders if not each.failures}
    assert not set(advised) & (failing - passing)
