import pytest

from harness.model.packed import build, cache


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Builds run in this process, which is quicker, into a cache of their own, and are listed."""
    built = []

    def build_here(manifest, files):
        built.append(manifest)
        build.build(manifest, files, lambda stage: None)

    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_build_in_child", build_here)
    return built
