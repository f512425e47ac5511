"""Results for the reports' tests, played on the virtual clock."""

import random

from msgspec.structs import replace

from harness.measuring.records.result import Plan, PolicyInfo, Provenance, Result, Scenario
from harness.measuring.records.store import write_record
from harness.scheduling.cost import PositionCost, batch_ns
from harness.scheduling.limits import ClassLimits, Limits
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import NS_PER_MS, OVERLONG, Outcome, Request, length_band
from harness.scheduling.specs import settings_of
from harness.scheduling.trial import Conditions, Equality, Memory, Mismatch
from harness.scheduling.virtual import play_virtual
from harness.tools.capacity.record import CAPACITY, Capacity, LoadPoint, PolicyCapacity
from harness.tools.predict.record import PREDICTIONS, Prediction, Replayed
from harness.tools.sweep.points import SWEEP, Sweep
from harness.tools.tune.record import TUNING, Candidate, Tuning

HOSTILE = [
    "<script>window.attacked=1</script>",
    "</script><img src=x onerror=window.attacked=1>",
    '<a href="nowhere.html">x</a><br>&lt;',
    "=1+1",
    "%{x} $a$ {{ 7*7 }}",
    "[red]a|b[/red] *c* `d` _e_ \\|",
    "\x1b[31mred\nline\u202e",
    "![x](nowhere.png) @team #12",
]
LIMITS = Limits(classes={"short": ClassLimits(p95_ms=150), "long": ClassLimits(p95_ms=400)})
LENGTHS = (8, 162, 14, 70, 8, 162, 14, 70)


