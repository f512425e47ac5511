"""Which prompt a text gets: in `embed`, a batcher, the server and a retrieval check."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

import harness
from harness.model.manifest import InputType
from harness.model.model import load_manifest
from harness.system.errors import InputError
from tests.serving.test_serve import answer, serving

E5 = {"query": "query: ", "passage": "passage: "}
TEXT = "Where is the pump?"


@pytest.fixture(scope="module")
def e5(miniature, tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "minilm.toml"
    path.write_text(miniature.read_text() + '[prompts]\nquery = "query: "\npassage = "passage: "\n')
    return path


@pytest.fixture(scope="module")
def expected(miniature):
    prompts = E5 | {"none": ""}
    vectors = harness.embed([each + TEXT for each in prompts.values()], manifest=miniature)
    assert np.abs(np.diff(vectors, axis=0)).max(axis=1).min() > 1e-3
    return {name: pytest.approx(row, abs=1e-5) for name, row in zip(prompts, vectors, strict=True)}


@pytest.mark.parametrize(
    ("prefix", "prompts", "needs_name", "query", "document"),
    [
        ("", E5, True, "query: ", "passage: "),
        ("", E5 | {"document": ""}, True, "query: ", "passage: "),
        ("", {"search_query": "q", "search_document": "d"}, True, "q", "d"),
        ("query: ", E5, False, "query: ", "passage: "),
        ("", {"query": "q", "document": ""}, False, "q", ""),
        ("", {"query": "q"}, False, "q", ""),
        ("q", {"query": "q"}, False, "q", ""),
    ],
)
def test_each_kind_of_text_gets_its_own_prompt(prefix, prompts, needs_name, query, document):
    manifest = replace(load_manifest("minilm"), prefix=prefix, prompts=prompts)
    assert manifest.needs_prompt_name == needs_name
    names = (None, "none", InputType("query"), InputType("document"))
    assert [manifest.prompt(name) for name in names] == [prefix, "", query, document]


@pytest.mark.parametrize("prompts", [{}, {"query": "q"}, {"clustering": "c"}])
def test_a_prefix_is_not_taken_for_the_documents_prompt(prompts):
    manifest = replace(load_manifest("minilm"), prefix="p", prompts=prompts)
    with pytest.raises(InputError, match="no prompt named 'document'"):
        manifest.prompt(InputType("document"))


def test_embed_needs_a_choice_and_records_it(e5, expected, cli, tmp_path):
    (tmp_path / "t.txt").write_text(TEXT)
    command = ("embed", "t.txt", "--manifest", e5, "--out", "v.npy", "--force", "--json")
    ran = cli(*command)
    assert (ran.status, "--prompt-name" in ran.err) == (2, True)
    with pytest.raises(InputError, match="query, passage or none"):
        harness.embed([TEXT], manifest=e5)
    for name, prompt in (("passage", "passage: "), ("none", "")):
        ran = cli(*command, "--prompt-name", name)
        assert (ran.json["prompt_name"], ran.json["prompt"]) == (name, prompt)
        assert np.load(tmp_path / "v.npy")[0] == expected[name]


def test_a_batchers_prompt_is_for_calls_that_name_none(e5, expected):
    with pytest.raises(InputError, match="Did you mean passage"):
        harness.Batcher("single", e5, prompt_name="pasage")
    with harness.Batcher("single", e5, prompt_name="passage") as batcher:
        for name in (None, "query", "none"):
            assert (
                batcher.embed_blocking([TEXT], prompt_name=name)[0] == expected[name or "passage"]
            )


def test_a_call_to_the_server_chooses_in_one_of_three_ways(e5, expected, tmp_path):
    with serving(tmp_path, "--policy", "single", "--manifest", e5) as server:

        def call(**keys):
            body = json.dumps({"input": TEXT} | keys).encode()
            return answer(server.send(body, "/v1/embeddings"))

        for name, keys in [
            ("query", {"prompt_name": "query"}),
            ("passage", {"model": "minilm:passage"}),
            ("none", {"model": "minilm:none"}),
            ("query", {"input_type": "search_query"}),
            ("passage", {"input_type": "document"}),
            ("query", {"model": "minilm:query", "input_type": "query"}),
        ]:
            assert np.array(call(**keys)[1]["data"][0]["embedding"]) == expected[name]
        for keys in [
            {},
            {"model": "minilm:latest"},
            {"input_type": "clustering"},
            {"input_type": 1},
            {"model": "minilm:query", "prompt_name": "passage"},
        ]:
            assert call(**keys)[0] == 400
        assert call(model="other:query")[0] == 404


def test_retrieval_gives_questions_and_passages_their_own_prompts(e5, monkeypatch, tmp_path):
    from harness.tools.retrieval import scoring

    seen, rank = [], scoring.rank
    monkeypatch.setattr(scoring, "rank", lambda *given: seen.append(given) or rank(*given))
    paragraph = {"context": "The pump is in the hall.", "qas": [{"question": TEXT}]}
    (path := tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": [paragraph]}]})
    )
    harness.verify(manifest=e5, policy="single", retrieval=path)
    for found, text, name in zip(seen[0], (TEXT, paragraph["context"]), E5, strict=False):
        assert found == pytest.approx(
            harness.embed([text], manifest=e5, prompt_name=name), abs=1e-5
        )


def test_a_served_result_takes_a_default_prompt_and_lists_the_others(e5, expected, tmp_path):
    harness.run(
        trace="article", load=50, manifest=e5, policy="single", repeats=1, out=tmp_path / "r"
    )
    with serving(tmp_path, "--from", "r", "--prompt-name", "passage") as server:
        assert (
            np.array(server.ask({"input": TEXT})[1]["data"][0]["embedding"]) == expected["passage"]
        )
        assert server.ask({"inputs": "a"}, "/tokenize")[1][0][1]["text"] == "passage"
        listed = [model["id"] for model in server.ask(None, "/v1/models")[1]["data"]]
        assert listed == ["minilm", "minilm:query", "minilm:passage"]


@pytest.mark.slow
def test_tune_confirms_such_a_model_on_its_real_server(e5, cli):
    few = ("--candidates", 1, "--finalists", 1, "--repeats", 1, "--workers", 1, "--threads", 1)
    ran = cli("tune", "--trace", "article", "--manifest", e5, "--slo", "p95=5000", *few, "--json")
    assert ran.json["tuning"]["sizing"]["basis"] == "served"
