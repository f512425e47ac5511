import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import numpy as np
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from harness.serving.server import recorder
from harness.tools.logs.reading import read_trace
from tests.cli.test_supervision import CATCHING, HASTY, ONE_C_CALL, policy_file

KEY = "a-test-key"
TEXTS = ["Where is the pump?", "", "Größe \u2028 😀", "seal " * 100]
HELD, TRAP = "wait " * 17, "trap " * 19
POLICY = f"""
from harness import Policy

class Mine(Policy):
    hold_ms: float = 60_000

    def lane(self, request):
        return 1 / 0 if request.characters == {len(TRAP)} else request.characters == {len(HELD)}

    def due_ns(self, request):
        held = request.characters == {len(HELD)}
        return request.arrival_ns + round(self.hold_ms * 1e6 if held else 15e6)
"""


class Server:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.url = process.stdout.readline().split()[-1]
        self.port = int(self.url.split(":")[-1].split("/")[0])

    def send(self, body=None, path="/v1/embeddings", key=KEY, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers["Authorization"] = f"Bearer {key}"
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *args, **options):
        return answer(self.send(*args, **options))

    def metric(self, name, **labels):
        with closing(self.send(path="/metrics", key="")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        wanted = (f"batch_budget_{name}", labels)
        return next(s.value for f in families for s in f.samples if (s.name, s.labels) == wanted)

    def workers(self):
        below = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in below if "harness.measuring.workers.process" in each.cmdline()]

    def await_queue(self, depth):
        limit = time.monotonic() + 20
        while self.metric("queue_depth") != depth:
            assert time.monotonic() < limit


def answer(connection):
    with closing(connection):
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def refusal(answered):
    status, body = answered
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body["error"]["code"]


@contextmanager
def serving(folder, *flags, open_files=None, key=KEY, program=("-m", "harness"), model=None):
    """`model` is a manifest, which `minilm` then names."""
    if model is not None:
        (folder / "minilm").write_text(model.read_text())
    limited = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh"] if open_files else []
    (folder / "mine.py").write_text(POLICY)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*limited, sys.executable, *program, "serve", "--port", "0", *map(str, flags)],
            cwd=folder,
            env=os.environ | ({"BATCH_BUDGET_API_KEY": key} if key else {}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Server(process, folder)
        finally:
            process.kill()
    logged = (folder / "log").read_text()
    assert "Traceback" not in logged and KEY not in logged, logged


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-queue", 4, "--max-inputs", 8, "--max-body-bytes", 20_000, "--record", "t.jsonl")
    with serving(tmp_path_factory.mktemp("serve"), "--policy", "mine.py:Mine", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tokens():
    return Tokenizer(load_manifest("minilm")).encode(TEXTS)


@pytest.fixture(scope="module")
def expected(tokens):
    reference = Reference(open_engine(Model(load_manifest("minilm")), 1))
    return np.array([reference.vector(each.ids.tobytes()) for each in tokens])


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url.removesuffix("/embeddings"), api_key=KEY) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 384}])
def test_the_openai_client_gets_vectors_and_usage(client, tokens, expected, options):
    reply = client.embeddings.create(model="minilm", input=TEXTS, user="someone", **options)
    assert [entry.index for entry in reply.data] == [0, 1, 2, 3]
    assert np.abs([entry.embedding for entry in reply.data] - expected).max() < 1e-5
    assert reply.model == "minilm"
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(t.length for t in tokens)


