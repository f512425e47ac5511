import asyncio
import json
import socket
import time

import numpy as np
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import harness
from harness.model.model import load_manifest
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Outcome
from harness.tools.blackbox import runner
from harness.tools.blackbox.protocols import Route, parse_api
from harness.tools.blackbox.runner import Post, play_in_blocks
from tests.tools.blackbox.remote.mock_server import MiniLM, Mock, command, serving  # noqa: F401


@pytest.fixture
def run(command, tmp_path):  # noqa: F811
    def run(urls, rows, *flags, manifest="none", repeats=1):
        lines = (json.dumps({"arrival_ms": 0} | row) for row in rows)
        (tmp_path / "t.jsonl").write_text("\n".join(lines))
        given = [word for url in urls for word in ("--url", url)]
        common = "--manifest", manifest, "--repeats", repeats, "--out", "r", "--json"
        return command("run", "--trace", "t.jsonl", *given, *common, *flags)

    return run


def first_run(ran):
    return ran.json["policies"][0]["runs"][0]


def stored(tmp_path):
    return json.loads((tmp_path / "r/result.json").read_text())


HELLO = [{"text": "hello"}]
START = "these four words change "


async def as_told(_mock, request, texts):
    """A text's end says what the server is to do with it."""
    match texts[0].split()[4:]:
        case ["status", status]:
            return web.Response(status=int(status), text=texts[0], headers={"Location": "/embed"})
        case ["hang", *_]:
            await asyncio.Event().wait()
        case ["html"]:
            return web.Response(text="<html>")
        case ["hang-up"]:
            request.transport.close()
            return web.Response()
        case ["endless"]:
            reply = web.StreamResponse()
            await reply.prepare(request)
            while True:
                await reply.write(b" " * 2**20)
    return None


def test_each_kind_of_reply_gets_its_outcome_and_is_sent_once(run, tmp_path):
    cases = [
        ({"text": "fine"}, "completed", None),
        ({"text": "status 429"}, "rejected", "queue_full"),
        ({"text": "status 413"}, "rejected", "too_large"),
        ({"text": "status 400"}, "rejected", "http_400"),
        ({"text": "status 424"}, "failed", "http_424"),
        ({"text": "status 503"}, "failed", "http_503"),
        ({"text": "status 307"}, "failed", "http_307"),
        ({"text": "html"}, "failed", "malformed_reply"),
        ({"text": "endless"}, "failed", "malformed_reply"),
        ({"text": "hang-up"}, "failed", "connection_lost"),
        ({"text": "hang 1"}, "failed", "timeout"),
        ({"text": "hang 2", "deadline_ms": 400}, "expired", "in_flight"),
        ({"text": "hang 3", "cancel_ms": 400, "deadline_ms": 400}, "cancelled", "in_flight"),
        ({"text": "hang 4", "arrival_ms": 500}, "unfinished", "in_flight"),
        ({"text": "the longest text warms the server up", "arrival_ms": 500}, "completed", None),
    ]
    rows = [row | {"text": START + row["text"]} for row, *_ in cases]
    with serving(Mock(respond=as_told)) as mock:
        ran = run([mock.url], rows, "--timeout-ms", 900, "--drain-ms", 500)
    trial = stored(tmp_path)["trials"][0]
    assert ran.status == 0
    assert list(zip(trial["outcome"], trial["reason"], strict=True)) == [c[1:] for c in cases]
    assert [ns / NS_PER_MS for ns in trial["end_ns"][10:14]] == [900, 400, 400, 1000]
    sent = [text.split()[4:] for (text,) in mock.calls]
    assert all(sent.count(row["text"].split()) == 1 for row, _, why in cases if why)
    assert first_run(ran)["latency_ms"]["p50"] is None
    assert first_run(ran)["errors"] == 12


def test_what_a_client_cannot_see_is_null(run):
    with serving(Mock()) as mock:
        figures = first_run(run([mock.url], [{"tokens": 12}, {"tokens": 40}]))
    assert figures["outcomes"]["completed"] == figures["equality"]["compared"] == 2
    assert set(figures["classes"]) == {"short", "medium"}
    for key in ("padding_share", "mean_batch_size", "busy_ms", "queue_age_ms", "peak_rss_mb"):
        assert figures[key] is None


def test_a_server_is_measured_from_a_running_loop(tmp_path):
    (trace := tmp_path / "t.jsonl").write_text(json.dumps({"arrival_ms": 0, "text": "hello"}))

    async def notebook(url):
        return harness.run(trace=trace, url=url, manifest="none", repeats=1)

    with serving(Mock()) as mock:
        result = asyncio.run(notebook(mock.url))
    assert result.to_dict()["policies"][0]["runs"][0]["equality"]["compared"] == 1


