"""`--manifest OWNER/NAME`, against a hub of our own that is busy at first."""

import math
import shutil
import socket
from functools import partial

import numpy as np
import pytest
from huggingface_hub import constants, hf_api

from harness import Batcher
from harness.model.model import _repeat_assumptions, load_manifest
from harness.system.errors import InputError
from tests.model.hub import REVISION, serving
from tests.model.tiny import SAVED, expected_of


def only_loopback(look_up, host, *rest, **options):
    assert host == "127.0.0.1"
    return look_up(host, *rest, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(SAVED / "qwen3", refusals=1) as server:
        address = server.address
        # The hub's client has read its variables already, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_loopback, socket.getaddrinfo))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "machine/hub"))
        monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
        yield server


def test_a_repository_is_pinned_once_and_its_manifest_works_elsewhere(hub, cli, tmp_path, builds):
    texts, by_prompt = expected_of("qwen3")
    (tmp_path / "texts.txt").write_text("\n".join(texts[1:5]))

    def embed(manifest):
        flags = ["--manifest", manifest, "--out", "v.npy", "--force", "--prompt-name", "none"]
        ran = cli("embed", "texts.txt", *flags)
        assert ran.status == 0, ran.err
        np.testing.assert_allclose(np.load(tmp_path / "v.npy"), by_prompt[None][1:5], atol=1e-5)
        return ran.err

    said = embed("example/tiny")
    assert "The hub answered 429" in said
    assert f"at commit {REVISION}" in said
    assert 'pooling = "last" (1_Pooling/config.json)' in said
    assert "Assumed prefix" not in said  # It must be chosen, and was.

    asked = len(hub.asked)
    said = embed("example/tiny")
    assert ("Pinned" in said, len(hub.asked)) == (False, asked)

    shutil.copy(tmp_path / "cache/manifests/example--tiny.toml", tmp_path / "sent.toml")
    shutil.rmtree(tmp_path / "machine")
    shutil.rmtree(tmp_path / "cache")
    embed("sent.toml")


def test_vectors_are_not_made_with_an_assumed_pooling(hub, cli, tmp_path, builds, capsys):
    left_out = shutil.ignore_patterns("modules.json", "1_Pooling", "2_Normalize")
    hub.folder = shutil.copytree(SAVED / "bert", tmp_path / "bare", ignore=left_out)
    (tmp_path / "texts.txt").write_text("a b")
    ran = cli("embed", "texts.txt", "--manifest", "example/tiny", "--out", "v.npy")
    assert (ran.status, (tmp_path / "v.npy").exists()) == (2, False)
    with pytest.raises(InputError, match=r"Assumed pooling.*manifest init example/tiny"):
        Batcher("single", "example/tiny")
    _repeat_assumptions.cache_clear()  # As in a new process.
    load_manifest("example/tiny")  # For a measurement, it is only said again.
    assert "example/tiny: Assumed pooling" in capsys.readouterr().err
    assert cli("manifest", "init", "example/tiny", "--pooling", "cls").status == 0
    assert cli("embed", "texts.txt", "--manifest", "tiny.toml", "--out", "v.npy").status == 0


def test_a_result_does_not_get_an_assumed_pooling_served(hub, cli, tmp_path, builds):
    left_out = shutil.ignore_patterns("modules.json", "1_Pooling", "2_Normalize")
    hub.folder = shutil.copytree(SAVED / "bert", tmp_path / "bare", ignore=left_out)
    (tmp_path / "t.csv").write_text("arrival_ms,text\n0,a b\n1,c\n")
    flags = ["--trace", "t.csv", "--policy", "single", "--manifest", "example/tiny"]
    assert cli("run", *flags, "--repeats", "1", "--out", "measured").status == 0
    (tmp_path / "cache/manifests/example--tiny.toml").unlink()  # As on another machine.
    with pytest.raises(InputError, match=r"Assumed pooling.*manifest init example/tiny"):
        Batcher.from_result(tmp_path / "measured")
    assert cli("manifest", "init", "example/tiny").status == 0
    Batcher.from_result(tmp_path / "measured", manifest=tmp_path / "tiny.toml").close()


def test_a_hub_that_stays_busy_is_the_machines_fault(hub, cli):
    hub.refusals = math.inf
    ran = cli("manifest", "init", "example/tiny")
    assert (ran.status, "kept answering 429" in ran.err) == (3, True)


@pytest.mark.parametrize("given", ["mine/model.toml", "manifests/minlm", "here/model", "a/b/c"])
def test_what_may_be_a_mistyped_path_is_not_sent_to_the_hub(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.model_info", pytest.fail)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="neither a file nor"):
        load_manifest(given)
