import io
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from harness.system.errors import InputError
from harness.tools.generation.records import GenerationResult, ServerSettings
from harness.tools.generation.report import show_generation
from harness.tools.generation.sweep import plan_servers, sweep
from harness.tools.generation.traffic import plan_traffic

SAMPLES = Path(__file__).parents[2] / "samples"
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2024-01-02 10:00:00.0000000,100,3\r\n"
    "2024-01-02 10:00:01.0000000,900,0\r\n"
    "2024-01-02 10:00:04.0000000,50,7\r\n"
)


def shown(result, full=True):
    console = Console(file=io.StringIO(), width=120, markup=False)
    show_generation(console, result, full=full)
    return console.file.getvalue()


def load(path):
    return msgspec.json.decode(path.read_bytes(), type=GenerationResult)


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    return str(tmp_path / name)


def test_with_no_flags_the_study_is_shown_beside_its_figures_and_stored(cli, tmp_path):
    ran = cli("generation", "simulate")
    assert "3,789–4,527" in ran.out and "--as-published" in ran.out
    assert " (simulated)\nWhy " in ran.out and max(map(len, ran.out.splitlines())) <= 80
    [path] = tmp_path.glob("runs/*/result.json")
    assert path.parent.name in ran.err
    assert shown(load(path), full=False).split() == ran.out.split()
    assert path.with_name("report.html").is_file()


def test_the_servers_that_are_drawn_are_those_that_the_verdict_compares():
    result = sweep(plan_servers(ServerSettings()), plan_traffic(rates=[1.5, 0.2], seeds=[101]))
    drawn = [(each.policy, each.max_batch, each.rate) for each in result.timelines]
    assert drawn == [("static", 32, 1.5), ("continuous", 32, 1.5)]
    verdict = shown(result).splitlines()[-4]
    assert "static 32" in verdict and "static 8" not in verdict
    assert result.versions["batch-budget"]


def test_json_has_a_row_for_each_combination(cli, tmp_path):
    flags = ["--rate", 1, "--rate", 2, "--seed", 7, "--max-batch", 4, "--max-num-seqs", 6]
    document = cli("generation", "simulate", *flags, "--out", "r", "--json").json
    assert (document["format"], document["basis"]) == (1, "predicted")
    servers = [("sequential", 1), *((p, b) for p in ("static", "continuous") for b in (4, 6))]
    assert [(r["policy"], r["max_batch"], r["rate"], r["seed"]) for r in document["rows"]] == [
        (*server, rate, 7) for rate in (1, 2) for server in servers
    ]
    assert load(tmp_path / "r/result.json").settings == ServerSettings()
    again = cli("generation", "simulate", "--out", "r")
    assert again.status == 2 and "--force" in again.err


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("generation-1.json", "continuous 4 holds a TTFT p95 of 5.0 s up to"),
        ("generation-1-steps.json", "6 steps one by one, 5 in static batches and 3 in continuous"),
    ],
)
def test_a_stored_result_of_format_1_still_opens(name, answer):
    assert answer in shown(load(SAMPLES / name))


def test_a_trace_gives_its_own_times_and_lengths_and_a_rate_stretches_it(tmp_path):
    traffic = plan_traffic(written(tmp_path, "t.csv", AZURE))
    assert traffic.rates == (0.5,)
    [offer] = traffic.offers(2)
    assert [(job.arrival_ns / 1e9, job.prompt_tokens, job.output_tokens) for job in offer.jobs] == [
        (0, 100, 3),
        (0.25, 900, 1),
        (1, 50, 7),
    ]


def test_a_trace_that_comes_all_at_once_runs_but_has_no_rate_to_vary(tmp_path):
    path = written(tmp_path, "t.csv", AZURE)
    servers, traffic = plan_servers(ServerSettings()), plan_traffic(path, requests=1)
    assert "With all requests at once" in shown(sweep(servers, traffic))
    with pytest.raises(InputError, match="--rate"):
        plan_traffic(path, rates=[1], requests=1)
    with pytest.raises(InputError, match="--ttft-limit-ms"):
        sweep(servers, traffic, 100)


def test_a_trace_without_output_lengths_is_refused(tmp_path):
    path = written(tmp_path, "t.jsonl", '{"id": "q1", "arrival_ms": 0, "tokens": 5}\n')
    with pytest.raises(InputError, match=r"t\.jsonl: request q1 .* output_tokens"):
        plan_traffic(path)


def test_when_every_prompt_is_rejected_the_report_says_why():
    settings = ServerSettings(
        max_num_batched_tokens=8, enable_chunked_prefill=False, long_above=100
    )
    text = shown(sweep(plan_servers(settings), plan_traffic(requests=5, prompts="9"), 100))
    assert "can never fit" in text and "Run       Nothing" in text


def test_a_lognormal_has_the_median_that_was_asked_for():
    traffic = plan_traffic(seeds=[1], requests=2001, outputs="lognormal:median=145,sigma=0.6")
    outputs = sorted(job.output_tokens for job in traffic.offers(1)[0].jobs)
    assert outputs[1000] == pytest.approx(145, rel=0.05)


@pytest.mark.parametrize(
    ("name", "requests"),
    [("AzureLLMInferenceTrace_conv.csv", 19_366), ("mooncake_conversation_2000.jsonl", 2000)],
)
def test_a_whole_public_trace_is_delivered(shared, name, requests):
    traffic = plan_traffic(str(shared(f"data/{name}")))
    settings = ServerSettings(prompt_token_ms=0.02, max_num_batched_tokens=2048)
    tokens = sum(job.output_tokens for job in traffic.offers(*traffic.rates)[0].jobs)
    for row in sweep(plan_servers(settings, ["static", "continuous"], [32]), traffic).rows:
        assert (row.outcomes["completed"], row.useful_tokens) == (requests, tokens)
