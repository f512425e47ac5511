"""Seeded simulations on the sample cost model, which are the same on every machine.

The article's policies and the servers' presets follow fixed rules. The others may be retuned, so
their figures are in files of their own.
"""

import pytest

import harness
from tests.contract.command import SAMPLES
from tests.contract.expected import check

FAMILIES = {
    "article": ["single", "fixed", "longest", "buckets"],
    "presets": ["tei", "infinity", "triton", "ray-serve"],
    "token-budget": ["token-budget"],
    "tunable": ["packed", "adaptive", "continuous"],
}
CONDITIONS = {
    "bursts": "--trace bursts --load 0.3 --repeats 2 --seed 3",
    "ingestion": "--trace ingestion --workers 2 --repeats 1 --seed 4",
    "overload": "--trace article --load 3 --max-queue 12 --deadline-ms 400 --repeats 1 --slo slo",
}
COUNTS = "round batches occupied_positions pauses busy_ms elapsed_ms errors"
ARRIVALS = [
    *({"arrival_ms": 0, "tokens": 120 + 20 * n, "call": "bulk"} for n in range(6)),
    *((3 + 7 * n, (7, 162, 12, 82, 7)[n % 5]) for n in range(10)),
    {"arrival_ms": 80, "tokens": 30, "deadline_ms": 2},
    {"arrival_ms": 81, "tokens": 30, "cancel_ms": 2},
    *((900 + n, 9) for n in range(10)),
]

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def predict(cli, cost_model, tmp_path):
    (tmp_path / "slo").write_text("[classes.short]\np95_ms = 400\n")

    def predict(words, policies):
        named = [f"--policy={policy}" for policy in policies]
        out = ["--out", "out", "--force", "--json"]
        return cli(*words.split(), *named, "--cost-model", cost_model, *out).json

    return predict


def row(run):
    figures = {key: run[key] for key in COUNTS.split()}
    latency = {key: run["latency_ms"][key] for key in ("p50", "p95", "max")}
    return figures | latency | {"completed_p95": run["completed_only_latency_ms"]["p95"]}


def runs(document):
    return [
        {"policy": policy["label"], "passed": policy["passed"]} | row(run)
        for policy in document["policies"]
        for run in policy["runs"]
    ]


@each_family
def test_simulate(predict, family):
    found = {}
    for name, flags in CONDITIONS.items():
        document = predict(f"simulate {flags}", FAMILIES[family])
        found[name] = {
            "scenarios": document["scenarios"],
            "runs": runs(document),
            "predictions": document["predictions"],
            "bound": {key: document["bound"][key] for key in ("p50_ms", "p95_ms")},
        }
    check(f"simulate/{family}", found)


@pytest.mark.parametrize(
    ("family", "policies", "flags"),
    [
        ("article", ["longest", "buckets"], "--vary max_batch=2/8 --vary load=0.2/1"),
        ("tunable", ["adaptive", "continuous"], "--vary max_tokens=128/512 --vary workers=1/2"),
    ],
)
def test_sweep(predict, family, policies, flags):
    document = predict(f"simulate --trace article --seed 5 {flags}", policies)
    points = [
        {"spec": point["spec"], "values": point["values"]} | row(run)
        for point in document["sweep"]
        for run in point["runs"]
    ]
    check(f"sweep/{family}", {"points": points, "crossovers": document.get("crossovers")})


@pytest.mark.parametrize(
    ("family", "policies"), [("article", ["single", "buckets"]), ("tunable", ["adaptive"])]
)
def test_capacity(predict, family, policies):
    document = predict("capacity --trace low-load --slo slo --target-rate 500", policies)
    check(f"capacity/{family}", document["capacity"])


def test_python_simulates_what_the_command_does(predict, cost_model, tmp_path):
    limits = SAMPLES / "limits-1.toml"
    document = predict(f"simulate --trace article --seed 2 --slo {limits}", ["single", "buckets"])
    result = harness.simulate(
        trace="article",
        policies=["single", "buckets"],
        seed=2,
        slo=limits,
        cost_model=cost_model,
        out=tmp_path / "python",
    )
    assert result.to_dict()["policies"] == document["policies"]
    check("simulate/limits", document["plan"]["limits"])


@each_family
def test_play(family):
    found = {}
    for policy in FAMILIES[family]:
        played = harness.play(policy, ARRIVALS)
        batches = [
            {"requests": " ".join(request.id for request in batch.requests)}
            | {key: getattr(batch, key) for key in ("start_ms", "end_ms", "layout", "width")}
            for batch in played.batches
        ]
        lost = {name: how for name, how in played.outcomes.items() if how != "completed"}
        found[policy] = {"batches": batches, "not_completed": sorted(lost.items())}
    check(f"play/{family}", found)
