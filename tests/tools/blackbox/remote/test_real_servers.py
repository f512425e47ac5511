"""Against real llama.cpp and Ollama. docs/benchmarks.md has the commands that run them."""

import os
import re
from pathlib import Path

import pytest

from tests.support import write_rows

pytestmark = pytest.mark.slow
OPENAI = "/v1/embeddings"
ROUNDING = "--tolerance", 0.002


@pytest.fixture(scope="module")
def start():
    from benchmarks.servers import install

    if "SERVERS" not in os.environ or not install.isolated():
        pytest.skip("needs SERVERS, and a network namespace with only loopback")
    folder = Path(os.environ["SERVERS"]).resolve()
    return lambda name, **settings: install.running(name, folder, settings=settings)


@pytest.fixture(scope="module")
def roots(start):
    with start("llama.cpp") as (llama_cpp, _), start("ollama") as (ollama, _):
        yield {"llama.cpp": llama_cpp, "ollama": ollama}


def first_run(ran):
    return ran.json["policies"][0]["runs"][0]


def faults(ran):
    return {each["problem"] for each in ran.json["verifications"][0]["defects"]} - {"rounding"}


each_route = pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama.cpp", "/embeddings"),
        ("llama.cpp", OPENAI),
        ("ollama", "/api/embed"),
        ("ollama", OPENAI),
    ],
)


@each_route
def test_run_and_verify_find_a_traces_vectors_right(roots, cli, tmp_path, name, path):
    rows = [{"arrival_ms": 0, "tokens": tokens, "call": "one"} for tokens in (9, 256, 40)]
    rows += [{"arrival_ms": 10 * n, "tokens": 12 + n} for n in range(9)]
    flags = "--url", roots[name] + path, "--trace", write_rows(tmp_path / "t.jsonl", rows)
    for words in (("run", "--repeats", 1), ("verify", "--budget-s", 6)):
        ran = cli(*words, *flags, *ROUNDING, "--json")
        assert ran.status == 0, ran.err
        assert first_run(ran)["outcomes"]["completed"] == 12
        assert first_run(ran)["equality"]["compared"] == 12 + (words[0] == "verify")  # A last call.
        assert first_run(ran)["equality"]["reference"] == "manifest minilm, one by one"


@pytest.mark.parametrize("path", ["/embeddings", OPENAI])
def test_llama_cpp_passes_under_the_tolerance_that_verify_names(roots, cli, tmp_path, path):
    trace = write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": n} for n in (9, 256)])
    flags = "--trace", trace, "--budget-s", 6, "--json"
    words = "verify", "--url", roots["llama.cpp"] + path, *flags
    ran = cli(*words)
    assert (ran.status, faults(ran)) == (1, set())
    (tolerance,) = set(re.findall(r"--tolerance (\S+) would pass", ran.json["verdict"]["sentence"]))
    again = cli(*words, "--tolerance", tolerance)
    assert again.status == 0, again.err


def test_llama_cpp_reads_a_combining_accent_otherwise(roots, cli):
    ran = cli("verify", "--url", roots["llama.cpp"] + OPENAI, *ROUNDING, "--json")
    assert (ran.status, faults(ran)) == (1, {"different"})
    assert "\u0301" in ran.json["reproducer"]["calls"][0]["texts"][0]


def test_ollama_reads_two_probes_otherwise_and_its_openai_route_truncates(roots, cli):
    read_otherwise = {"different"}
    own = cli("verify", "--url", roots["ollama"] + "/api/embed", "--json")
    assert (own.status, faults(own)) == (1, read_otherwise)
    assert first_run(own)["reasons"]["rejected"]["overlong"] >= 4
    words = "verify", "--url", roots["ollama"] + OPENAI, "--json"
    openai = cli(*words)
    assert "silently_truncated" in faults(openai)
    assert "--allow-truncation" in openai.json["verdict"]["sentence"]
    assert faults(cli(*words, "--allow-truncation")) == read_otherwise


@each_route
def test_each_server_agrees_with_itself(roots, cli, name, path):
    flags = "--manifest", "none", "--model", "minilm", *ROUNDING
    flags += ("--allow-truncation",) * (name == "ollama")
    ran = cli("verify", "--url", roots[name] + path, *flags)
    assert ran.status == 0, ran.out + ran.err


def test_ollamas_wrong_model_and_old_route_get_advice(roots, cli):
    unknown = cli("verify", "--url", roots["ollama"] + "/api/embed", "--model", "other")
    assert (unknown.status, "ollama list" in unknown.err) == (2, True)
    old = cli("verify", "--url", roots["ollama"] + "/api/embeddings")
    assert (old.status, "/api/embed for Ollama" in old.err) == (2, True)


@pytest.mark.parametrize("path", ["/api/embed", OPENAI])
def test_ollamas_full_queue_is_a_rejection(start, cli, tmp_path, path):
    """Its queue holds the calls that wait for the model to load, so the model must be unloaded."""
    rows = [{"arrival_ms": 0, "tokens": 5}] + [{"arrival_ms": 3000, "tokens": 5}] * 50
    trace = write_rows(tmp_path / "t.jsonl", rows)
    with start("ollama", OLLAMA_MAX_QUEUE="1", OLLAMA_KEEP_ALIVE="0") as (root, _):
        ran = cli(
            "run", "--url", root + path, "--trace", trace, "--repeats", 1, *ROUNDING, "--json"
        )
    assert set(first_run(ran)["reasons"]) == {"rejected"}
    assert set(first_run(ran)["reasons"]["rejected"]) == {"queue_full"}
