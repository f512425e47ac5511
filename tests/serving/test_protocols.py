"""TEI's routes, keys that change a vector, other names, and the access log."""

import json
import threading
import time
import zlib
from contextlib import closing
from random import Random

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from msgspec.structs import replace

from harness import Batcher
from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from harness.serving.server.errors import ApiError
from harness.serving.server.fields import decode_body, read_call
from harness.serving.server.recorder import AccessLog, LogEntry
from harness.tools.logs.reading import import_trace
from harness.traces.options import LogOptions
from tests.conftest import ROOT
from tests.serving.test_batcher import until
from tests.serving.test_serve import HELD, KEY, answer, refusal, serving
from tests.system.test_mutations import mutate

MINILM = load_manifest("minilm")
WORDS = [
    ("pump", "seal", "valve", "hall", "leak", "oil", "gear")[n * n % 11 % 7] for n in range(300)
]
LONG, SHORT = " ".join(WORDS), "Where is the pump?"
ROUTES = {"/v1/embeddings": "input", "/embeddings": "input", "/embed": "inputs", "/": "inputs"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    text = (ROOT / "manifests/minilm.toml").read_text() + '\n[prompts]\nquery = "query: "\n'
    (folder / "minilm.toml").write_text(text)
    flags = ("--policy", "mine.py:Mine", "--manifest", "./minilm.toml")
    names = ("--alias", "acme/small", "--alias", "text-embedding-3-small")
    with serving(folder, *flags, *names, "--access-log", "access.jsonl") as server:
        yield server


@pytest.fixture(scope="module")
def unscaled():
    """A text's vector before normalising, from the stock graph alone."""
    tokenizer, reference = (
        Tokenizer(MINILM),
        Reference(open_engine(Model(replace(MINILM, normalize=False)), 1)),
    )
    return lambda text: reference.vector(tokenizer.encode([text])[0].ids.tobytes())


def unit(vector):
    return vector / np.linalg.norm(vector)


def vectors(server, route, texts, **keys):
    status, reply = server.ask({ROUTES[route]: texts} | keys, path=route)
    assert status == 200, reply
    return np.array(reply if isinstance(reply, list) else [r["embedding"] for r in reply["data"]])


@pytest.mark.parametrize("route", ["/v1/embeddings", "/embed"])
@pytest.mark.parametrize(
    ("keys", "text", "embedded"),
    [
        ({"user": "u", "add_special_tokens": True, "truncate": None}, SHORT, SHORT),
        ({"prompt_name": "query"}, SHORT, f"query: {SHORT}"),
        ({"truncate": True}, LONG, " ".join(WORDS[:254])),
        ({"truncate": True, "truncation_direction": "Left"}, LONG, " ".join(WORDS[-254:])),
        ({"truncate_prompt_tokens": -1}, LONG * 20, " ".join(WORDS[:254])),
        ({"truncate_prompt_tokens": 7}, LONG, " ".join(WORDS[:5])),
        ({"truncate_prompt_tokens": 7, "truncation_side": "left"}, LONG, " ".join(WORDS[-5:])),
    ],
    ids=range(7),
)
def test_a_key_that_changes_the_tokens_is_honoured(server, unscaled, route, keys, text, embedded):
    assert np.abs(vectors(server, route, text, **keys) - unit(unscaled(embedded))).max() < 1e-5


@pytest.mark.parametrize("route", ROUTES)
def test_each_call_of_a_batch_chooses_its_own_scale_and_size(server, unscaled, route):
    whole = unscaled(SHORT)
    assert np.linalg.norm(whole) > 2
    for keys, expected in [
        ({"normalize": False}, whole),
        ({"normalize": False, "dimensions": 8}, whole[:8]),
        ({"normalize": True, "dimensions": 8}, unit(whole[:8])),
    ]:
        assert np.abs(vectors(server, route, [SHORT, "a"], **keys)[0] - expected).max() < 1e-5


def test_a_call_overrides_a_manifest_that_truncates_and_does_not_normalise(unscaled):
    manifest = replace(MINILM, overlong="truncate", normalize=False, truncate_dim=64)
    with Batcher("single", manifest) as batcher:
        plain, scaled = (batcher.embed_blocking([SHORT], normalize=n)[0] for n in (None, True))
        with pytest.raises(Exception, match="302 tokens"):
            batcher.embed_blocking([LONG], truncate=False)
    assert np.abs(plain - unscaled(SHORT)[:64]).max() < 1e-5
    assert np.abs(scaled - unit(unscaled(SHORT))[:64]).max() < 1e-5


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"truncate": "END"}, "true or false"),
        ({"normalize": 0}, "true or false"),
        ({"truncation_direction": "middle"}, "left or right"),
        ({"truncation_direction": "left", "truncation_side": "right"}, "contradicts"),
        ({"truncate_prompt_tokens": 257}, "at most 256"),
        ({"truncate_prompt_tokens": 1}, "alone take 2"),
        ({"truncate_prompt_tokens": 9, "truncate": False}, "contradicts"),
        ({"dimensions": 385}, "1 to 384"),
        ({"dimension": 8}, "Did you mean dimensions?"),
        ({"normalise": False}, "Did you mean normalize?"),
        ({"inputType": "query"}, "Did you mean input_type?"),
        ({"taskType": "RETRIEVAL_QUERY"}, "prompt_name"),
        ({"outputDimensionality": 8}, "Send dimensions"),
        ({"extra_body": {"prompt_name": "query"}}, "beside the texts"),
        ({"instruction": "Find it"}, "prompt_name"),
        ({"add_special_tokens": False}, "would change the vector"),
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
    ],
    ids=ascii,
)
def test_a_key_that_cannot_be_honoured_is_refused_before_any_work(server, keys, remedy):
    batches = server.metric("batches_total")
    answered = server.ask({"input": "a"} | keys)
    assert refusal(answered) == (400, "invalid_request")
    assert remedy in answered[1]["error"]["message"]
    assert server.metric("batches_total") == batches