def make_result(
    specs=("single", "longest", "buckets"),
    *,
    size=32,
    rounds=3,
    slowdown=1.0,
    noise=0.02,
    names=None,
    limits=None,
    loads=(1.0,),
    kind="run",
    basis="measured",
    **conditions,
):
    """Bursts of eight, 400 ms apart. `names` serve in turn as classes, and as the first IDs."""
    conditions = Conditions(**conditions)
    policies = [load_policy(spec) for spec in specs]
    draw = random.Random(f"{slowdown} {noise}")
    scenarios, trials = [], []
    for number, load in enumerate(loads):
        requests = [
            Request(
                id=names[i] if names and i < len(names) else f"r{i}",
                length=LENGTHS[i % 8],
                arrival_ns=round((i // 8 * 400 + i % 8) * NS_PER_MS / load),
                class_name=names[i % len(names)] if names else length_band(LENGTHS[i % 8]),
                index=i,
            )
            for i in range(size)
        ]
        columns = ("id", "length", "arrival_ns", "class_name")
        scenarios.append(
            Scenario(
                name=f"load {load:g}",
                trace="bursts",
                trace_digest="a" * 64,
                inputs_digest="b" * 64,
                load=load,
                **{
                    column: [getattr(request, column) for request in requests] for column in columns
                },
            )
        )
        for round_ in range(rounds):
            for place, policy in enumerate(policies):
                factor = slowdown * draw.lognormvariate(0, noise)

                def timing(job, _idle_ns, factor=factor):
                    return round(factor * batch_ns(PositionCost(), job.lengths, job.layout)), 0

                trial = play_virtual(
                    Timetable(requests, 256), policy, specs[place], conditions, timing
                )
                trial.scenario, trial.policy, trial.round = number, place, round_
                if basis == "measured":
                    trial.memory = Memory(180, 200, 2, [10.0, 900.0], [190.0, 200.0])
                    trial.equality = Equality(
                        passed=True, compared=size, max_abs_diff=0.0, min_cosine=1.0, tolerance=1e-5
                    )
                trials.append(trial)
    infos = tuple(
        PolicyInfo(
            spec=spec,
            label=spec,
            settings=settings_of(policy),
            max_batch=policy.max_batch,
            max_wait_ms=policy.max_wait_ms,
            source_sha256="c" * 64,
        )
        for spec, policy in zip(specs, policies, strict=True)
    )
    provenance = Provenance(
        created="2026-01-02T03:04:05+00:00",
        manifest={"name": "minilm", "max_length": 256},
        manifest_digest="d" * 64,
        versions={"onnxruntime": "1.22.0"},
        cpu="Test CPU",
        cpu_features=["avx2"],
        cpus=2,
        system="Linux x86_64",
    )
    return Result(
        kind=kind,
        basis=basis,
        finished=True,
        command=["batch-budget", kind, "--trace", "my bursts.jsonl", "--out", "old", "--force"],
        provenance=provenance,
        plan=Plan(policies=infos, conditions=conditions, repeats=rounds, limits=limits),
        scenarios=scenarios,
        trials=trials,
    )


def hostile_result():
    """Users' text wherever a result can hold it."""
    limits = Limits(classes={name: ClassLimits(p95_ms=900) for name in HOSTILE})
    result = make_result(names=HOSTILE, limits=limits, loads=(1.0, 2.0))
    policies = [
        replace(info, spec=name, label=name)
        for info, name in zip(result.plan.policies, HOSTILE, strict=False)
    ]
    result.plan = replace(result.plan, policies=tuple(policies))
    result.scenarios = [
        replace(s, name=HOSTILE[n], trace=HOSTILE[1]) for n, s in enumerate(result.scenarios)
    ]
    result.provenance = replace(
        result.provenance, cpu=HOSTILE[0], versions={HOSTILE[1]: HOSTILE[2]}
    )
    result.command += ["```", *HOSTILE]
    return result


def overloaded_result():
    """`fixed` cannot keep up, so that some requests are rejected and others left unfinished."""
    return make_result(
        ("single", "fixed"), size=64, loads=(4.0,), limits=LIMITS, max_queue=24, drain_ms=200
    )


def refused_result(**options):
    """The manifest refuses every request, so none is counted and no vector is made."""
    result = make_result(("single",), rounds=1, size=8, **options)
    (trial,) = result.trials
    trial.outcome, trial.reason = [Outcome.REJECTED] * 8, [OVERLONG] * 8
    trial.batches, trial.batch, trial.dispatch_ns = [], [None] * 8, [None] * 8
    trial.equality = replace(trial.equality, compared=0, max_abs_diff=None, min_cosine=None)
    return result


def server_result():
    result = make_result(("single",))
    for trial in result.trials:
        trial.batches = trial.memory = None
        trial.batch = trial.dispatch_ns = [None] * len(trial.outcome)
    return result


def capacity_result(rate=40.0):
    def point(basis, rate_per_s, p95_ms):
        return LoadPoint(
            basis=basis,
            load=rate_per_s / 20,
            rate_per_s=rate_per_s,
            passed=rate_per_s <= rate,
            p50_ms=20,
            p95_ms=p95_ms,
            class_p95_ms={"short": p95_ms},
            error_share=0,
        )

    points = [
        point("predicted", rate * share, p95) for share, p95 in ((0.5, 60), (1, 140), (2, None))
    ]
    found = PolicyCapacity(
        policy=0,
        basis="measured",
        load=rate / 20,
        rate_per_s=rate,
        range_per_s=(rate, rate * 1.02),
        workers_needed=3,
        points=[*points, point("measured", rate, 145)],
    )
    result = make_result(("single",), rounds=0, kind="capacity", limits=LIMITS)
    CAPACITY.put(result, Capacity(target_rate_per_s=100, policies=[found]))
    return result


def tuning_result(*specs, **options):
    result = make_result(*specs, kind="tune", limits=LIMITS, **options)
    tried = [
        ("single", 80, 300),
        ("longest", 170, 650),
        ("buckets", 85, 280),
        (HOSTILE[2], 70, 400),
    ]
    candidates = [
        Candidate(
            spec=spec,
            family=spec,
            passed=p95 < 150,
            objective=p95,
            p95_ms=p95,
            busy_ms=busy,
            on_front=p95 < 150,
        )
        for spec, p95, busy in tried
    ]
    TUNING.put(result, Tuning(searched_requests=32, candidates=candidates))
    return result


def sweep_result():
    """Of its three limits, the last is the one that the padded policy misses."""
    specs = [f"{name}:max_batch={size}" for name in ("buckets", "longest") for size in (2, 8)]
    limits = Limits(p50_ms=900, p95_ms=900, classes={"short": ClassLimits(p99_ms=130)})
    result = make_result(
        specs, rounds=1, loads=(0.5, 1.0, 2.0), limits=limits, kind="simulate", basis="predicted"
    )
    sweep = Sweep(
        varied={"load": [0.5, 1.0, 2.0], "max_batch": [2, 8]},
        policies=["buckets", "longest"],
        origins=[0, 0, 1, 1],
        values=[{"max_batch": size} for size in (2, 8, 2, 8)],
    )
    SWEEP.put(result, sweep)
    return result


def wrong_result(size=16):
    """The last request has a wrong vector."""
    result = make_result(("longest",), size=size, rounds=1)
    (trial,) = result.trials
    wrong = [Mismatch(f"r{size - 1}", "different", 0.5)]
    trial.equality = replace(trial.equality, passed=False, failed=1, mismatches=wrong)
    return result


def simulated_result():
    result = make_result(kind="simulate", basis="predicted", workers=2)
    real = Replayed(
        p50_ms=30,
        p95_ms=52,
        p50_range_ms=(28, 33),
        p95_range_ms=(50, None),
        valid_runs=3,
        vectors_equal=True,
    )
    predictions = [
        Prediction(
            policy=n,
            utilisation=0.2,
            p50_ms=30,
            p95_ms=50 + n,
            p95_range_ms=(45, 60),
            replayed=real,
        )
        for n in range(3)
    ]
    PREDICTIONS.put(result, predictions)
    return result


def store(result, folder):
    write_record(folder, result)
    return folder


def relabelled(spec):
    result = make_result(("fixed", "single"), size=8)
    baseline, winner = result.plan.policies
    result.plan = replace(result.plan, policies=(baseline, replace(winner, spec=spec, label=spec)))
    return result
