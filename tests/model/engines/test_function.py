"""A user's own function as the engine."""

import json
import shutil
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import harness
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.workers.direct import Direct
from harness.model.cost import cost_key
from harness.model.model import load_manifest
from harness.scheduling.batch import Layout
from harness.scheduling.request import Request
from harness.scheduling.trial import Conditions
from harness.system.errors import InputError
from harness.system.users_code import load_named
from tests.model.engines import functions

FILE = functions.__file__
TEXTS = ["zebra", "a customer's secret", "one two three four five six seven", "naïve", "b c"]


def engine(name, threads=1):
    return ContenderResolver("none", threads, engine=f"{FILE}:{name}").engine()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILE, "svc.py")
    write_trace(TEXTS * 2)


def write_trace(texts):
    rows = [{"arrival_ms": 0, "text": f"{text} {n}"} for n, text in enumerate(texts)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))


RUN = ("run", "--trace", "t.jsonl", "--manifest", "none", "--repeats", "1", "--out", "r", "--json")


def test_it_is_measured_beside_another_and_then_served_in_its_owners_process(here, cli):
    policies = ("--policy", "continuous", "--policy", "longest@engine=svc.py:sorts")
    ran = cli(*RUN, "--engine", "svc.py:talks", *policies)
    talks, sorts = ran.json["policies"]
    assert [(each["engine"], each["passed"]) for each in (talks, sorts)] == [
        ("svc.py:talks", True),
        ("svc.py:sorts", False),
    ]
    assert ran.json["plan"]["policies"][0]["padding_assumed"]
    assert ran.json["provenance"]["versions"]["numpy"] == np.__version__

    warnings, callers = [], []

    def encode(texts):
        callers.append(threading.current_thread().name)
        return functions.encode(texts)

    with harness.Batcher.from_result("r", engine=encode, warn=warnings.append) as batcher:
        assert np.array_equal(batcher.embed_blocking(TEXTS), functions.encode(TEXTS))
    assert set(callers) == {"engine"}
    assert any("svc.py:talks, and encode() may not be the same" in each for each in warnings)
    harness.Batcher.from_result("r", warn=(warnings := []).append)
    assert not any("engine" in each for each in warnings)
    Path("svc.py").write_text(Path("svc.py").read_text() + "# edited\n")
    edited = load_named("svc.py", "talks", path="svc.py")
    for engine in (None, "./svc.py:talks", edited):
        with pytest.raises(InputError, match=r"svc\.py:talks, or a file .* has changed"):
            harness.Batcher.from_result("r", engine=engine)


def test_one_that_sleeps_is_timed_by_the_wall(here):
    document = harness.run(
        trace="t.jsonl", manifest="none", engine=functions.sleeps, policy="single", repeats=1
    ).to_dict()
    (run,) = document["policies"][0]["runs"]
    assert (document["clock"], run["engine_waits"]) == ("wall", True)
    assert run["latency_ms"]["max"] >= 10 * 5


@pytest.mark.parametrize(("name", "wall"), [("computes", False), ("starts_threads", True)])
def test_its_busy_threads_are_counted(name, wall):
    with closing(Direct(engine(name))) as direct:
        for _ in range(4):
            direct.encode([b"a"], Layout.own())
        assert (direct.conduct.needs_wall(1), direct.conduct.threads >= 3) == (wall, wall)


def test_its_threads_are_limited_before_it_is_imported():
    found = harness.embed(["a"], manifest="none", engine=f"{FILE}:limit", threads=3)
    assert found.tolist() == [[3]]


def test_each_fault_fails_one_call_and_quotes_no_text():
    faults = {
        "raise on a secret": r"raised ValueError \(.*functions.py, line \d+\)\. Fix it there\.$",
        "exit": r"called exit\(\)",
        "short": r"returned shape \(0, 32\) for a batch of 1",
        "die": "ended its process",
        "hang": "hung in a call",
    }
    spec = f"{FILE}:misbehaves"
    with harness.Batcher("single", "none", engine=spec, batch_timeout_ms=1000) as batcher:
        for text, said in faults.items():
            with pytest.raises(harness.NotServed, match=f"functions.py:misbehaves {said}"):
                batcher.embed_blocking([text])
        assert np.array_equal(batcher.embed_blocking(TEXTS), functions.encode(TEXTS))


