"""Scripts, trials and results on the virtual clock, with no model."""

import json

from msgspec.structs import replace

from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import Plan, Result, Scenario
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.runner import LocalRunner
from harness.model.cost import ReplicaCost, cost_key, open_cost_model
from harness.model.model import load_manifest
from harness.scheduling.cost import PositionCost
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import Request, bulk_places, length_band
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import exact_timing, play_virtual
from tests.conftest import ROOT

MS = 1_000_000
SAMPLES = ROOT / "tests" / "samples"
SHORT_FIRST = f"{ROOT}/examples/short_first.py:ShortFirst"
COST = PositionCost(call_ns=1 * MS, position_ns=MS // 10)
REPLICA = ReplicaCost(
    call_ns=MS,
    text_ns=MS / 10,
    token_ns=2000,
    front_rss_mb=110,
    other_core=1.05,
    same_core=1.6,
    same_cpu=1.05,
)
ARTICLE = [(400 * (n // 8) + n % 8, (7, 162, 12, 82)[n % 4]) for n in range(64)]


def script(arrivals, deadlines=None, cancels=None, refusals=None):
    """`arrivals` holds (ms, length); `deadlines` and `cancels` map an index to ms after that."""
    deadlines, cancels = deadlines or {}, cancels or {}
    requests = [
        Request(
            f"r{index}",
            length,
            round(at * MS),
            length_band(length),
            round((at + deadlines[index]) * MS) if index in deadlines else None,
            5 * length,
            index,
        )
        for index, (at, length) in enumerate(arrivals)
    ]
    cancellations = [
        (round((arrivals[i][0] + after) * MS), f"r{i}") for i, after in cancels.items()
    ]
    return Timetable(requests, 256, refusals or {}, sorted(cancellations), layers=6)


def play(policy, arrivals, cost=COST, **conditions):
    played = arrivals if isinstance(arrivals, Timetable) else script(arrivals)
    loaded = load_policy(policy) if isinstance(policy, str) else policy
    return play_virtual(played, loaded, "under-test", Conditions(**conditions), exact_timing(cost))


def members(trial):
    return [batch.members for batch in trial.batches]


def scenario(played, name="trace", role="load"):
    requests = played.requests
    return Scenario(
        name=name,
        role=role,
        trace="trace",
        trace_digest="t" * 64,
        inputs_digest="i" * 64,
        id=[r.id for r in requests],
        class_name=[r.class_name for r in requests],
        length=[r.length for r in requests],
        arrival_ns=[r.arrival_ns for r in requests],
        bulk=bulk_places(requests),
        calls={},
    )


def result(specs, arrivals, speeds=None, kind="run", conditions=None, **plan):
    """`speeds[policy][round]` scales that trial's costs."""
    played = arrivals if isinstance(arrivals, Timetable) else script(arrivals)
    manifest, conditions = load_manifest("minilm"), conditions or {}
    speeds = speeds or [[1.0] * 3] * len(specs)
    trials = []
    for number, spec in enumerate(specs):
        for round_, speed in enumerate(speeds[number]):
            cost = PositionCost(COST.call_ns * speed, COST.position_ns * speed)
            trial = play(spec, played, cost, **conditions)
            trial.policy, trial.round = number, round_
            trials.append(trial)
    policies = LocalRunner(ContenderResolver(manifest, 1, find_cost=lambda engine: None)).describe(
        specs
    )
    return Result(
        kind=kind,
        basis="measured",
        finished=True,
        command=["batch-budget", kind],
        provenance=provenance(manifest),
        plan=Plan(policies=policies, conditions=Conditions(**conditions), **plan),
        scenarios=[scenario(played)],
        trials=trials,
    )


def cost_model(manifest="minilm", threads=1):
    """The sample cost model, as if it had been made on this machine."""
    model = open_cost_model(SAMPLES / "cost-model-1.json")
    return replace(
        model, key=cost_key(ContenderResolver(manifest, threads).engine()), replica=REPLICA
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
