import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from tests.tools.blackbox.quick import run_script
from tests.tools.blackbox.remote.mock_server import Hashed, MiniLM, Mock, command, serving  # noqa: F401


@pytest.fixture
def verify(command, only):  # noqa: F811
    def run(mock, *flags, path="/v1/embeddings", topics="similar_texts", script=False, cases=6):
        only(*topics.split(), hangs="--timeout-ms" in flags, cases=cases)
        with serving(mock):
            ran = command("verify", "--url", mock.root + path, "--json", *flags)
            if script:
                assert run_script(ran.json["reproducer"]["path"])[0] == 1
            return ran

    return run


def equality(ran):
    return ran.json["policies"][0]["runs"][0]["equality"]


def problems(ran):
    return {mismatch["problem"] for mismatch in equality(ran)["mismatches"]}


def test_a_sound_server_passes_against_the_local_reference(verify):
    mock = Mock(model=MiniLM())
    ran = verify(mock, topics="text_lengths unusual_texts")
    assert ran.status == 0
    assert equality(ran)["reference"] == "manifest minilm, one by one"
    assert equality(ran)["compared"] > 20
    assert equality(ran)["hidden_swaps"] == 0
    assert ran.json["policies"][0]["runs"][0]["reasons"]["rejected"]["overlong"] >= 2
    assert {"deadlines", "worker_death", "drain"} <= set(ran.json["not_tested"])
    assert "may overload" in ran.err


@pytest.mark.parametrize(("fault", "path"), [("base64", "/v1/embeddings"), (None, "/embed")])
def test_a_server_that_no_manifest_fits_is_its_own_reference(verify, fault, path):
    ran = verify(Mock(fault), path=path)
    assert ran.status == 0
    assert equality(ran)["reference"] == "the server's own answers, one by one"
    assert equality(ran)["compared"] > 20
    assert "does not answer as manifest minilm would" in ran.err
    assert ran.json["provenance"]["manifest"] is None


@pytest.mark.parametrize(
    ("fault", "problem", "words"),
    [
        ("swaps", "misplaced", "holds the vector of"),
        ("swaps_callers", "misplaced", "holds the vector of"),
        ("repeats", "misplaced", "holds the vector of"),
        ("drops", "missing_result", "missing result"),
        ("repeats_index", "repeated_index", "repeated index"),
        ("no_index", "missing_index", "missing index"),
        ("counts_from_one", "unknown_index", "unknown index"),
        ("null", "null_result", "null result"),
        ("null_components", "null_components", "null components"),
        ("nan", "not_finite", "not finite"),
        ("short", "wrong_size", "wrong size"),
        ("zero", "zero", "zero"),
        ("truncates", "silently_truncated", "silently truncated"),
        ("truncates_left", "silently_truncated", "silently truncated"),
        ("depends_on_call", "depends_on_its_batch", "depends on its batch"),
        ("depends_on_load", "depends_on_its_batch", "depends on its batch"),
        ("refuses_neighbours", "refused_for_a_neighbour", "refused for a neighbour"),
        ("crashes", "http_500", "http 500"),
    ],
)
def test_each_fault_fails_and_is_named(verify, fault, problem, words):
    topics = {"truncates": "text_lengths", "refuses": "unusual_texts"}
    topic = topics.get(fault.partition("_")[0], "concurrent_calls")
    script = fault in ("swaps", "repeats_index", "truncates", "refuses_neighbours")
    ran = verify(Mock(fault), "--manifest", "none", topics=topic, script=script, cases=12)
    assert ran.status == 1
    assert problem in problems(ran)
    assert words in ran.json["verdict"]["sentence"]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("truncates", "silently_truncated"),
        pytest.param("truncates_early", "silently_truncated", marks=pytest.mark.slow),
        pytest.param("truncates_left", "silently_truncated", marks=pytest.mark.slow),
        pytest.param("longer_limit", "overlong_yet_answered", marks=pytest.mark.slow),
        pytest.param("swaps", "misplaced", marks=pytest.mark.slow),
        pytest.param("depends_on_call", "depends_on_its_batch", marks=pytest.mark.slow),
    ],
)
def test_faults_are_named_against_the_local_reference_too(verify, fault, problem):
    topics = "text_lengths unusual_texts"
    ran = verify(Mock(fault, MiniLM()), "--manifest", "minilm", topics=topics, script=True)
    assert (ran.status, problems(ran)) == (1, {problem})


def test_a_missing_row_of_embed_spoils_its_whole_call(verify):
    ran = verify(Mock("drops"), "--manifest", "none", path="/embed")
    assert (ran.status, problems(ran)) == (1, {"missing_result"})
    assert equality(ran)["failed"] == ran.json["verifications"][0]["reach"]["most_texts"] * 2