def test_the_openai_client_lists_the_model_and_reads_errors(client):
    assert [model.id for model in client.models.list()] == ["minilm"]
    with pytest.raises(
        openai.BadRequestError, match=r"input 1 .*302 tokens.*set truncate"
    ) as caught:
        client.embeddings.create(model="minilm", input=["a", "word " * 300])
    assert (caught.value.code, caught.value.param) == ("overlong", "input")
    with pytest.raises(openai.NotFoundError, match="Ask for minilm"):
        client.embeddings.create(model="another", input="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="minilm", input="a")


BAD_CALLS = {
    "cut off": (b'{"input": ["a', 400, "invalid_json"),
    "empty": (b"", 400, "invalid_json"),
    "not UTF-8": (b'{"input": "\xff"}', 400, "invalid_json"),
    "nested": (b"[" * 10_000, 400, "invalid_json"),
    "no object": (b'["a"]', 400, "invalid_request"),
    "no input": ({"inputs": "a"}, 400, "invalid_request"),
    "no texts": ({"input": []}, 400, "invalid_request"),
    "null": ({"input": ["a", None]}, 400, "invalid_request"),
    "token IDs": ({"input": [[101, 102]]}, 400, "invalid_request"),
    "encoding": ({"input": "a", "encoding_format": "hex"}, 400, "invalid_request"),
    "dimensions": ({"input": "a", "dimensions": 385}, 400, "invalid_request"),
    "surrogate": ({"input": ["a", "\ud800"]}, 400, "not_text"),
    "raw surrogate": (b'{"input": "\xed\xa0\x80"}', 400, "not_text"),
    "surrogate model": ({"input": "a", "model": "\ud800"}, 404, "model_not_found"),
    "overlong": ({"input": ["a", "word " * 2000]}, 400, "overlong"),
    "many inputs": ({"input": ["a"] * 9}, 413, "too_many_inputs"),
    "oversized": ({"input": "a" * 20_000}, 413, "body_too_large"),
    "oversized chunks": ([b" " * 8000] * 3, 413, "body_too_large"),
}


@pytest.mark.parametrize(("body", "status", "code"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_gets_its_cause_and_harms_no_neighbour(server, expected, body, status, code):
    calls = [server.send(each) for each in ({"input": TEXTS[0]}, body, {"input": TEXTS[2]})]
    before, bad, after = map(answer, calls)
    assert refusal(bad) == (status, code)
    vectors = [reply["data"][0]["embedding"] for _, reply in (before, after)]
    assert np.abs(vectors - expected[[0, 2]]).max() < 1e-5


def test_a_compressed_body_is_limited_by_its_full_size(server):
    zipped = {"Content-Encoding": "gzip"}
    assert server.ask(gzip.compress(b'{"input": "a"}'), **zipped)[0] == 200
    assert refusal(server.ask(gzip.compress(b" " * 10**6), **zipped)) == (413, "body_too_large")
    assert server.ask(b"not gzip", **zipped)[0] == 400


def test_broken_http_gets_a_400(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: many\r\n\r\n")
        assert b" 400 " in connection.recv(100)


def test_routes_and_the_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.ask(path="/health", key="") == (200, {"status": "ok", "model": "minilm"})
    assert refusal(server.ask({"input": "a"}, key="é")) == (401, "invalid_api_key")
    assert refusal(server.ask(path="/v1/models", key="")) == (401, "invalid_api_key")
    assert refusal(server.ask(path="/rerank")) == (404, "unknown_route")
    assert refusal(server.ask()) == (405, "unknown_route")


def test_a_full_queue_answers_429_until_a_client_disconnects(server):
    cancelled = server.metric("requests_total", outcome="cancelled")
    with closing(server.send({"input": [HELD] * 4})):
        server.await_queue(4)
        assert server.metric("oldest_waiting_seconds") > 0
        assert refusal(server.ask({"input": "a"})) == (429, "queue_full")
    server.await_queue(0)
    assert server.metric("requests_total", outcome="cancelled") == cancelled + 4
    assert server.metric("errors_total", code="queue_full") == 1
    assert server.ask({"input": "a"})[0] == 200


def test_metrics_count_padding(server, tokens):
    def positions():
        return np.array([server.metric(f"{kind}_positions_total") for kind in ("used", "occupied")])

    before, lengths = positions(), [each.length for each in tokens]
    server.ask({"input": TEXTS})
    used, occupied = after = positions()
    assert list(after - before) == [sum(lengths), 4 * max(lengths)]
    assert server.metric("padding_share") == pytest.approx(1 - used / occupied)


def test_the_recording_is_a_trace_of_lengths_without_text(server, tokens):
    server.ask({"input": TEXTS})
    requests = read_trace(str(server.folder / "t.jsonl")).requests
    assert [request.tokens for request in requests[-4:]] == [each.length for each in tokens]
    assert requests[0].arrival_ns == 0 and all(request.text is None for request in requests)


def test_a_full_recording_stops_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_REQUESTS", 3)
    warnings = []
    recording = recorder.Recorder(tmp_path / "t.jsonl", warnings.append)
    for _ in range(3):
        recording.add([5, 6])
    assert len(warnings) == 1 and len(read_trace(str(tmp_path / "t.jsonl")).requests) == 2


def test_sigterm_finishes_open_calls_refuses_new_ones_and_leaves_no_worker(tmp_path, miniature):
    with serving(tmp_path, "--policy", "mine.py:Mine:hold_ms=1500", model=miniature) as server:
        [worker] = server.workers()
        open_call = server.send({"input": HELD})
        server.await_queue(1)
        server.process.terminate()
        while server.ask(path="/health")[0] == 200:
            pass
        assert server.ask(path="/live")[0] == 200
        assert refusal(server.ask({"input": "a"})) == (503, "closed")
        assert answer(open_call)[0] == 200
        assert server.process.wait(20) == 0 and not worker.is_running()


def test_a_deadline_answers_504_and_the_drain_is_bounded(tmp_path, miniature):
    flags = ("--policy", "mine.py:Mine", "--deadline-ms", 1000, "--drain-ms", 0)
    with serving(tmp_path, *flags, model=miniature) as server:
        assert refusal(server.ask({"input": HELD})) == (504, "expired")
        open_call = server.send({"input": HELD})
        server.await_queue(1)
        server.process.send_signal(signal.SIGINT)
        assert refusal(answer(open_call)) == (503, "closed")
        assert server.process.wait(20) == 130


def test_a_faulty_policy_answers_its_callers_and_ends_the_server(tmp_path, miniature):
    with serving(tmp_path, "--policy", "mine.py:Mine", model=miniature) as server:
        bystander = server.send({"input": HELD})
        server.await_queue(1)
        assert refusal(server.ask({"input": TRAP})) == refusal(answer(bystander)) == (503, "broken")
        assert server.process.wait(20) == 2
    assert "policy mine.py:Mine: lane() raised ZeroDivisionError" in (tmp_path / "log").read_text()


def test_a_bad_start_names_its_cause(server, cli, tmp_path):
    (tmp_path / "kept.jsonl").write_text("kept")
    cases = [
        (("--port", server.port), {}, 3, "another --port"),
        (("--record", "kept.jsonl"), {}, 2, "--force"),
        (("--port", 0, "--access-log", "."), {}, 2, "--access-log . cannot be written"),
        ((), {"BATCH_BUDGET_API_KEY": ""}, 2, "BATCH_BUDGET_API_KEY is empty"),
    ]
    for flags, env, status, remedy in cases:
        ran = cli("serve", *flags, env=env)
        assert ran.status == status and remedy in ran.err
    assert (tmp_path / "kept.jsonl").read_text() == "kept"


@pytest.mark.slow
def test_ctrl_c_counts_once_though_the_supervisor_passes_it_on(tmp_path, miniature):
    with serving(tmp_path, "--policy", "mine.py:Mine:hold_ms=1000", model=miniature) as server:
        open_call = server.send({"input": HELD})
        server.await_queue(1)
        os.killpg(server.process.pid, signal.SIGINT)
        assert answer(open_call)[0] == 200 and server.process.wait(20) == 130


@pytest.mark.parametrize(
    ("code", "program"),
    [
        pytest.param(ONE_C_CALL, ("-c", HASTY.format(silence_s=20)), id="one C call, hastily"),
        pytest.param(ONE_C_CALL, ("-m", "harness"), id="one C call", marks=pytest.mark.slow),
        pytest.param(CATCHING, ("-m", "harness"), id="catching", marks=pytest.mark.slow),
    ],
)
def test_a_policy_that_hangs_ends_its_calls_and_the_server(tmp_path, miniature, code, program):
    only_live = f"if request.characters != {len(TRAP)}: return\n{code}"
    line = policy_file(tmp_path, only_live, "lane")
    (tmp_path / "mine.py").rename(tmp_path / "stuck.py")
    with serving(tmp_path, "--policy", "stuck.py:Mine", program=program, model=miniature) as server:
        below = psutil.Process(server.process.pid).children(recursive=True)
        if code == CATCHING:
            assert refusal(server.ask({"input": TRAP})) == (503, "broken")
        else:
            with pytest.raises(ConnectionError):
                server.ask({"input": TRAP})
        assert server.process.wait(20) == 2
        left = psutil.wait_procs(below, 5)[1]
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
    assert f"5 s (stuck.py, line {line})" in (tmp_path / "log").read_text()
