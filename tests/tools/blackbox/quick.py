"""Ways to make `verify` take a moment, where a test is about one of its topics."""

import subprocess
import sys

import pytest

from harness.tools.blackbox import script, shrink, target, verify


@pytest.fixture
def only(monkeypatch, tmp_path):
    """The search ends with a number of cases, so that a busy machine tries the same ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shrink, "_COUNTED", 1)
    monkeypatch.setattr(shrink, "_LEAST_S", 0.02)
    monkeypatch.setattr(shrink, "_SHRINKING_S", 3)
    monkeypatch.setattr(shrink, "_LATENCIES", 0)
    monkeypatch.setattr(script, "TRYING_S", 3)
    drawn = verify.CaseGenerator.cases

    def choose(*topics, hangs=False, cases=30):
        def few(self, possible, cuts):
            for topic in topics:
                stream = drawn(self, [topic] if topic in possible else [], cuts)
                yield from (case for _, case in zip(range(cases), stream, strict=False))

        monkeypatch.setattr(verify.CaseGenerator, "cases", few)
        if hangs:
            monkeypatch.setattr(target, "_LEAST_S", 0.7)
            monkeypatch.setattr(target, "_AGAIN_S", 0.2)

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
