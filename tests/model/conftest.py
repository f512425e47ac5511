import pytest

from harness.model.packed import build, cache


@pytest.fixture
def builds_here(monkeypatch):
    """Builds run in this process, which is quicker, and are listed."""
    built = []

    def build_here(manifest, files):
        built.append(manifest)
        build.build(manifest, files, lambda stage: None)

    monkeypatch.setattr(cache, "build_in_child", build_here)
    return built


@pytest.fixture
def builds(builds_here, tmp_path, monkeypatch):
    """The same, into a cache of the test's own."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    return builds_here


@pytest.fixture
def shared_builds(builds_here, tmp_path_factory, monkeypatch):
    """The same, into a cache that such tests share."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path_factory.getbasetemp() / "graphs"))