def test_a_server_that_hangs_on_an_overlong_text_among_short_ones_fails(verify):
    ran = verify(Mock("hangs"), "--manifest", "none", "--timeout-ms", 700, topics="unusual_texts")
    assert (ran.status, problems(ran)) == (1, {"timeout"})
    assert len(ran.json["reproducer"]["calls"][0]["texts"]) == 2


def test_truncation_can_be_allowed_but_ignoring_the_text_cannot(verify):
    flags = "--manifest", "none", "--allow-truncation"
    assert verify(Mock("truncates"), *flags, topics="text_lengths").status == 0
    assert verify(Mock("constant"), *flags, topics="text_lengths").status == 1


def test_a_wider_tolerance_lets_rounding_pass(verify):
    ran = verify(Mock("depends_on_call"), "--manifest", "none", "--tolerance", 0.01)
    assert ran.status == 0
    assert equality(ran)["max_abs_diff"] == pytest.approx(0.002, rel=0.01)


def test_a_server_that_refuses_everything_has_not_passed(verify):
    async def busy(*_):
        return web.Response(status=429)

    ran = verify(Mock(respond=busy), "--manifest", "none", "--budget-s", 0.3)
    assert ran.status == 1
    assert "no request got a vector" in ran.json["verdict"]["sentence"]


