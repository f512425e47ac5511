"""A model's files are followed or refused: nothing that changes a vector passes in silence."""

import json
import re
import shutil
import subprocess
import sys

import ml_dtypes
import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from harness.model.download import sha256_of
from harness.model.manifest import Manifest, read_manifest
from harness.model.model import load_manifest
from harness.model.pooling import shorten
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.system.errors import InputError
from harness.tools.pin import init as int8
from harness.tools.pin.infer import infer
from harness.tools.pin.init import pin
from harness.tools.pin.settings import Setting
from harness.tools.pin.source import open_source
from tests.model.tiny import SAVED, engine_for, expected_of, write_graph

SENTENCE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Copies a saved model to `model`, with keys of its JSON files changed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))

    def copy(name, changes=None):
        folder = shutil.copytree(SAVED / name, tmp_path / "model")
        for file, keys in (changes or {}).items():
            old = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
            (folder / file).write_text(json.dumps(old | keys if isinstance(keys, dict) else keys))
        return folder

    return copy


def modules(*kinds):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    return [{"type": f"sentence_transformers.{k}", "path": paths.get(k, "none")} for k in kinds]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bert", {"config.json": {"model_type": "t5"}}, 'model_type is "t5"'),
        ("bert", {"config.json": {"position_embedding_type": "alibi"}}, 'type = "alibi"'),
        ("bert", {"config.json": {"is_decoder": True}}, "is_decoder = true"),
        ("bert", {"config.json": {"hidden_act": "mish"}}, 'hidden_act = "mish"'),
        ("bert", {"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "code of its own"),
        ("bert", {"config.json": {"num_attention_heads": 3}}, "no multiple"),
        ("bert", {"config.json": {"hidden_size": "16"}}, "hidden_size"),
        ("bert", {"adapter_config.json": {}}, "adapter"),
        ("qwen3", {"config.json": {"rope_scaling": {"type": "yarn"}}}, "rope_scaling"),
        ("qwen3", {"config.json": {"rope_parameters": {"rope_type": "yarn"}}}, "yarn"),
        ("qwen3", {"config.json": {"use_sliding_window": True}}, "use_sliding_window"),
        ("qwen3", {"config.json": {"quantization_config": {"bits": 4}}}, "quantization_config"),
    ],
)
def test_what_no_description_computes_gets_its_cause_and_the_export_recipe(
    copy, name, changes, message
):
    copy(name, changes)
    with pytest.raises(InputError, match=f"(?s){re.escape(message)}.*optimum-cli export onnx"):
        pin("model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SENTENCE: {"novelty": 1}}, "novelty = 1"),
        ({SENTENCE: {"query_length": 8}}, "query_length = 8"),
        ({SENTENCE: {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
        ({SENTENCE: {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers"),
        ({SENTENCE: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "text.add_"),
        ({SENTENCE: {"modality_config": {"message": {"method": "forward"}}}}, "config.message"),
        ({SENTENCE: {"max_seq_length": "long"}}, f"cannot read {SENTENCE}"),
        ({"1_Pooling/config.json": {"temperature": 2}}, "temperature = 2"),
        ({"2_Dense/config.json": {"activation_function": "own.Tanh"}}, "activation Tanh"),
        ({"2_Dense/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({"2_Dense/config.json": {"out_features": 5}}, "tensor linear.weight"),
        ({"2_Dense/config.json": {"bias": False}}, "tensor linear.bias"),
        ({"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, "a LayerNorm module"),
        ({"modules.json": modules("Transformer", "Pooling", "Normalize", "Dense")}, "Dense module"),
        ({"modules.json": modules("Transformer", "Pooling", "Dense", "Dense")}, "and gets 12"),
        ({MODEL: {"default_prompt_name": "lost"}}, "no such prompt"),
        ({MODEL: {"truncate_dim": 0}}, "truncate_dim"),
        ({MODEL: {"model_type": "CrossEncoder"}}, "not an embedding model"),
        (
            {"modules.json": [], "1_Pooling/config.json": None}
            | {"config.json": {"architectures": ["BertForSequenceClassification"]}},
            "calls it a BertForSequenceClassification. A reranker",
        ),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(copy, builds, changes, message):
    folder = copy("dense", changes)
    if changes.get("modules.json") == []:
        shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(InputError, match=re.escape(message)):
        pin("model")
    assert not folder.with_suffix(".toml").exists()


@pytest.mark.parametrize(
    ("file", "key"), [(MODEL, "novelty"), ("tokenizer_config.json", "split_special_tokens")]
)
def test_a_doubtful_setting_is_a_marked_assumption(copy, builds, file, key):
    copy("bert", {file: {key: True}})
    pinned = pin("model")
    assert [note for note in pinned.doubts if key in note and note in pinned.notes]
    assert re.match(f"# Assumed .*{key}", pinned.path.read_text())


def test_safetensors_go_before_an_onnx_file_unless_they_cannot_or_it_is_asked_for(copy, builds):
    folder = copy("bert")
    write_graph(folder / "onnx" / "model.onnx")
    assert pin("model").manifest.config
    assert not pin("model", force=True, onnx_file="onnx/model.onnx").manifest.config
    (folder / "config.json").write_text('{"model_type": "t5"}')
    assert "onnx/model.onnx is pinned, since" in pin("model", force=True).notes[-1]


def test_a_pooling_that_we_lack_is_left_only_to_a_graph_that_pools(copy):
    folder = copy("bert", {"1_Pooling/config.json": {"pooling_mode": "max"}})
    write_graph(folder / "onnx" / "model.onnx")
    with pytest.raises(InputError, match="pools by max"):
        pin("model")
    write_graph(folder / "onnx" / "model.onnx", output="sentence_embedding")
    settings = infer(open_source("model")).settings
    assert settings["pooling"] == Setting("none", "the graph pools")
    assert settings["output"].value == "sentence_embedding"


def test_a_pickle_is_never_loaded(copy):
    folder = copy("bert")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"(?s)never loaded.*optimum-cli"):
        pin("model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 25}, r"tensor bert.encoder.layer.0.intermediate.*\[25, 16\]"),
        ({"num_hidden_layers": 3}, r"model.safetensors has no tensor bert.encoder.layer.2"),
        ({"num_hidden_layers": 1}, r"holds tensor bert.encoder.layer.1"),
    ],
)
def test_weights_of_another_model_are_named(copy, builds, changes, message):
    copy("bert", {"config.json": changes})
    with pytest.raises(InputError, match=message):
        pin("model")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda t: t * np.nan, "holds NaN"), (lambda t: t.astype(np.int8), "is I8")],
)
def test_a_tensor_that_cannot_be_used_is_named(copy, builds, spoil, message):
    file, name = copy("mpnet") / "model.safetensors", "encoder.layer.1.output.dense.weight"
    tensors = load_file(file)
    save_file(tensors | {name: spoil(tensors[name])}, file)
    with pytest.raises(InputError, match=f"tensor {name} in .*model.safetensors {message}"):
        pin("model")


def test_a_process_that_builds_no_graph_reads_bfloat16_too(tmp_path):
    """As a worker does a Dense module. In the builder, importing onnx would hide the fault."""
    save_file({"w": np.array([1.5, -2], ml_dtypes.bfloat16)}, tmp_path / "w")
    code = "from harness.model.tensors import *; print(Tensors(Path(input())).read('w', 2).sum())"
    given = {"input": str(tmp_path / "w"), "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **given) == "-0.5\n"


def test_a_truncated_or_missing_shard_is_named(copy, cli, builds):
    shard = copy("qwen3") / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    ran = cli("manifest", "init", "model")
    assert (ran.status, f"{shard.name} is truncated" in ran.err) == (2, True)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name}, which model lacks"):
        pin("model")


def test_layer_norms_may_have_their_names_of_2018(copy, builds):
    file = copy("bert") / "model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    manifest, (texts, by_prompt) = pin("model").manifest, expected_of("bert")
    (tokens,) = Tokenizer(manifest).encode(texts[4:5])
    found = engine_for(manifest).encode([tokens.ids], Layout.own())
    np.testing.assert_allclose(found, by_prompt[None][4:5], atol=1e-5)


def test_flags_set_overlong_prompts_and_int8_and_the_table_shows_them(copy, cli):
    copy("qwen3")
    flags = ["--overlong", "truncate", "--quantize", "int8-per-token", "--prompt", "my task=d=e "]
    ran = cli("manifest", "init", "model", *flags)
    assert re.search(r'overlong +"truncate" +given', ran.out)
    assert "Building the graphs of model: layer 1 of 2" in ran.err
    manifest = load_manifest("model.toml")
    assert (manifest.graph, manifest.quantize) == ("packed", "int8-per-token")
    assert manifest.prompts == {"query": "a b ", "passage": "c ", "document": "", "my task": "d=e "}
    ran = cli("manifest", "init", "model", "--force", "--prompt", "query")
    assert (ran.status, "NAME=TEXT" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("recall", "note"),
    [(None, "not been measured"), ((99.0, 98.5), "less than"), ((99.0, 97.9), "more than a point")],
)
def test_init_says_what_int8_costs_in_recall(copy, builds, monkeypatch, recall, note):
    digest = sha256_of(copy("mpnet") / "model.safetensors")
    monkeypatch.setattr(int8, "RECALL_AT_10", {digest: recall} if recall else {})
    assert note in pin("model", given={"quantize": "int8-per-token"}).notes[0]


def test_an_unknown_prompt_lists_the_known_ones():
    manifest = replace(load_manifest("minilm"), prompts={"query": "query: ", "passage": ""})
    tokenizer = Tokenizer(manifest)
    assert (tokenizer.count("a"), tokenizer.count("a", "query")) == (3, 5)
    with pytest.raises(InputError, match=r"Did you mean query\? Choose from: query, passage"):
        tokenizer.encode([], "quer")
    with pytest.raises(InputError, match="has none"):
        load_manifest("minilm").prompt("query")


def test_shorter_vectors_are_the_first_components_at_unit_length():
    minilm = load_manifest("minilm")
    vectors = np.array([[0.3, 0.4, 0.866], [0, 0, 1]], np.float32)
    np.testing.assert_allclose(shorten(vectors, 2, minilm), [[0.6, 0.8], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(shorten(vectors[0], 2, minilm), [0.6, 0.8], atol=1e-6)
    assert np.array_equal(shorten(vectors, 2, replace(minilm, normalize=False)), vectors[:, :2])
    assert shorten(vectors, 3, minilm) is vectors is shorten(vectors, None, minilm)


def test_an_onnx_files_size_comes_from_its_graph():
    minilm = load_manifest("minilm")
    assert engine_for(minilm).model.dimensions == 384
    assert engine_for(replace(minilm, truncate_dim=128)).model.dimensions == 128


def test_a_workload_that_the_model_cannot_read_gets_a_warning():
    tokenizer = Tokenizer(load_manifest("minilm"))
    plain, foreign = ([t.ids for t in tokenizer.encode([s, ""])] for s in ("a pump", "a 泵阀罐"))
    assert tokenizer.unknown_warning(plain) is tokenizer.unknown_warning([]) is None
    assert tokenizer.unknown_warning(foreign).startswith("75% of")


@pytest.mark.parametrize("name", ["modernbert", "qwen3"])
def test_a_rotary_model_is_not_limited_by_its_position_embeddings(copy, builds, name):
    copy(name, {"config.json": {"max_position_embeddings": 8}, SENTENCE: {"max_seq_length": 102}})
    manifest = pin("model", given={"overlong": "truncate"}).manifest
    texts, by_prompt = expected_of(name)
    rows = [tokens.ids for tokens in Tokenizer(manifest).encode(texts)]
    assert max(map(len, rows)) > 8
    found = engine_for(manifest).encode(rows, Layout.packed())
    np.testing.assert_allclose(found, by_prompt[None], atol=1e-5, rtol=0)


def test_a_chat_template_with_no_modules_is_refused_unless_the_user_pools(copy, builds):
    folder = copy("qwen3", {"tokenizer_config.json": {"chat_template": "{{ messages }}"}})
    assert not pin("model", out=folder / "with-modules.toml").doubts
    (folder / "modules.json").unlink()
    with pytest.raises(InputError, match="chat template and no modules"):
        pin("model")
    assert "without the chat template" in str(pin("model", given={"pooling": "last"}).doubts)


def test_outer_whitespace_adds_a_token_only_under_a_stored_manifest(copy, builds):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    kind = {"tokenizer_class": "XLMRobertaTokenizer"}
    copy(
        "xlm-roberta",
        {"tokenizer.json": {"pre_tokenizer": metaspace}, "tokenizer_config.json": kind},
    )
    manifest = pin("model").manifest
    new, old = Tokenizer(manifest), Tokenizer(replace(manifest, split_whitespace=False))
    assert {new.count(text) for text in ("a b", "a b ", " a b\n", "a \t b")} == {old.count("a b")}
    assert old.count("a b ") == old.count("a b") + 1


@pytest.mark.parametrize(
    "declared",
    [
        {"mask_token": "c"},
        {"additional_special_tokens": [{"content": "c", "lstrip": True}]},
        {"added_tokens_decoder": {"6": {"content": "c", "special": True}}},
    ],
)
def test_a_token_that_only_the_tokenizers_config_declares_is_kept_whole(copy, builds, declared):
    copy("bert", {"tokenizer_config.json": declared})
    manifest = read_manifest(pin("model").path)
    found, expected = Tokenizer(manifest).encode(["acb", "a c b"])
    assert found.ids.tolist() == expected.ids.tolist()
    without = replace(manifest, added_tokens=())
    assert Tokenizer(without).count("acb") < found.length and without.digest != manifest.digest
    assert msgspec.convert(manifest.as_dict(), Manifest).digest == manifest.digest
