import os
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from harness.model.download import fetch, fetch_file, sha256_of
from harness.model.model import load_manifest
from harness.scheduling.batch import Layout
from harness.system.errors import MachineError
from harness.system.places import locate
from harness.tools.pin.init import pin
from tests.model.hub import REVISION, serving
from tests.model.tiny import engine_for, expected_states, write_model

FETCH = """
import sys
from harness.system.errors import MachineError
from harness.model.download import fetch
from harness.model.model import load_manifest
try:
    print(fetch(load_manifest(sys.argv[1])).model)
except MachineError as error:
    print(error)
"""


def fetch_in_new_process(manifest, home, **variables):
    """The hub's client reads its variables once, on import."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGINGFACE_"))}
    env = kept | {"HF_HOME": str(home), "NO_PROXY": "127.0.0.1"} | variables
    command = [sys.executable, "-c", FETCH, manifest]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def dead_hub():
    """A port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def local(tmp_path):
    return pin(str(write_model(tmp_path / "tiny", external=True)), out=tmp_path / "m.toml").manifest


@pytest.fixture
def cached(local, tmp_path, monkeypatch):
    """The tiny model as the hub's cache would hold it: links into a folder of blobs."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "hub" / "models--example--tiny"
    snapshot = repository / "snapshots" / REVISION
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for file in list((tmp_path / "tiny").iterdir()):
        (snapshot / file.name).symlink_to(file.rename(repository / "blobs" / sha256_of(file)))
    place = {"repository": "example/tiny", "revision": REVISION}
    return replace(
        local,
        model=replace(local.model, file="model.onnx", **place),
        tokenizer=replace(local.tokenizer, file="tokenizer.json", **place),
    )


def test_a_model_is_downloaded_once_and_then_needs_no_network(tmp_path, dead_hub):
    folder = write_model(tmp_path / "tiny")
    path = pin(str(folder), out=tmp_path / "m.toml").path
    remote = f'repository = "example/tiny"\nrevision = "{REVISION}"\nfile = "'
    path.write_text(path.read_text().replace('file = "tiny/', remote))
    with serving(folder) as hub:
        first = fetch_in_new_process(path, tmp_path / "home", HF_ENDPOINT=hub.address)
    assert sorted(hub.downloads) == ["model.onnx", "tokenizer.json"]
    assert first.startswith(str(tmp_path / "home" / "hub"))
    assert fetch_in_new_process(path, tmp_path / "home", HF_ENDPOINT=dead_hub) == first


@pytest.mark.parametrize(("offline", "cause"), [("0", "Check the network"), ("1", "is set")])
def test_no_network_and_no_cached_model_is_explained(tmp_path, dead_hub, offline, cause):
    variables = {"HF_ENDPOINT": dead_hub, "HF_HUB_OFFLINE": offline}
    message = fetch_in_new_process(locate("manifest", "minilm"), tmp_path, **variables)
    assert "not in the cache" in message
    assert cause in message


def test_a_wrong_digest_gives_both_digests():
    minilm = load_manifest("minilm")
    wrong = replace(minilm, tokenizer=replace(minilm.tokenizer, sha256="0" * 64))
    with pytest.raises(MachineError, match=f"{minilm.tokenizer.sha256}.*{'0' * 64}"):
        fetch(wrong)


@pytest.mark.parametrize("name", ["model.onnx", "weights.data", "tokenizer.json"])
def test_a_file_that_changed_or_went_since_the_last_use_is_noticed(local, tmp_path, name):
    fetch(local)
    (tmp_path / "tiny" / name).write_text("changed")
    with pytest.raises(MachineError, match=f"{name} has the wrong digest"):
        fetch(local)
    (tmp_path / "tiny" / name).unlink()
    with pytest.raises(MachineError, match=f"{name}, and there is no such file"):
        fetch(local)


def test_the_tokenizer_comes_without_the_graph(local, tmp_path):
    (tmp_path / "tiny" / "model.onnx").unlink()
    assert fetch_file(local.tokenizer).name == "tokenizer.json"


def test_external_data_loads_from_the_hubs_links(cached):
    row = np.array([2, 5, 3], np.int32)
    (vector,) = engine_for(replace(cached, normalize=False)).encode([row], Layout.own())
    np.testing.assert_allclose(vector, expected_states(row).mean(axis=0), atol=1e-5)
    assert onnx.load(fetch(cached).model).graph.initializer[0].raw_data


def test_a_damaged_copy_of_external_data_is_made_again(cached):
    copy = fetch(cached).model.with_name("weights.data")
    copy.write_text("damaged")
    fetch(cached)
    assert sha256_of(copy) == cached.model.external_data[0].sha256
