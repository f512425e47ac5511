"""Ways to make `verify` take a moment, where a test is about one of its topics."""

import subprocess
import sys

import pytest

from harness.tools.blackbox import examine, pace, scenarios, shrink


@pytest.fixture
def only(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shrink, "_COUNTED", 1)

    def choose(*topics, hangs=False):
        chosen = {topic: scenarios.SCENARIOS[topic] for topic in topics}
        monkeypatch.setattr(examine, "SCENARIOS", chosen)
        if hangs:
            monkeypatch.setattr(pace, "_LEAST_S", 0.7)
            monkeypatch.setattr(pace, "_AGAIN_S", 0.2)

    return choose


def run_script(path, *words):
    """In a Python that cannot import this project."""
    barred = "import runpy, sys; sys.modules['harness'] = None; del sys.argv[0]; "
    code = barred + "runpy.run_path(sys.argv[0], run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, path, *words], capture_output=True, text=True, timeout=100
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout
