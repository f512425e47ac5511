"""Every built-in engine is a contender like any other."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import harness
from harness.core.batch import Layout
from harness.core.errors import InputError
from harness.execution.contender import Lineup
from harness.model.engines.sentence_transformers import TRUST
from harness.model.pin.init import pin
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
    used, (texts, by_prompt) = Lineup(path, engine=engine).engine(), expected_of(name)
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
