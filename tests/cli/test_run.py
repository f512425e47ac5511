"""`run`, with real workers. Nothing here depends on how fast the machine is."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

import harness
from harness.model.model import load_manifest
from harness.model.tokenizer import Tokenizer
from tests.conftest import ROOT
from tests.support import write_rows

ONCE = ("run", "--trace", "t.jsonl", "--repeats", "1", "--json")
SECRETS = [f"Zanzibar quokka {word} confidential" for word in ("merger", "lawsuit", "payroll")]


@pytest.fixture(autouse=True)
def trace(tmp_path, quick_model):
    rows = [{"id": f"q{n}", "arrival_ms": 20 * n, "text": text} for n, text in enumerate(SECRETS)]
    return write_rows(tmp_path / "t.jsonl", rows)


def first_run(ran, policy=0):
    return ran.json["policies"][policy]["runs"][0]


def test_a_users_policy_runs_and_the_result_holds_no_text_or_token(cli, tmp_path):
    source = (ROOT / "examples/powers_of_two.py").read_text()
    (tmp_path / "mine.py").write_text(source + "\nprint('chatter')\n")
    spec = "mine.py:PowersOfTwo:max_batch=4"
    (tmp_path / "minilm").unlink()
    ran = cli(*ONCE, "--policy", "single", "--policy", spec, "--out", "out", apart=True)
    assert ran.status == 0
    assert (ran.json["format"], ran.json["basis"]) == (1, "measured")
    assert [policy["policy"] for policy in ran.json["policies"]] == ["single", spec]
    run = first_run(ran, 1)
    assert run["outcomes"] == {
        "completed": 3,
        "rejected": 0,
        "cancelled": 0,
        "expired": 0,
        "failed": 0,
        "unfinished": 0,
    }
    assert (run["equality"]["passed"], run["equality"]["compared"]) == (True, 3)
    assert run["peak_rss_mb"] >= run["resting_rss_mb"] - 5 > 50
    assert run["latency_ms"]["max"] > run["queue_age_ms"]["max"] > 0
    assert "trials to run: about" in ran.err
    last = [line[10:] for line in ran.err.splitlines()[-5:]]
    assert last == list(ran.json["answer"].values()) and last[1] in ran.json["verdict"]["sentence"]

    stored = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    ids = Tokenizer(load_manifest("minilm")).encode(SECRETS)[0].ids.tolist()
    assert "quokka" not in (stored + ran.out + ran.err).lower()
    assert f"{ids[1]},{ids[2]}" not in stored.replace(" ", "")
    assert cli(*ONCE, "--out", "out").status == 2


def test_each_request_gets_its_own_outcome(cli, tmp_path):
    rows = [
        {"arrival_ms": 0, "tokens": 256, "cancel_ms": 0.2},
        {"arrival_ms": 0, "tokens": 256, "deadline_ms": 0.1},
        {"arrival_ms": 0, "tokens": 5000},
        {"arrival_ms": 0, "text": "lone \ud800"},
        {"arrival_ms": 0, "text": ""},
    ]
    write_rows(tmp_path / "t.jsonl", rows)
    ran = cli(*ONCE, "--policy", "single")
    run = first_run(ran)
    assert ran.status == 0
    assert run["outcomes"] == {
        "completed": 1,
        "rejected": 2,
        "cancelled": 1,
        "expired": 1,
        "failed": 0,
        "unfinished": 0,
    }
    assert run["reasons"]["rejected"] == {"overlong": 1, "not_text": 1}
    assert (run["latency_ms"]["n"], run["latency_ms"]["max"], run["equality"]["compared"]) == (
        2,
        None,
        1,
    )


def test_workers_that_raise_die_and_stall_are_replaced(cli, tmp_path):
    write_rows(tmp_path / "t.jsonl", [{"arrival_ms": 0, "tokens": 9}] * 5)
    faults = [word for kind in ("raise", "die", "stall") for word in ("--fault", f"{kind}@0")]
    run = first_run(cli(*ONCE, "--policy", "single", *faults, "--batch-timeout-ms", "1500"))
    assert run["reasons"] == {"failed": {"worker_raised": 1, "worker_died": 1, "worker_stalled": 1}}
    assert (run["outcomes"]["completed"], run["restarts"], run["equality"]["passed"]) == (
        2,
        2,
        True,
    )


def test_a_stall_for_ever_ends_with_the_drain_and_fails_the_limits(cli):
    slo = ROOT / "examples/slo.toml"
    ran = cli(*ONCE, "--policy", "single", "--fault", "stall@0", "--drain-ms", "300", "--slo", slo)
    run = first_run(ran)
    assert (ran.status, ran.json["verdict"]["decision"]) == (1, "none_passes")
    assert run["outcomes"]["unfinished"] == 3
    assert max(run["queue"]["oldest_age_ms"]) >= 300


def test_more_threads_than_cpus_make_a_trial_invalid_but_no_failure(cli):
    ran = cli(*ONCE, "--policy", "single", "--workers", "2", "--threads", psutil.cpu_count())
    assert (ran.status, first_run(ran)["valid"]) == (0, False)
    assert "CPUs really available" in ran.err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_process_and_can_be_resumed(cli, tmp_path, how):
    words = ["run", "--trace", "t.jsonl", "--policy", "single", "--repeats", "3", "--out", "out"]
    process = subprocess.Popen([sys.executable, "-m", "harness", *words], cwd=tmp_path)
    stored, children = tmp_path / "out/result.json", []
    while len(children) < 2:
        assert process.poll() is None
        time.sleep(0.02)
        if stored.exists() and json.loads(stored.read_text())["trials"]:
            children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    assert process.wait(30) == (130 if how == signal.SIGINT else -signal.SIGKILL)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    kept = json.loads(stored.read_text())["trials"]
    ran = cli("run", "--resume", "--out", "out", "--json")
    assert (ran.status, len(ran.json["policies"][0]["runs"])) == (0, 3)
    assert json.loads(stored.read_text())["trials"][: len(kept)] == kept


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--policy", "nope"), "unknown policy"),
        (("--policy", "bad.py:Bad"), "policy bad.py:Bad: lane() raised KeyError"),
        (("--policy", "fixed:width=4"), "width of 4"),
        (("--policy", "packed", "--manifest", "minilm-int8"), "quantised"),
        (("--trace", "twice.jsonl"), "line 2"),
        (("--trace", "tiny.jsonl"), "the empty text has 2"),
        (("--manifest", "bad.py"), "bad.py, line 1"),
        (("--load", "nan"), "--load"),
        (("--repeats", "0"), "--repeats 0"),
        (("--fault", "explode@1"), "--fault explode@1"),
        (("--resume",), "--resume needs --out"),
    ],
)
def test_bad_input_is_a_clear_error_and_stores_nothing(cli, tmp_path, words, message):
    source = "from harness import Policy\nclass Bad(Policy):\n    def lane(self, r): return {}[1]"
    (tmp_path / "bad.py").write_text(source)
    write_rows(tmp_path / "twice.jsonl", [{"id": "a", "arrival_ms": 0, "tokens": 5}] * 2)
    write_rows(tmp_path / "tiny.jsonl", [{"arrival_ms": 0, "tokens": 1}])
    usual = {"--trace": "t.jsonl", "--repeats": "1"}
    others = [word for pair in usual.items() if pair[0] not in words for word in pair]
    ran = cli("run", "--json", *others, *words)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err
    assert not (tmp_path / "runs").exists()


def test_a_wrong_digest_or_no_model_is_the_environments_failure(cli, tmp_path):
    (tmp_path / "minilm").unlink()
    good = load_manifest("minilm").model.sha256
    text = (ROOT / "manifests/minilm.toml").read_text()
    (tmp_path / "m.toml").write_text(text.replace(good, "0" * 64))
    ran = cli(*ONCE, "--manifest", "m.toml")
    assert (ran.status, good in ran.err) == (3, True)
    empty = {
        name: str(tmp_path / "empty") for name in ("HF_HOME", "HF_HUB_CACHE", "BATCH_BUDGET_CACHE")
    }
    ran = cli(*ONCE, env=empty | {"HF_HUB_OFFLINE": "1"})
    assert (ran.status, "Xenova/all-MiniLM-L6-v2" in ran.err) == (3, True)


def test_an_experiment_takes_its_traces_encoding(cli, tmp_path):
    text = "Zażółć gęślą jaźń, bo łódź płynie wśród źdźbeł"
    for encoding in ("cp1250", "utf-8"):
        (tmp_path / f"{encoding}.csv").write_text(f'arrival_ms,text\n0,"{text}"\n', encoding)
    refused = cli("run", "--trace", "cp1250.csv", "--encoding", "utf-8")
    assert refused.status == 2 and "line 2" in refused.err and "--encoding" in refused.err
    digests = {
        harness.run(
            trace=tmp_path / f"{name}.csv",
            encoding=name,
            policy="single",
            repeats=1,
            out=tmp_path / name,
        ).to_dict()["scenarios"][0]["inputs_digest"]
        for name in ("cp1250", "utf-8")
    }
    assert len(digests) == 1