def test_a_key_in_the_url_is_refused_and_not_ignored(server):
    answered = server.ask({"input": "a"}, "/v1/embeddings?api-version=1&prompt_name=query")
    assert refusal(answered) == (400, "invalid_request")
    assert "prompt_name is not read from the URL" in answered[1]["error"]["message"]


def test_teis_routes_have_its_shapes_and_statuses(server):
    for body, options, expected in [
        ({"inputs": LONG}, {}, (413, "Validation", "overlong")),
        ({"inputs": "\ud800"}, {}, (422, "Tokenizer", "not_text")),
        ({"input": "a"}, {}, (422, "Validation", "invalid_request")),
        (b"{", {}, (400, "Validation", "invalid_json")),
        ({"inputs": "a"}, {"key": ""}, (401, "Validation", "invalid_api_key")),
    ]:
        status, reply = server.ask(body, path="/embed", **options)
        assert (status, reply["error_type"], reply["code"]) == expected
        assert isinstance(reply["error"], str)
    assert server.ask(path="/info", key="")[0] == 401
    info = server.ask(path="/info")[1]
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert (info["model_id"], info["max_input_length"]) == ("minilm", 256)
    assert (info["max_client_batch_size"], info["auto_truncate"]) == (2048, False)


def test_tokenize_has_teis_shape_with_places_in_bytes(server):
    def token(number, text, start=None, stop=None):
        return {"id": number, "text": text, "special": start is None, "start": start, "stop": stop}

    def tokens(inputs, **keys):
        return server.ask({"inputs": inputs} | keys, "/tokenize")

    words = [token(7668, "Café", 0, 5), token(10216, "pump", 6, 10)]
    assert tokens("Café pump") == (200, [[token(101, "[CLS]"), *words, token(102, "[SEP]")]])
    assert tokens(["Café pump", ""], add_special_tokens=False) == (200, [words, []])
    assert len(tokens(LONG)[1][0]) == 302
    assert tokens("a", prompt_name="query")[1] == tokens("query: a")[1]
    for inputs, keys, due in [
        ("\ud800", {}, (422, "not_text")),
        ("a" * 64_001, {}, (413, "overlong")),
        ([], {}, (422, "invalid_request")),
        ("a", {"prompt_name": "absent"}, (422, "invalid_request")),
        ("a", {"add_special_tokens": "no"}, (422, "invalid_request")),
    ]:
        status, reply = tokens(inputs, **keys)
        assert (status, reply["code"]) == due


def test_teis_other_health_routes_need_no_key_though_its_other_embedding_route_does(server):
    assert server.ask(path="/", key="")[0] == server.ask(path="/ping", key="")[0] == 200
    assert server.ask({"inputs": "a"}, "/", key="")[0] == 401


def test_the_model_answers_to_its_repository(server):
    name = MINILM.model.repository
    assert server.ask({"input": "a", "model": name})[1]["model"] == name
    assert server.ask(path=f"/v1/models/{name}")[1]["id"] == name


def test_the_hubs_client_reads_the_info_and_an_error(server):
    with InferenceClient(
        server.url.removesuffix("/v1/embeddings"), token=KEY, provider="hf-inference"
    ) as client:
        assert client.get_endpoint_info()["model_dtype"] == "float32"
        with pytest.raises(Exception, match="input 0 is too long"):
            client.feature_extraction(LONG)


