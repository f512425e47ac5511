"""The token generation simulator, which gives the same figures on every machine."""

from pathlib import Path

from tests.contract.expected import check

SETTINGS = [
    "--seed 2 --as-published",
    "--long-above 150 --outputs lognormal:median=145,sigma=0.6",
    "--timeout-ms 9000 --retries 1 --backoff-ms 100",
    "--timeout-ms 9000 --abort-on-timeout --window-ms 20",
    "--prompts 700 --prompt-token-ms 0.05 --max-num-batched-tokens 512",
]


def rows(document):
    counts = "policy pools steps attempts duration_ms useful_tokens padding_share abandoned_share"
    return [
        {key: row[key] for key in counts.split()}
        | {f"p95_{key}": row[key]["p95"] for key in ("ttft_ms", "tpot_ms", "latency_ms")}
        for row in document["rows"]
        if row["policy"] != "sequential"
    ]


def test_the_tutorials_outputs_take_545_380_and_200_steps(cli, tmp_path):
    ran = cli(
        "generation", "steps", "--outputs", "20,200,30,25,180,40,15,35", "--slots", 4, "--json"
    )
    assert ran.json["steps"] == {"sequential": 545, "static": 380, "continuous": 200}
    assert (ran.json["format"], ran.json["basis"]) == (1, "predicted")
    assert not list(tmp_path.iterdir())
    check("generation/steps", ran.json, unpinned=["command", "versions"])


def test_a_seed_gives_the_released_figures(cli):
    flags = "--requests 40 --rate 1 --seed 1 --max-batch 4 --ttft-limit-ms 5000 --json"
    document = cli("generation", "simulate", *flags.split()).json
    unpinned = ["command", "versions", "result", "report", "seats"]
    check("generation/simulate", document, unpinned)


def test_each_setting_gives_the_released_figures(cli):
    def simulate(*flags):
        common = ["--rate", 1.5, "--max-batch", 4, "--out", "out", "--force", "--json"]
        return rows(cli("generation", "simulate", *flags, *common).json)

    found = {flags: simulate("--requests", 40, "--seed", 1, *flags.split()) for flags in SETTINGS}
    found["--trace"] = simulate("--trace", Path(__file__).with_name("logs") / "azure.csv")
    check("generation/settings", found)
