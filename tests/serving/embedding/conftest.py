import pytest

from harness.model.download import sha256_of
from harness.model.manifest import Manifest, PinnedFile
from harness.serving.embedding.texts import Offline
from tests.model import tiny


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A model that loads at once, and cannot be packed."""
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    model, tokenizer = (
        PinnedFile(file=str(folder / name), sha256=sha256_of(folder / name))
        for name in ("model.onnx", "tokenizer.json")
    )
    settings = {"name": "tiny", "max_length": 16, "pooling": "mean", "normalize": True}
    return Manifest(format=1, model=model, tokenizer=tokenizer, **settings)


@pytest.fixture
def known_unpackable(monkeypatch):
    """Finding that out takes a process of its own, and a second, each time."""
    monkeypatch.setattr(Offline, "method", "padded")