def test_the_model_answers_to_its_aliases(server):
    listed = [entry["id"] for entry in server.ask(path="/v1/models")[1]["data"]]
    names = ["minilm", "acme/small", "text-embedding-3-small"]
    assert listed == [*names, *(f"{name}:query" for name in names)]
    for path in ("/v1/models/acme/small", "/v1/models/acme%2Fsmall"):
        assert server.ask(path=path)[1]["id"] == "acme/small"
    assert refusal(server.ask(path="/v1/models/large")) == (404, "model_not_found")
    assert refusal(server.ask(path="/v1/models/minilm", key="")) == (401, "invalid_api_key")
    assert server.ask({"input": "a", "model": "acme/small"})[1]["model"] == "acme/small"


def test_the_access_log_holds_no_text_and_is_imported_as_a_trace(server):
    log = server.folder / "access.jsonl"
    log.rename(server.folder / "rotated.jsonl")
    server.ask({"inputs": ["secret", "a secret"], "class": "q", "deadline_ms": 9000}, "/embed")
    with closing(server.send({"input": HELD})):
        server.await_queue(1)
    server.await_queue(0)
    server.ask({"input": "secret " * 300})
    server.ask(path="/secret?secret")
    server.ask(path="/health")
    until(lambda: log.exists() and '"status":404' in log.read_text())
    assert "secret" not in log.read_text() and KEY not in log.read_text()
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert [entry["status"] for entry in entries] == [200, 499, 400, 404]
    with pytest.warns(Warning, match="left out 2 rows"):
        first, second, left = import_trace(log).requests
    assert [each.tokens for each in (left, first, second)] == [19, 3, 4]
    assert left.cancel_ns > 0 and left.arrival_ns > first.arrival_ns == 0
    assert first.call == second.call is not None and left.call is None
    assert (first.class_name, first.deadline_ns, first.cancel_ns) == ("q", 9e9, None)
    assert len(import_trace(log, LogOptions(where=("status=200",))).requests) == 2


def test_an_access_log_that_cannot_be_written_warns_once_and_recovers(tmp_path):
    warnings, path = [], tmp_path / "logs" / "access.jsonl"
    log = AccessLog(path, warnings.append)
    path.parent.rename(tmp_path / "moved")
    for _ in range(3):
        log.add(LogEntry(None, None))
    until(lambda: warnings and log._lines.empty())
    time.sleep(0.1)
    path.parent.mkdir()
    log.add(LogEntry(None, None))
    log.close()
    assert len(warnings) == len(path.read_text().splitlines()) == 1


def test_a_stalled_reader_of_the_access_log_holds_up_no_call(tmp_path, monkeypatch):
    warnings, release = [], threading.Event()
    log = AccessLog(tmp_path / "access.jsonl", warnings.append)
    monkeypatch.setattr(log, "_append", lambda line: release.wait())
    for _ in range(10_010):
        log.add(LogEntry(None, None))
    release.set()
    assert len(warnings) == 1 and "more slowly than calls come" in warnings[0]


def test_a_key_that_chooses_a_prompt_is_refused_only_where_there_are_prompts():
    body = b'{"input": "a", "task": "retrieval.query"}'
    assert read_call(body, "input", ["m"], 1, has_prompts=False).texts == ["a"]
    with pytest.raises(ApiError, match="prompt_name"):
        read_call(body, "input", ["m"], 1, has_prompts=True)


@pytest.mark.parametrize(("route", "key"), ROUTES.items())
def test_a_mutated_body_gets_vectors_or_a_4xx(server, route, key):
    whole = {key: ["a", "b"], "model": "minilm", "encoding_format": "float", "dimensions": 4}
    whole |= {"truncate": True, "truncation_direction": "left", "truncate_prompt_tokens": 9}
    whole |= {"normalize": False, "prompt_name": "query", "class": "c", "parameters": {}}
    rng, statuses = Random(route), set()
    for _ in range(150):
        status, reply = answer(server.send(mutate(json.dumps(whole).encode(), rng), route))
        statuses.add(status)
        assert status == 200 or (400 <= status < 500 and reply["error"])
    assert {200, 400} <= statuses


@pytest.mark.parametrize(("encoding", "window"), [("gzip", 31), ("deflate", 15), ("deflate", -15)])
def test_a_mutated_compressed_body_is_inflated_within_the_limit_or_refused(encoding, window):
    packed, rng = zlib.compress(b"a" * 50, wbits=window), Random(window)
    assert decode_body(packed * 2, encoding, 100) == b"a" * 100
    with pytest.raises(ApiError, match="too large"):
        decode_body(packed * 2, encoding, 99)
    with pytest.raises(ApiError, match="cannot be decoded"):
        decode_body(packed[:-2], encoding, 100)
    for _ in range(300):
        try:
            assert len(decode_body(mutate(packed, rng), encoding, 60)) <= 60
        except ApiError as error:
            assert error.status in (400, 413)
