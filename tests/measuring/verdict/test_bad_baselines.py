"""The answer where the baseline is bad, and the commands that are printed with it."""

import shlex

import pytest

from harness.measuring.display.outline import page
from harness.measuring.verdict.answer import fields
from harness.measuring.verdict.summary import summarise
from harness.report.page import Place
from harness.scheduling.limits import read_limits
from harness.serving.measured import measured
from harness.tools.tune.record import TUNING, Served, Sizing, Tuning
from harness.tools.tune.report import choice
from tests.scheduling.policies.test_continuous import calls
from tests.support import ARTICLE, result
from tests.tools.sweep.conftest import calibrated  # noqa: F401

simulating = pytest.mark.usefixtures("calibrated")


@simulating
@pytest.mark.parametrize("others", ["buckets single adaptive", "single buckets adaptive"])
def test_the_best_replaces_a_baseline_that_loses_requests_whatever_the_order(cli, tmp_path, others):
    policies = [word for spec in ["fixed", *others.split()] for word in ("--policy", spec)]
    flags = ["--trace", "bursts", "--deadline-ms", 1500, *policies, "--out", "r", "--json"]
    found = cli("simulate", *flags).json
    assert (found["verdict"]["decision"], found["verdict"]["policy"]) == ("adopt", "adaptive")
    assert found["ranking"][::3] == ["adaptive", "fixed"]
    assert measured(tmp_path / "r").spec == "adaptive"


def test_two_rounds_do_not_stay_with_a_baseline_that_loses_nearly_everything():
    specs, arrivals = ["fixed", "single", "buckets", "adaptive"], [(4 * n, 12) for n in range(320)]
    summary = summarise(result(specs, arrivals, [[1, 1.1]] * 4, conditions={"drain_ms": 50}))
    assert summary.contenders[0].lost > 0.8 and summary.answer.chosen.lost == 0
    table = page(summary).at(Place.SUMMARY)[0]
    assert (table.headers[-1], table.rows[-1][0]) == ("lost", "fixed")
    assert "Under fixed, the share of requests lost is 8" in fields(summary).why


def tuned(served_ms=None, predicted_ms=20.0, rounds=(1,)):
    limits = read_limits("short:p95=40")
    stored = result(["single", "adaptive"], ARTICLE, [rounds, rounds], "tune", limits=limits)
    served = served_ms and Served(
        server_cpus=[0], client_cpus=[1], own_rate_per_s=23, held_own_rate=served_ms <= 40,
        latency_ms=[served_ms], edge_per_s=12, offers=[], disturbed=False,
    )  # fmt: skip
    sizing = Sizing(
        policy=1, rate_per_s=10, target_rate_per_s=None, replicas=None,
        predicted_ms=[predicted_ms], front_rss_mb=90, served=served,
    )  # fmt: skip
    TUNING.put(stored, Tuning(searched_requests=64, candidates=[], sizing=sizing))
    return summarise(stored)


def test_an_inconclusive_tune_chooses_sizes_and_serves_the_policy_that_passes():
    summary = tuned()
    assert summary.answer.decision == "inconclusive" and summary.contenders[0].failures
    assert summary.answer.policy == choice(summary)["spec"] == "adaptive"
    assert choice(summary)["headroom"][0]["predicted_ms"] == 20
    assert fields(summary).next.startswith("batch-budget serve --from")


@pytest.mark.parametrize("replica", [{"served_ms": 1418.0}, {"predicted_ms": 1418.0}])
def test_tune_says_no_limit_holds_that_the_whole_replica_misses(replica):
    told = fields(tuned(**replica))
    assert "short p95 is 1,418 ms, over the limit of 40 ms" in told.why
    assert "within the limit" not in " ".join(told)
    assert told.next.startswith("Give each replica of adaptive at most 10")
    rounds = (1, 1.01, 0.99, 1, 1.01)
    moods = [page(tuned(**each, rounds=rounds)).mood for each in ({}, replica)]
    assert moods == ["settled", "open"]