def test_no_call_waits_for_a_connection():
    size, everyone = 300, asyncio.Event()

    async def wait_for_all(mock, *_):
        if len(mock.open) == size:
            everyone.set()
        await everyone.wait()

    outcomes = []
    with serving(Mock(respond=wait_for_all)) as mock:
        calls = [Post([f"text {n}"], 0, 20 * NS_PER_S) for n in range(size)]
        play_in_blocks(
            [(Route(mock.url), calls, lambda _, reply: outcomes.append(reply.outcome()[0]))], list
        )
    assert outcomes == [Outcome.COMPLETED] * size


def test_a_stalled_sender_shows_in_latency_and_lateness():
    ends = []

    def stall(_number, reply):
        ends.append(reply.end_ns)
        time.sleep(0.4 if len(ends) == 1 else 0)

    with serving(Mock()) as mock:
        calls = [Post(["a"], 0, 20 * NS_PER_S), Post(["b"], 200 * NS_PER_MS, 20 * NS_PER_S)]
        (lateness,) = play_in_blocks([(Route(mock.url), calls, stall)], list)
    assert ends[1] - calls[1].at_ns >= 200 * NS_PER_MS
    assert lateness[1] >= 200 * NS_PER_MS


def test_what_the_manifest_refuses_is_sent_and_counted_only_if_the_server_disagrees(run):
    rows = [{"tokens": 12}, {"tokens": 300}, {"text": "broken \ud800"}]
    with serving(Mock(model=MiniLM())) as mock:
        ran = run([mock.url], rows, manifest="minilm")
    assert (ran.status, first_run(ran)["counted"]) == (0, 1)
    assert first_run(ran)["reasons"] == {"rejected": {"overlong": 1, "not_text": 1}}
    with serving(Mock("truncates", MiniLM())) as mock:
        ran = run([mock.url], rows, "--force", manifest="minilm")
        allowed = run([mock.url], rows, "--force", "--allow-truncation", manifest="minilm")
    assert ran.status == 1
    assert first_run(ran)["equality"]["mismatches"][0]["problem"] == "silently_truncated"
    assert (allowed.status, first_run(allowed)["truncated"]) == (0, 1)


def test_servers_are_compared_in_interleaved_rounds_and_can_be_resumed(run, command, tmp_path):  # noqa: F811
    with serving(Mock()) as one, serving(Mock()) as other:
        urls = [one.url, f"{other.root}/embed"]
        ran = run(urls, HELLO, "--model", "a", "--model", "b", repeats=3)
        result = stored(tmp_path)
        assert [trial["round"] for trial in result["trials"]] == [0, 0, 1, 1, 2, 2]
        (tmp_path / "r/result.json").write_text(
            json.dumps(result | {"finished": False, "trials": result["trials"][:3]})
        )
        changed = run(urls, HELLO, "--model", "c", "--resume", repeats=3)
        resumed = command("run", "--resume", "--out", "r")
    assert [policy["policy"] for policy in ran.json["policies"]] == urls
    assert one.bodies[0]["model"] == "a"
    assert list(other.bodies[-1]) == ["inputs"]
    assert (changed.status, resumed.status) == (2, 0)
    assert stored(tmp_path)["trials"][:3] == result["trials"][:3]
    assert len(stored(tmp_path)["trials"]) == 6


def test_the_key_is_sent_and_never_kept(run, tmp_path, monkeypatch):
    async def guard(_mock, request, texts):
        sent = request.headers.get("Authorization")
        if sent != "Bearer sk-right" or texts[0].endswith("private"):
            return web.Response(status=401, text=f"{sent} may not embed {texts}")
        return None

    with serving(Mock(respond=guard)) as mock:
        monkeypatch.setenv("BATCH_BUDGET_API_KEY", "sk-wrong")
        wrong = run([mock.url], HELLO)
        monkeypatch.setenv("BATCH_BUDGET_API_KEY", "sk-two\nlines")
        broken = run([mock.url], HELLO)
        monkeypatch.setenv("BATCH_BUDGET_API_KEY", "sk-right\n")
        right = run([mock.url], [*HELLO, {"text": f"{START}private"}])
    assert (wrong.status, broken.status, right.status) == (2, 2, 0)
    assert "BATCH_BUDGET_API_KEY" in wrong.err
    assert first_run(right)["reasons"] == {"rejected": {"http_401": 1}}
    seen = "".join(r.out + r.err for r in (wrong, broken, right)) + json.dumps(stored(tmp_path))
    assert "sk-" not in seen
    assert "private" not in seen


