"""Every built-in engine is a contender like any other."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import harness
from harness.measuring.trials.contender import ContenderResolver
from harness.model.engines.sentence_transformers import TRUST
from harness.scheduling.batch import Layout
from harness.system.errors import InputError
from harness.tools.pin.init import pin
from tests.model.tiny import SAVED, expected_of

LIBRARY = "sentence-transformers"
slow = pytest.mark.slow


@pytest.fixture
def needs(engine):
    if not find_spec(engine.replace("-", "_")):
        pytest.skip(f"needs the extra {engine}")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pin(str(SAVED / "bert"), given={"overlong": "truncate"}).path


@pytest.mark.parametrize("engine", ["openvino", pytest.param(LIBRARY, marks=slow)])
def test_it_runs_beside_the_default_and_its_distance_is_recorded(engine, needs, tiny):
    policies = ["continuous", f"continuous@engine={engine}"]
    found = harness.run(trace="article", load=20, manifest=tiny, policy=policies, repeats=1)
    default, other = found.to_dict()["policies"]
    assert (default["engine"], other["engine"]) == ("onnxruntime", engine)
    assert default["runs"][0]["from_float32"] is None
    assert other["runs"][0]["equality"]["passed"]
    assert other["runs"][0]["from_float32"]["min_cosine"] > 0.99999


@slow
@pytest.mark.parametrize(
    ("engine", "policy", "fault"),
    [
        ("openvino", "longest", "no-mask"),
        ("openvino", "continuous", "wrong-resume"),
        ("openvino", "packed", "truncate"),
        (LIBRARY, "longest", "swap"),
        (LIBRARY, "adaptive", "truncate"),
    ],
)
def test_a_fault_is_caught(engine, policy, fault, needs, tiny):
    assert harness.verify(manifest=tiny, engine=engine, policy=policy, inject=fault).failed


@slow
@pytest.mark.parametrize("engine", [LIBRARY])
@pytest.mark.parametrize("name", sorted(path.name for path in SAVED.iterdir()))
def test_it_gives_the_librarys_own_vectors(name, engine, needs, tmp_path):
    path = pin(str(SAVED / name), out=tmp_path / "m.toml", given={"overlong": "truncate"}).path
    used, (texts, by_prompt) = ContenderResolver(path, engine=engine).engine(), expected_of(name)
    tokens = [each for name in by_prompt for each in used.model.tokenizer.encode(texts, name)]
    inputs = [used.input(used.row(each)) for each in tokens]
    expected = np.concatenate(list(by_prompt.values()))
    for layout in (Layout.own(), Layout.longest()):
        np.testing.assert_allclose(used.encode(inputs, layout), expected, atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize("engine", [LIBRARY])
def test_a_model_that_we_do_not_build_runs_its_own_code_only_if_asked(
    engine, needs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(SAVED / "bert", tmp_path / "own")
    classes = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": classes})
    )
    (folder / "mine.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match=f"--engine {LIBRARY}"):
        pin("own")
    with pytest.raises(InputError, match=f"{TRUST}=1"):
        pin("own", engine=engine)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv(TRUST, "1")
    path = pin("own", engine=engine, given={"overlong": "truncate"}).path
    texts, by_prompt = expected_of("bert")
    found = harness.embed(texts, manifest=path, engine=engine, threads=1)
    np.testing.assert_allclose(found, by_prompt[None], atol=1e-5, rtol=0)


def changed(folder, file, **keys):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))


def vectors_on(engine, path, texts):
    used = ContenderResolver(path, engine=engine).engine()
    inputs = [used.input(used.row(each)) for each in used.model.tokenizer.encode(texts)]
    return used.encode(inputs, Layout.longest())


@slow
@pytest.mark.parametrize("engine", [LIBRARY])
@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("tokenizer_config.json", {"padding_side": "left"}),
        ("tokenizer_config.json", {"mask_token": "c"}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 5}}}),
    ],
)
def test_the_manifest_goes_before_the_librarys_settings(file, keys, engine, needs, tmp_path):
    folder = shutil.copytree(SAVED / "bert", tmp_path / "model")
    changed(folder, file, **keys)
    path = pin(str(folder), out=tmp_path / "m.toml", given={"max_length": 20}).path
    texts = ["a", "a b d e f g h a b", "acb"]
    expected = vectors_on("onnxruntime", path, texts)
    np.testing.assert_allclose(vectors_on(engine, path, texts), expected, atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize("engine", [LIBRARY])
def test_a_library_that_reads_other_tokens_is_refused(engine, needs, tmp_path):
    folder = shutil.copytree(SAVED / "bert", tmp_path / "model")
    path = pin(str(folder), out=tmp_path / "m.toml").path
    changed(folder, "tokenizer_config.json", mask_token="c")
    with pytest.raises(InputError, match="as other tokens than manifest model"):
        vectors_on(engine, path, ["a"])


@slow
@pytest.mark.parametrize("engine", [LIBRARY])
def test_a_machine_with_the_manifest_alone_keeps_a_models_capitals(engine, needs, cli, tmp_path):
    path = pin("google-bert/bert-base-cased", out=tmp_path / "m.toml").path
    (tmp_path / "t.txt").write_text(text := "Paris Is In France")
    caches = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "SENTENCE_TRANSFORMERS_HOME")}
    flags = ("--manifest", path, "--engine", engine, "--out", "v.npy", "--force")
    for offline in "01":
        ran = cli("embed", "t.txt", *flags, env=caches | {"HF_HUB_OFFLINE": offline})
        assert ran.status == 0, ran.err
        expected = vectors_on("onnxruntime", path, [text])
        np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize("engine", ["torch"])
@pytest.mark.parametrize("shaped", [lambda rows: rows, list, lambda rows: rows.bfloat16()])
def test_a_function_may_return_tensors_with_gradients(shaped, engine, needs):
    import torch

    def encode(texts):
        return shaped(torch.tensor([[len(text), 0.5] for text in texts], requires_grad=True))

    assert harness.embed(["a", "abc"], manifest="none", engine=encode).tolist() == [
        [1, 0.5],
        [3, 0.5],
    ]