def test_a_cost_is_given_to_the_policy_that_pays_it():
    played = calls((0, 300, 150, "ingest"), *[(50 + 40 * n, 1, 150, "query") for n in range(110)])
    told = fields(
        summarise(result(["single", "continuous:priority=query"], played, [[1, 1.01, 1]] * 2))
    )
    assert told.run.startswith("continuous") and "Under single, the query p95" in told.why
    assert (
        told.cost.startswith("Under continuous:priority=query, the ingest p")
        and "single" not in told.cost
    )


@simulating
@pytest.mark.parametrize(("limit_ms", "is_hopeless"), [(1, True), (100, False)])
def test_the_bound_is_in_the_answer_only_where_a_limit_is_below_it(cli, limit_ms, is_hopeless):
    ran = cli("simulate", "--trace", "t.jsonl", "--policy", "fixed", "--slo", f"p95={limit_ms}")
    assert ran.status == 1 and ("the floor is" in " ".join(ran.out.split())) == is_hopeless
    assert ("For fixed, cut the padding" in " ".join(ran.out.split())) != is_hopeless


def test_long_settings_are_given_once_unless_they_tell_two_policies_apart():
    long = "buckets:max_batch=4,max_wait_ms=2"
    alone, twins = (
        fields(summarise(result([first, long], ARTICLE, [[3] * 3, [1] * 3])))
        for first in ("single", "buckets")
    )
    assert alone.run.startswith(long) and alone.why.startswith("Under buckets, ")
    assert twins.why.startswith(f"Under {long}, ")


@pytest.fixture
def parsed(cli, monkeypatch):
    """The command and the checked options that the parser makes of a printed command."""

    def parse(printed):
        seen = []

        def stop(command, _folder, given, *_):
            seen.extend([command.__name__, given])
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("harness.measuring.commands.command.Command._into", stop)
            ran = cli(*shlex.split(printed)[1:])
        assert seen, ran.err
        return seen

    return parse


SHARED = "--trace t.jsonl --slo p95=900 --workers 2 --max-queue=99 --deadline-ms 5000"
JUDGED = f"{SHARED} --objective p50 --min-gain 0.1 --seed 7"


@simulating
@pytest.mark.parametrize(
    ("typed", "kind", "changed"),
    [
        (f"simulate {JUDGED} --load 0.5 --policy buckets --policy single", "run", {}),
        (f"run {JUDGED} --repeats 1 --policy single --policy single", "run", {"repeats"}),
        (f"capacity {SHARED} --policy single --repeats 1", "capacity", {"measure"}),
        ("capacity --trace t.jsonl --slo p95=0.01 --policy single --repeats 1", "simulate", {}),
        (
            f"simulate {JUDGED} --policy fixed --policy single --vary load=0.2/0.4",
            "run",
            {"vary", "load"},
        ),
    ],
)
def test_a_printed_command_parses_and_repeats_the_conditions(cli, parsed, typed, kind, changed):
    printed = cli(*typed.split(), "--out", "r", "--force", "--json").json["answer"]["next"]
    (_, before), (command, after) = parsed(f"batch-budget {typed}"), parsed(printed)
    assert command == kind
    assert {name for name in {*before, *after} if before.get(name) != after.get(name)} == {*changed}


@simulating
def test_a_sweep_is_confirmed_with_its_winner_at_a_rate_that_it_tried(cli, parsed):
    flags = "--trace near-capacity --policy longest --policy buckets --policy adaptive --json"
    swept = cli(
        "simulate", *flags.split(), "--vary", "load=0.3/0.9", "--vary", "max_batch=2/8"
    ).json
    winner, printed = swept["verdict"]["policy"], swept["answer"]["next"]
    assert winner.startswith("adaptive")
    assert list(parsed(printed)[1]["policies"]) == ["longest:max_batch=2", winner]
    again = cli("simulate", *shlex.split(printed)[2:], "--repeats", 1, "--json").json
    rate = again["scenarios"][0]["rate_per_s"]
    assert rate == pytest.approx(max(point["rate_per_s"] for point in swept["sweep"]))
    assert "requests a second" in swept["answer"]["why"]