@pytest.mark.parametrize(
    "form",
    [
        "http://me:hunter2@{host}/v1/embeddings",
        "http://{host}/v1/embeddings?api-key=hunter2",
        "http://{host}/v1/embeddings?hunter2",
        "http://{host}/v1/embeddings#hunter2",
        "me:hunter2@{host}/v1/embeddings",
        "ftp://{host}/hunter2",
        "http://{host}0000/hunter2",
        "http://[/hunter2",
        "",
    ],
)
def test_a_url_that_is_broken_or_may_hold_a_secret_is_refused_unrepeated(run, tmp_path, form):
    with serving(Mock()) as mock:
        ran = run([mock.url, form.format(host=mock.root.removeprefix("http://"))], HELLO)
    assert (ran.status, mock.calls) == (2, [])
    assert "--url" in ran.err
    assert "hunter2" not in ran.err
    assert not (tmp_path / "r").exists()


def test_a_server_that_is_down_is_the_machines_fault(run, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ran = run([f"http://127.0.0.1:{closed.getsockname()[1]}/embed"], HELLO)
    assert ran.status == 3
    assert "Start the server" in ran.err
    with serving(Mock()) as mock:
        assert run([mock.url.replace("http:", "https:")], HELLO).status == 3
        assert "full URL" in run([f"{mock.root}/v1"], HELLO).err
    assert not (tmp_path / "r").exists()


def test_a_server_that_goes_down_during_a_run_is_a_finding(run):
    async def dies(mock, request, _texts):
        if len(mock.calls) > 5:
            request.transport.close()

    with serving(Mock(respond=dies)) as mock:
        ran = run([mock.url], HELLO, repeats=2)
    assert ran.json["policies"][0]["runs"][1]["reasons"] == {"failed": {"connection_lost": 1}}


def test_a_server_that_does_not_know_the_manifests_name_is_asked_without_it(run):
    async def strict(mock, *_):
        return web.Response(status=404) if "model" in mock.bodies[-1] else None

    with serving(Mock(model=MiniLM(), respond=strict)) as mock:
        assert run([mock.url], HELLO, manifest="minilm").status == 0
        named = run([mock.url], HELLO, "--force", "--model", "other")
    assert mock.bodies[0]["model"] == "minilm"
    assert named.status == 2
    assert "--model" in named.err


@pytest.mark.parametrize(
    "words",
    [
        "run --trace article --policy single",
        "run --trace article --workers 1",
        "run --trace article --threads 1",
        "run --trace article --max-queue 4",
        "run --trace article --batch-timeout-ms 5",
        "run --trace article --fault die@5",
        "run --trace article --objective peak-rss",
        "run --trace article --model a --model b",
        "verify --inject swap",
        "verify --retrieval x.json",
        "verify --truncate-at 64",
        "verify --manifest minilm --manifest minilm-int8",
    ],
)
def test_a_flag_that_means_nothing_for_a_server_is_an_error(command, words):  # noqa: F811
    with serving(Mock()) as mock:
        ran = command(*words.split(), "--url", mock.url)
    assert (ran.status, mock.calls) == (2, [])
    assert words.split()[-2] in ran.err


@pytest.mark.parametrize("flag", ["--model=a", "--timeout-ms=5", "--tolerance=0"])
def test_a_servers_flag_needs_a_url(command, flag):  # noqa: F811
    ran = command("verify", flag)
    assert ran.status == 2
    assert "Add --url" in ran.err


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.just(10**400) | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["data", "index", "embedding"]), inner)
    ),
)
_ENTRIES = st.lists(st.fixed_dictionaries({"index": st.integers(0, 2), "embedding": _JSON}))


@given(
    _JSON | _ENTRIES | st.fixed_dictionaries({"data": _ENTRIES, "embeddings": _JSON}),
    st.sampled_from(["openai", "tei", "ollama"]),
)
def test_any_reply_gives_each_input_a_vector_or_a_reason(reply, protocol):
    route = Route("http://host", protocol=protocol)
    rows = route.reply(200, json.dumps(reply).encode(), 3).rows
    assert len(rows) == 3
    assert all(row if isinstance(row, str) else row.dtype == np.float32 for row in rows)


@given(st.permutations(range(6)))
def test_results_are_put_in_order_by_index(order):
    data = [{"index": index, "embedding": [index]} for index in order]
    reply = Route("http://host/embeddings").reply(200, json.dumps({"data": data}).encode(), 6)
    assert [row[0] for row in reply.rows] == list(range(6))


def test_only_a_whole_value_of_a_request_stands_for_the_texts():
    request = {"$texts": 'say "$texts', "all": ["$texts", "$texts"], "one": "$text?"}
    route = Route("http://host", protocol="own", own=parse_api(json.dumps(request), None))
    assert json.loads(route.body(["$text", "\\1"])) == request | {"all": [["$text", "\\1"]] * 2}