def test_a_stalled_thread_is_left_behind():
    stuck = threading.Event()

    def encode(texts):
        return stuck.wait() if texts == ["hang"] else functions.encode(texts)

    with harness.Batcher("single", "none", engine=encode, batch_timeout_ms=500) as batcher:
        with pytest.raises(harness.NotServed, match=r"engine encode\(\) hung"):
            batcher.embed_blocking(["hang"])
        assert np.array_equal(batcher.embed_blocking(["a"]), functions.encode(["a"]))
    stuck.set()


def test_a_fault_stops_a_run_with_an_error_that_names_it(here, cli):
    write_trace([*TEXTS, "at its end it says raise on a secret"])
    ran = cli(*RUN, "--engine", "svc.py:misbehaves", "--policy", "single")
    assert ran.status == 2
    assert "engine svc.py:misbehaves raised ValueError" in ran.err
    assert not any("secret" in path.read_text() for path in Path().glob("r/*"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--engine", "svc.py:encode", "--policy", "fixed"], "has no fixed layout"),
        (["--engine", "gone.py:encode"], "there is no file gone.py"),
        (["--engine", "svc.py"], "Write svc.py:NAME"),
        (["--engine", "svc.py:encdoe"], "Did you mean encode?"),
        (["--engine", "openvin"], "Did you mean openvino?"),
        ([], "--manifest none names no model"),
    ],
)
def test_what_cannot_run_is_refused(here, cli, flags, said):
    ran = cli(*RUN, *flags)
    assert (ran.status, said in " ".join(ran.err.split())) == (2, True), ran.err


def test_a_fault_is_caught_or_refused_where_it_cannot_strike(here):
    given = {"trace": "t.jsonl", "manifest": "none", "engine": "svc.py:encode", "policy": "longest"}
    assert harness.verify(**given, inject="truncate").failed
    with pytest.raises(InputError, match=r"cannot affect engine svc\.py:encode"):
        harness.verify(**given, inject="no-mask")


@pytest.mark.parametrize("policy", ["packed", "adaptive", "continuous"])
def test_a_policy_that_packs_cuts_padded_batches(policy):
    own = ContenderResolver("none", engine=functions.encode).contender(policy)
    requests = [Request(str(n), 8 if n % 9 else 400, 0, index=n, call=str(n)) for n in range(40)]
    batches = own.play(own.timetable(requests), Conditions()).batches
    assert {batch.layout for batch in batches} == {"longest"}
    assert all(batch.width * len(batch.members) <= 512 for batch in batches)
    assert len(batches) < 30


def test_the_cost_key_follows_the_files_that_it_imports_and_none_is_run(here):
    Path("mine.py").write_text("from helper import encode\nraise SystemExit")
    keys = []
    for source in ("import msgspec", "import msgspec  # edited"):
        Path("helper.py").write_text(source)
        keys.append(cost_key(ContenderResolver("none", engine="mine.py:encode").engine()))
    assert keys[0] != keys[1]
    assert "'msgspec': " in keys[0].engine


@pytest.mark.parametrize(("side", "kept"), [("right", "a b c"), ("left", "d e f")])
def test_a_truncated_text_reaches_it_cut(side, kept):
    manifest = replace(load_manifest("none"), max_length=5)
    with harness.Batcher("single", manifest, engine=functions.encode) as batcher:
        found = batcher.embed_blocking(["a b c d e f"], truncate=True, truncation_side=side)
        with pytest.raises(harness.BadInput, match="no prompt can be named"):
            batcher.embed_blocking(["a"], prompt_name="query")
    assert np.array_equal(found, functions.encode([kept]))


def test_a_subclass_gets_token_ids(miniature):
    found = harness.embed(["a", "a a"], manifest=miniature, engine=f"{FILE}:Sums")
    assert found.tolist() == [[101 + 1037 + 102, 3], [101 + 2 * 1037 + 102, 4]]


def test_a_file_is_embedded_by_it(here, cli):
    Path("texts.txt").write_text("\n".join(TEXTS))
    flags = ("--manifest", "none", "--engine", "svc.py:talks", "--json")
    assert cli("embed", "texts.txt", "--out", "v.npy", *flags).json["engine"] == "svc.py:talks"
    assert np.array_equal(np.load("v.npy"), functions.encode(TEXTS))


def test_a_file_that_changes_while_in_use_is_refused(here):
    batcher = harness.Batcher("single", "none", engine="svc.py:encode")
    Path("svc.py").write_text("encode = len")
    with pytest.raises(InputError, match="its file changed"):
        batcher.start()