def test_a_users_trace_goes_in_calls_of_several_sizes(verify, tmp_path):
    rows = [{"arrival_ms": n, "text": f"secret number {n}"} for n in range(17)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mock = Mock("crashes")
    ran = verify(mock, "--manifest", "none", "--trace", "t.jsonl", "--out", "r")
    assert ran.status == 1
    assert sorted(len(call) for call in mock.calls if call[1:] and "secret" in call[0]) == [2, 4, 8]
    assert "secret" not in ran.out + ran.err + (tmp_path / "r/result.json").read_text()


def test_a_named_manifest_is_never_dropped_for_another_model(verify, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"arrival_ms": 0, "text": "Where is the pump?"}')
    ran = verify(
        Mock(model=Hashed()), "--manifest", "minilm", "--trace", "t.jsonl", topics="lone_calls"
    )
    assert (ran.status, problems(ran)) == (1, {"wrong_size"})
    assert "--manifest none" in ran.err


def test_a_vector_that_the_server_will_not_give_again_alone_has_not_passed(verify, tmp_path):
    async def only_in_company(_mock, _request, texts):
        return web.Response(status=500) if texts == ["b"] else None

    rows = [{"arrival_ms": 0, "text": text} for text in ("first", "b", "c")]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ran = verify(Mock(respond=only_in_company), "--manifest", "none", "--trace", "t.jsonl")
    assert (ran.status, problems(ran)) == (1, {"no_answer_alone"})


def test_a_connection_that_is_dropped_with_no_crowd_is_a_failed_call(verify):
    async def hangs_up(_mock, request, texts):
        if len(texts) > 1:
            request.transport.close()

    ran = verify(Mock(respond=hangs_up), "--manifest", "none", topics="call_sizes")
    assert "a call failed (connection lost)" in ran.json["verdict"]["sentence"]


def test_a_500_for_a_lone_surrogate_is_a_refusal(verify):
    async def chokes(_mock, _request, texts):
        return web.Response(status=500) if "\ud800" in "".join(texts) else None

    ran = verify(Mock(respond=chokes), "--manifest", "none", topics="unusual_texts")
    assert (ran.status, equality(ran)["passed"]) == (0, True)
    assert ran.json["policies"][0]["runs"][0]["reasons"]["rejected"]["not_text"] == 1


@pytest.mark.parametrize("path", ["/api/embed", "/embeddings"])
def test_ollamas_and_llama_cpps_own_routes_pass(verify, path):
    ran = verify(Mock(), "--manifest", "none", "--model", "m", path=path)
    assert ran.status == 0
    assert equality(ran)["compared"] > 20


@pytest.mark.slow
def test_a_server_that_hangs_only_above_512_tokens_fails(verify):
    ran = verify(
        Mock("hangs_above_512"), "--manifest", "none", "--timeout-ms", 700, topics="unusual_texts"
    )
    assert (ran.status, problems(ran)) == (1, {"timeout"})
    assert ran.json["reproducer"]["trigger"] in ("unusual_text", "refused_text")


def test_a_stock_tei_is_told_the_manifests_rule_or_else_the_flag_is_named(verify):
    told = Mock("truncates_unless_told", MiniLM())
    assert verify(told, path="/embed", topics="unusual_texts").status == 0
    mock = Mock("truncates_unless_told")
    ran = verify(mock, path="/embed", topics="text_lengths", cases=12)
    assert (ran.status, problems(ran)) == (1, {"silently_truncated"})
    assert "--allow-truncation" in ran.json["verdict"]["sentence"]
    assert set(mock.bodies[-1]) == {"inputs"}  # The manifest that did not fit has no say.


@pytest.fixture
def texts(tmp_path):
    rows = [{"arrival_ms": 0, "tokens": tokens} for tokens in (9, 10, 11, 12, 13, 129)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--trace", "t.jsonl"


def test_rounding_is_named_with_a_tolerance_that_passes(verify, texts):
    ran = verify(Mock(model=MiniLM(), rounds=True), *texts, topics="lone_calls")
    assert (ran.status, problems(ran)) == (1, {"rounding"})
    assert "--tolerance 0.0005 would pass" in ran.json["verdict"]["sentence"]
    assert "Wrong" not in ran.err
    wider = "--tolerance", 0.0005
    assert (
        verify(Mock(model=MiniLM(), rounds=True), *texts, *wider, topics="lone_calls").status == 0
    )


@pytest.mark.parametrize(
    ("fault", "problem"), [("swaps", "misplaced"), ("truncates_early", "silently_truncated")]
)
def test_rounding_hides_no_fault(verify, texts, fault, problem):
    ran = verify(Mock(fault, MiniLM(), rounds=True), *texts, topics="lone_calls")
    assert problems(ran) == {"rounding", problem}
    assert equality(ran)["rounding_tolerance"] == 0.0005


def test_a_traces_own_calls_stay_whole(verify, tmp_path):
    rows = [{"arrival_ms": 0, "text": text, "call": "one"} for text in "abc"]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mock = Mock()
    assert verify(mock, "--manifest", "none", "--trace", "t.jsonl").status == 0
    assert ["a", "b", "c"] in mock.calls


def test_a_swap_is_said_before_truncation_however_much_more_of_that_there_is(verify):
    class Both(Mock):
        async def _answer(self, texts, route, body):
            return await super()._answer(texts[::-1], route, body)

    ran = verify(Both("truncates"), "--manifest", "none", topics="text_lengths")
    assert equality(ran)["mismatches"][0]["problem"] == "misplaced"
    assert "holds the vector of" in ran.json["verdict"]["sentence"]
    assert "manifest" not in ran.json["next_steps"][0]["change"]


def test_a_server_that_waits_for_a_full_batch_is_at_fault_and_is_not_down(verify):
    async def no_timer(mock, *_):
        while len(mock.open) < 8:
            await asyncio.sleep(0.001)

    ran = verify(Mock(respond=no_timer), "--manifest", "none", "--timeout-ms", 500)
    assert (ran.status, ran.json["reproducer"]["trigger"]) == (1, "lone_call")


def home_made(shape, fault=None):
    class HomeMade(Mock):
        async def handle(self, request):
            body = await request.json()
            self.bodies.append(body)
            if "q" not in body:
                return web.Response(status=422)
            texts = body["q"]["all"] if "all" in body["q"] else [body["q"]["one"]]
            rows = [self.model.vector(text).tolist() for text in texts]
            return web.json_response(shape(rows[::-1] if fault else rows))

    return HomeMade()


MANY, ONE = '{"q": {"all": "$texts"}, "fast": true}', '{"q": {"one": "$text"}}'


@pytest.mark.parametrize(
    ("request_", "response", "shape"),
    [
        (MANY, "out.*.v", lambda rows: {"out": [{"v": row} for row in rows]}),
        (MANY, ".", lambda rows: rows),
        (ONE, "0.vector", lambda rows: [{"vector": rows[0]}]),
    ],
)
def test_a_home_made_api_is_verified_and_measured(verify, command, request_, response, shape):  # noqa: F811
    flags = "--request", request_, "--response", response
    assert verify(home_made(shape), *flags, topics="lone_calls").status == 0
    if request_ == MANY:
        assert verify(home_made(shape, "swaps"), *flags, script=True).status == 1
    Path("t.jsonl").write_text('{"arrival_ms": 0, "text": "a", "call": "both"}\n' * 2)
    with serving(home_made(shape)) as mock:
        ran = command(
            "run", "--trace", "t.jsonl", "--url", mock.url, *flags, "--repeats=1", "--json"
        )
    assert (ran.status, equality(ran)["compared"]) == (0, 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--request", '{"texts": ""}'), "single quotes"),
        (("--request", "{texts: $texts}"), "not JSON"),
        (("--request", '{"texts": "$texts"}'), "answers 422"),
        (("--request", MANY, "--response", "vector"), "keys are: vectors"),
        (("--request", MANY, "--response", "vectors.0"), "not to a list of vectors"),
        (("--request", MANY, "--response", "vectors[*]"), "not a dotted path"),
        (("--response", "vectors"), "Add --request"),
    ],
)
def test_a_mistake_in_describing_an_api_is_named(verify, flags, words):
    ran = verify(home_made(lambda rows: {"vectors": rows}), *flags)
    assert (ran.status, words in ran.err) == (2, True), ran.err
