"""Installs without the lock file or any extra, and runs the main job from an empty folder."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def output(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_reproduces_the_article(source, tmp_path):
    empty, programs = tmp_path / "empty", tmp_path / "venv/bin"
    empty.mkdir()
    output(sys.executable, "-m", "venv", tmp_path / "venv", cwd=empty)
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, cwd=empty)
        (target,) = tmp_path.glob("*.whl")
    output(programs / "pip", "install", target, cwd=empty)
    command = programs / "batch-budget"
    found = json.loads(output(command, "reproduce", "--repeats", 1, "--json", cwd=empty))
    assert all(figure["matches"] for figure in found["reproduction"]["exact"])
    assert (empty / found["report"]).exists()
    for words in (["serve"], ["tune", "--trace", "article"]):
        done = subprocess.run(
            [command, *words], cwd=empty, capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, "extra" in done.stderr) == (3, True)