def test_servers_alternate_in_blocks_and_no_backlog_is_cut_short(monkeypatch):
    monkeypatch.setattr(runner, "_BLOCK_NS", 1)
    order, second_came = [], asyncio.Event()

    async def hold_the_first_for_the_second(_mock, _request, texts):
        order.append(texts[0])
        if texts[0] == "a1":
            second_came.set()
        if texts[0] == "a0":
            await second_came.wait()

    def replay(name):
        calls = [Post([f"{name}{n}"], n * NS_PER_S // 2, 20 * NS_PER_S) for n in range(3)]
        return Route(mock.url), calls, lambda _, reply: ends.append(reply.end_ns)

    ends = []
    with serving(Mock(respond=hold_the_first_for_the_second)) as mock:
        play_in_blocks([replay("a"), replay("b")], list)
    assert order == ["a0", "a1", "b0", "a2", "b1", "b2"]
    assert len(ends) == 6


def test_a_traces_calls_go_out_whole(run):
    rows = [{"text": START + text, "call": "both"} for text in ("a", "b")]
    rows += [{"text": "sooner", "call": "both", "deadline_ms": 20_000}]
    rows += [{"text": "the longest one"}, {"text": "later", "call": "both", "arrival_ms": 5}]
    with serving(Mock()) as mock:
        ran = run([mock.url], rows)
    assert first_run(ran)["outcomes"]["completed"] == first_run(ran)["equality"]["compared"] == 5
    assert [[text[-1] for text in call] for call in mock.calls if len(call) > 1] == [["a", "b"]]


@pytest.mark.parametrize(
    ("protocol", "status", "words", "outcome", "reason"),
    [
        ("ollama", 503, "", "rejected", "queue_full"),
        (
            "openai",
            503,
            "server busy.  maximum pending requests exceeded",
            "rejected",
            "queue_full",
        ),
        ("openai", 503, "Loading model", "failed", "http_503"),
        ("openai", 500, "input (602 tokens) is too large to process.", "rejected", "too_large"),
        *(
            ("tei", status, words, "rejected", reason)
            for status in (413, 422)
            for words, reason in [
                ("batch size 150 > maximum allowed batch size 32", "too_many_inputs"),
                ("`inputs` must have less than 512 tokens. Given: 602", "too_large"),
            ]
        ),
        ("tei", 422, "missing field `inputs`", "rejected", "http_422"),
        ("ollama", 500, "model failed to load", "failed", "http_500"),
    ],
)
def test_a_refusal_under_a_failures_status_is_a_refusal(protocol, status, words, outcome, reason):
    body = json.dumps({"error": {"message": words}}).encode()
    reply = Route("http://host", protocol=protocol).reply(status, body, 1)
    assert reply.outcome() == (outcome, reason)


@pytest.mark.parametrize(
    "reply",
    ["<html>", '{"embedding": []}', '[{"index": 0, "embedding": [[1.0], [2.0]]}]'],
    ids=["a page", "Ollama's old route", "llama.cpp without pooling"],
)
def test_a_greeting_that_cannot_be_read_ends_the_command(run, tmp_path, reply):
    async def respond(*_):
        return web.Response(text=reply)

    with serving(Mock(respond=respond)) as mock:
        ran = run([mock.url], HELLO)
    assert (ran.status, len(mock.calls)) == (2, 1)
    assert "cannot be read" in ran.err
    assert not (tmp_path / "r").exists()


def test_ollama_without_a_known_model_gets_advice_on_the_model_alone(run):
    with serving(Mock()) as mock:
        ran = run([f"{mock.root}/api/embed"], HELLO)
    assert ran.status == 2
    assert "ollama list" in ran.err
    assert "full URL" not in ran.err


def test_tei_under_ollamas_path_is_still_understood(run, tmp_path):
    with serving(Mock(routes={"/api/embed": "tei"})) as mock:
        assert run([f"{mock.root}/api/embed"], HELLO).status == 0
    assert stored(tmp_path)["plan"]["policies"][0]["settings"]["protocol"] == "tei"


def test_a_manifests_rules_go_with_each_call():
    manifest = load_manifest("minilm")
    other = replace(manifest, normalize=False, overlong="truncate", truncation_side="left")

    def body(protocol, manifest):
        return json.loads(Route("http://host", "m", None, protocol, manifest).body(["a"]))

    assert body("tei", manifest) == {"inputs": "a", "normalize": True, "truncate": False}
    cut = {"normalize": False, "truncate": True, "truncation_direction": "Left"}
    assert body("tei", other) == {"inputs": "a", **cut}
    assert body("ollama", manifest) == {"input": ["a"], "model": "m", "truncate": False}
    assert body("openai", other) == {"input": "a", "model": "m", "encoding_format": "float"}
