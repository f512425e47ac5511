"""What a server says of itself, and what it tells clients to do after an error."""

import httpx2
import msgspec
import openai
import pytest

import harness
from harness.serving.calls import NotServed
from harness.serving.server.errors import api_error
from tests.serving.test_serve import HELD, KEY, POLICY, serving
from tests.support import cost_model, write_rows

LIMITS = "call_p99_ms = 7000\n[classes.short]\np95_ms = 1234.5\ncall_max_ms = 8100\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, miniature):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "mine.py").write_text(POLICY)
    (folder / "slo.toml").write_text(LIMITS)
    (folder / "cost.json").write_bytes(msgspec.json.encode(cost_model(miniature)))
    write_rows(folder / "t.jsonl", [{"arrival_ms": n, "tokens": 9} for n in range(200)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        given = {"trace": "t.jsonl", "slo": "slo.toml", "cost_model": "cost.json", "repeats": 1}
        harness.simulate(policies=["mine.py:Mine"], manifest=miniature, out="out", **given)
    with serving(folder, "--from", "out", "--max-queue", 1) as server:
        yield server


def test_info_and_metrics_name_the_policy_and_the_engine(server):
    runs = {"policy": "mine.py:Mine", "engine": "onnxruntime"}
    assert runs.items() <= server.ask(path="/info")[1].items()
    assert server.metric("info", model="minilm", **runs) == 1


def test_histograms_have_an_edge_at_each_limit_and_count_the_wait_of_each_text(server):
    texts, waited_s = (server.metric(f"queue_age_seconds_{part}") for part in ("count", "sum"))
    assert server.ask({"input": ["a", "b"], "class": "q"})[0] == 200
    for edge in ("1.2345", "7.0", "8.1"):
        assert server.metric("call_seconds_bucket", le=edge) <= server.metric("call_seconds_count")
        assert server.metric("class_call_seconds_bucket", le=edge, **{"class": "q"}) in (0, 1)
    assert server.metric("class_call_seconds_bucket", le="8.1", **{"class": "q"}) == 1
    assert server.metric("queue_age_seconds_count") == texts + 2
    assert server.metric("queue_age_seconds_sum") >= waited_s + 2 * 0.0149  # The policy's wait.
    assert server.metric("queue_age_seconds_bucket", le="0.01") == 0


def test_openais_client_retries_a_full_queue_and_not_a_passed_deadline(server):
    with openai.OpenAI(base_url=server.url.removesuffix("/embeddings"), api_key=KEY) as client:
        with pytest.raises(openai.InternalServerError, match="deadline passed"):
            client.embeddings.create(model="minilm", input=HELD, extra_body={"deadline_ms": 1})
        assert server.metric("errors_total", code="expired") == 1
        held = server.send({"input": HELD})
        server.await_queue(1)
        with pytest.raises(openai.RateLimitError):
            client.with_options(max_retries=1).embeddings.create(model="minilm", input="a")
        held.close()
    server.await_queue(0)
    assert server.metric("errors_total", code="queue_full") == 2


@pytest.mark.parametrize(
    ("reason", "tries"),
    [(reason, 1) for reason in ("expired", "worker_raised", "worker_stalled", "not_finite")]
    + [(reason, 3) for reason in ("queue_full", "worker_died", "closed", "broken")],
)
def test_openais_client_retries_only_what_may_go_better(reason, tries, monkeypatch):
    error, sent = api_error(NotServed(reason)), []

    def reply(request):
        sent.append(request)
        return httpx2.Response(error.status, headers=error.headers, json={})

    monkeypatch.setattr("time.sleep", lambda _seconds: None)
    inner = httpx2.Client(transport=httpx2.MockTransport(reply))
    with (
        openai.OpenAI(base_url="http://127.0.0.1/v1", api_key=KEY, http_client=inner) as client,
        pytest.raises(openai.APIStatusError),
    ):
        client.embeddings.create(model="minilm", input="a")
    assert len(sent) == tries
