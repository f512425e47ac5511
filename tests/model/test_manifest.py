import pickle
import re
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from harness.model.manifest import Manifest
from harness.model.model import load_manifest
from harness.system.errors import InputError
from harness.system.places import locate

MINILM = load_manifest("minilm")
TEXT = locate("manifest", "minilm").read_text()
SAMPLE = Path(__file__).parent.parent / "samples" / "manifest-1.toml"
SAFETENSORS = SAMPLE.with_name("manifest-1-safetensors.toml")


def edited(tmp_path, old, new):
    assert old in TEXT
    (tmp_path / "mine.toml").write_text(TEXT.replace(old, new, 1))
    return load_manifest(tmp_path / "mine.toml")


def test_a_manifest_of_format_1_still_opens_with_the_same_digest():
    manifest = load_manifest(SAMPLE)
    assert (manifest.name, manifest.prefix, manifest.quantize) == (
        "sample",
        "q: ",
        "int8-per-token",
    )
    assert manifest.model.file == str(SAMPLE.resolve().parent / "export/model.onnx")
    assert manifest.digest == "42a80fb2d8e32023bd068c38b839edd0e402e1097ac500198b660667421f15ab"


def test_a_manifest_of_safetensors_keeps_its_digest_and_is_stored_whole():
    manifest = load_manifest(SAFETENSORS)
    assert manifest.digest == "d00fe85dcf0de587cde7162cfeb8fdc9bcc6e431bc84d7405af3ed3f638c1d9d"
    stored = msgspec.convert(manifest.as_dict(), Manifest)
    assert (stored.digest, stored.dense[0].file) == (manifest.digest, "model.safetensors")


def test_keys_that_a_manifest_does_not_use_stay_out_of_its_results():
    assert not {"prompts", "config", "dense", "truncate_dim"} & MINILM.as_dict().keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": None}, "need the model's config.json"),
        ({"position_offset": 2}, "position_offset is for an ONNX file"),
        ({"pooling": "none"}, "include_prompt = false needs a pooling"),
    ],
)
def test_a_key_that_safetensors_would_ignore_is_refused(change, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(load_manifest(SAFETENSORS).as_dict() | change, Manifest)


def test_a_manifest_survives_the_trip_to_a_worker():
    assert pickle.loads(pickle.dumps(MINILM)) == MINILM


def test_a_copy_takes_its_files_name_and_keeps_the_digest(tmp_path):
    copy = edited(tmp_path, MINILM.model.sha256, MINILM.model.sha256.upper())
    assert (copy.name, copy.digest) == ("mine", MINILM.digest)


def test_the_digest_ignores_places_and_threads():
    local = replace(MINILM.model, repository=None, revision=None, file="/elsewhere/model.onnx")
    assert replace(MINILM, model=local, threads=4, warmups=0).digest == MINILM.digest


def test_the_digest_follows_whatever_decides_a_vector():
    changes = [
        {},
        {"prefix": "query: "},
        {"prompts": {"query": "query: "}},
        {"include_prompt": False},
        {"truncate_prompt": True},
        {"lowercase": True},
        {"truncate_dim": 128},
        {"config": MINILM.model},
        {"dense": load_manifest(SAFETENSORS).dense},
        {"max_length": 128},
        {"overlong": "truncate"},
        {"pooling": "cls"},
        {"normalize": False},
        {"graph": "packed"},
        {"graph": "packed", "quantize": "int8-per-token"},
        {"model": replace(MINILM.model, sha256="0" * 64)},
        {"tokenizer": replace(MINILM.tokenizer, sha256="0" * 64)},
    ]
    assert len({replace(MINILM, **change).digest for change in changes}) == len(changes)


def test_provenance_holds_no_local_folders():
    assert load_manifest(SAMPLE).as_dict()["model"]["file"] == "model.onnx"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "upgrade"),
        ("format = 1", "format = 2\nnovelty = true", "upgrade"),
        ("max_length = 256", "max_lenght = 256", "max_lenght"),
        ("max_length = 256", "max_length = 0", "max_length"),
        ("max_length = 256", "max_length = ", "line 7"),
        ('pooling = "mean"', 'pooling = "max"', "pooling"),
        ('pooling = "mean"', "", "pooling"),
        ("tolerance = 1e-5", "tolerance = nan", "tolerance"),
        ("tolerance = 1e-5", "tolerance = inf", "tolerance"),
        ("warmups = 4", 'quantize = "int8-per-token"', 'graph = "packed"'),
        (MINILM.model.sha256, "759c", "64 hexadecimal digits"),
        (MINILM.model.revision, "main", "a branch can move"),
        ('repository = "Xenova/all-MiniLM-L6-v2"', "", "needs a repository"),
        ("onnx/model.onnx", "../model.onnx", "inside the repository"),
    ],
)
def test_a_broken_manifest_is_named_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"(?is)mine\.toml.*{re.escape(message)}"):
        edited(tmp_path, old, new)
