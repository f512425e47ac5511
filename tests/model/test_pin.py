import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from harness.model.download import fetch
from harness.model.model import load_manifest
from harness.model.onnx_file import read_graph
from harness.system.errors import InputError
from harness.tools.pin import source as pin_source
from harness.tools.pin.init import pin
from tests.model.tiny import write_graph, write_model


def stating(pooling, *modules):
    """The files in which sentence-transformers describes a model."""
    kinds = enumerate(["Transformer", "Pooling", *modules])
    return {
        "modules.json": [{"type": f"st.{kind}", "path": f"{n}_{kind}"} for n, kind in kinds],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 12},
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tiny"


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": "cls"}, "cls"),
    ],
)
@pytest.mark.parametrize("modules", [[], ["Normalize"]])
def test_settings_come_from_the_models_own_files(folder, config, pooling, modules):
    write_model(folder, stating(config, *modules))
    pinned = pin("tiny")
    manifest = load_manifest("tiny.toml")
    assert manifest == pinned.manifest
    assert (manifest.pooling, manifest.normalize) == (pooling, bool(modules))
    assert (manifest.max_length, pinned.as_dict()["assumed"]) == (12, [])


def test_the_command_says_what_it_could_not_infer(folder, cli):
    write_model(folder)
    ran = cli("manifest", "init", "tiny", "--no-normalize", "--json")
    assert (ran.status, ran.json["assumed"]) == (0, ["max_length", "pooling"])
    assert ran.json["manifest"]["normalize"] is False
    assert "Could not infer pooling" in ran.err
    assert re.search("# Assumed.*\npooling", folder.with_suffix(".toml").read_text())


def test_an_export_takes_its_settings_from_the_original(folder):
    write_model(folder)
    write_model(folder.with_name("original"), stating({"pooling_mode": "cls"}))
    assert pin("tiny", settings_from="original").manifest.pooling == "cls"


def test_a_repository_is_pinned_at_a_commit_with_its_base_models_settings(folder, monkeypatch):
    commit = "1" * 40

    def snapshot(name):
        return folder / f"models--{name.replace('/', '--')}" / "snapshots" / commit

    def model_info(name, **_):
        files = (file.relative_to(snapshot(name)) for file in snapshot(name).rglob("*.*"))
        siblings = [SimpleNamespace(rfilename=str(file)) for file in files]
        return SimpleNamespace(sha=commit, siblings=siblings, card_data={"base_model": "a/base"})

    write_model(snapshot("a/export"), external=True)
    write_model(snapshot("a/base"), stating({"pooling_mode": "lasttoken"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder))
    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    assert "its origin, a/base" in pin("a/export").notes[0]
    manifest = load_manifest("export.toml")
    assert (manifest.model.revision, manifest.pooling) == (commit, "last")
    assert [data.file for data in manifest.model.external_data] == ["weights.data"]


def test_roberta_and_mpnet_lose_two_positions(folder):
    config = {"model_type": "mpnet", "pad_token_id": 1, "max_position_embeddings": 18}
    write_model(folder, {"config.json": config}, extra_inputs=["position_ids"])
    manifest = pin("tiny").manifest
    assert (manifest.pad_id, manifest.position_offset, manifest.max_length) == (1, 2, 16)


def test_the_tokenizers_padding_token_goes_before_the_configs(folder):
    write_model(folder, {"tokenizer_config.json": {"pad_token": {"content": "[UNK]"}}})
    assert pin("tiny").manifest.pad_id == 1


def test_a_default_prompt_is_the_prefix_and_a_mentioned_one_is_a_question(folder):
    prompts = {"prompts": {"query": "a b "}, "default_prompt_name": "query"}
    write_model(folder, {"config_sentence_transformers.json": prompts})
    assert pin("tiny").manifest.prefix == "a b "
    (folder / "config_sentence_transformers.json").unlink()
    (folder / "README.md").write_text('Start each text with "query: ".')
    prefix = pin("tiny", force=True).settings["prefix"]
    assert (prefix.value, prefix.assumed) == ("", True)
    assert '"query: "' in prefix.origin


def test_any_prefix_survives_the_file(folder):
    write_model(folder)
    pin("tiny", given={"prefix": 'Say "é"\\\n\x7f🙂 '})
    assert load_manifest("tiny.toml").prefix == 'Say "é"\\\n\x7f🙂 '


def test_a_manifest_moves_with_its_model(folder):
    pin(str(write_model(folder)), out=folder / "pins" / "m.toml")
    moved = folder.rename(folder.with_name("moved"))
    assert fetch(load_manifest(moved / "pins" / "m.toml")).model.samefile(moved / "model.onnx")


def test_an_existing_manifest_is_kept(folder):
    write_model(folder).with_suffix(".toml").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        pin("tiny")
    assert folder.with_suffix(".toml").read_text() == "mine"


def test_among_unusual_graphs_the_user_chooses(folder):
    (write_model(folder) / "model.onnx").rename(folder / "a.onnx")
    write_graph(folder / "onnx" / "b.onnx")
    with pytest.raises(InputError, match=r"--onnx-file: a\.onnx, onnx/b\.onnx"):
        pin("tiny")
    assert pin("tiny", onnx_file="onnx/b.onnx").manifest.model.file.endswith("b.onnx")


def test_pytorch_weights_get_the_export_command(folder):
    write_model(folder, {"config.json": {"model_type": "t5"}})
    (folder / "model.onnx").rename(folder / "model.safetensors")
    with pytest.raises(InputError, match=r"optimum-cli export onnx --model tiny .* tiny-onnx\n"):
        pin("tiny")


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        (stating({"pooling_mode_max_tokens": True}), {}, "pools by max_tokens"),
        (stating({"pooling_mode": ["cls", "mean"]}), {}, "pools by cls+mean"),
        (stating({"pooling_mode": "mean"}, "Dense"), {}, "has a Dense module"),
        ({"config.json": []}, {}, "cannot read config.json"),
        ({"model.onnx": "a pointer"}, {}, "not an ONNX graph"),
        ({}, {"given": {"max_length": 19}}, "positions for 18 tokens"),
        ({}, {"given": {"prefix": "\udcff"}}, "prefix"),
        ({"config.json": {}}, {}, "failed on a batch of 1 × 512"),
        ({}, {"revision": "main"}, "is a folder"),
    ],
)
def test_a_model_that_would_not_work_gets_no_manifest(folder, configs, options, message):
    write_model(folder, configs, extra_inputs=["position_ids"])
    with pytest.raises(InputError, match=re.escape(message)):
        pin("tiny", **options)
    assert not folder.with_suffix(".toml").exists()


def test_a_mistyped_path_is_not_sent_to_the_hub():
    with pytest.raises(InputError, match="neither a folder nor"):
        pin_source.open_source("./models/tiny")


def test_a_quantised_graph_is_recognised():
    assert read_graph(fetch(load_manifest("minilm-int8")).model).dtype == "int8"


@pytest.mark.slow
def test_pinning_the_export_gives_the_shipped_manifest():
    minilm = load_manifest("minilm")
    pinned = pin(minilm.model.repository, revision=minilm.model.revision)
    assert replace(pinned.manifest, name="minilm") == minilm
