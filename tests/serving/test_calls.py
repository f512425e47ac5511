"""Classes, deadlines, sizes and fair admission, under `serve`'s default policy."""

import time
from contextlib import closing

import numpy as np
import pytest

import harness
from harness import BadInput, Batcher, Policy
from harness.serving.server.metrics import MOST_CLASSES
from harness.tools.logs.reading import read_trace
from tests.conftest import ROOT
from tests.serving.test_serve import answer, refusal, serving

PASSAGES = [f"pump {n} " + "leaks " * 120 for n in range(1000)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-queue", 8, "--record", "t.jsonl")
    with serving(tmp_path_factory.mktemp("serve"), *flags) as server:
        yield server


def test_queries_pass_a_bulk_call_and_another_is_told_how_long_to_wait(server):
    with closing(server.send({"input": PASSAGES})):
        limit = time.monotonic() + 20
        while server.metric("queue_depth") < 500:
            assert time.monotonic() < limit
        while not server.metric("pauses_total"):
            status, reply = server.ask({"input": "Where is the pump?"})
            assert status == 200 and time.monotonic() < limit
        assert server.metric("queue_depth") > 500
        with closing(server.send({"input": PASSAGES[:20]})) as second:
            refused = second.getresponse()
            assert refused.status == 429 and int(refused.headers["Retry-After"]) > 1
    server.await_queue(0)
    expected = harness.embed(["Where is the pump?"])[0]
    assert np.abs(reply["data"][0]["embedding"] - expected).max() < 1e-6
    assert "cost model" in (server.folder / "log").read_text()


def test_a_class_and_a_deadline_come_with_the_call_and_are_recorded(server):
    assert server.ask({"input": ["a", "b"], "class": "ingest", "deadline_ms": 9000})[0] == 200
    assert server.ask({"input": "c"}, **{"X-Request-Class": "query"})[0] == 200
    first, second, third = read_trace(str(server.folder / "t.jsonl")).requests[-3:]
    assert (first.class_name, first.deadline_ns, third.class_name) == ("ingest", 9e9, "query")
    assert first.call == second.call is not None and third.call is None
    assert refusal(server.ask({"input": PASSAGES[:9], "deadline_ms": 1})) == (504, "expired")
    assert server.metric("class_calls_total", **{"class": "query", "code": "ok"}) == 1


def test_a_server_names_the_limits_that_need_a_class_and_serves_any_other(tmp_path, miniature):
    with serving(tmp_path, "--slo", "query:p95=500,shrot:p95=500", model=miniature) as server:
        for name in ("query", "query2", "short", None):
            assert server.ask({"input": "a", "class": name})[0] == 200
    assert "limits on query, shrot hold only for calls that name" in (tmp_path / "log").read_text()


def test_labels_are_bounded(server):
    for n in range(MOST_CLASSES + 3):
        answer(server.send({"input": "a", "class": f"class {n}"}))
    assert server.metric("class_calls_total", **{"class": "other", "code": "ok"}) >= 3


@pytest.mark.parametrize(
    "key",
    [
        {"class": 7},
        {"class": "a" * 65},
        {"class": "\ud800"},
        {"deadline_ms": "soon"},
        {"deadline_ms": -1},
        {"prompt_name": "absent"},
        {"prompt_name": []},
        {"dimensions": 0},
        {"dimensions": True},
        {"truncate_prompt_tokens": 10**30},
    ],
    ids=ascii,
)
def test_a_bad_key_is_refused_before_any_work(server, key):
    batches = server.metric("batches_total")
    assert refusal(server.ask({"input": "a"} | key)) == (400, "invalid_request")
    assert server.metric("batches_total") == batches


def test_a_policy_sees_the_class_and_the_call_and_a_call_picks_its_prompt_and_size(tmp_path):
    seen = []

    class Watching(Policy):
        def lane(self, request):
            seen.append((request.class_name, request.call))

    text = (ROOT / "manifests/minilm.toml").read_text() + '\n[prompts]\nquery = "query: "\n'
    (path := tmp_path / "m.toml").write_text(text)
    with Batcher(Watching(), path) as batcher:
        seen.clear()
        whole = batcher.embed_blocking(["query: a", "b"], class_name="query")
        cut = batcher.embed_blocking(["a"], prompt_name="query", dimensions=128)
        with pytest.raises(BadInput, match="query"):
            batcher.embed_blocking(["a"], prompt_name="passage")
    assert seen == [("query", "0"), ("query", "0"), ("short", "2")]
    assert np.abs(cut[0] - whole[0, :128] / np.linalg.norm(whole[0, :128])).max() < 1e-5
    assert np.abs(harness.embed(["a"], manifest=path, prompt_name="query") - whole[:1]).max() < 1e-5


def test_a_model_that_cannot_be_packed_gets_the_same_sharing_in_whole_batches():
    with Batcher(manifest="minilm-int8") as batcher:
        vectors = batcher.embed_blocking(["a", "another text"])
    assert batcher.cost_model.startswith("Policy continuous:pack=false")
    assert Batcher().cost_model.startswith("Policy continuous uses")
    assert np.array_equal(vectors, harness.embed(["a", "another text"], manifest="minilm-int8"))
