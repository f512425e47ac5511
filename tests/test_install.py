"""Installs without the lock file: bare, for the main job, and at the lowest versions allowed."""

import json
import re
import subprocess
import sys
import tomllib
from itertools import chain

import pytest

from tests.conftest import ROOT


def output(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lowest(*declared):
    return ["==".join(re.match(r"([\w-]+)>=([\d.]+)", line).groups()) for line in chain(*declared)]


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
    model = ["--manifest", "sentence-transformers/all-mpnet-base-v2", "--repeats", 1]
    policies = ["--policy", "single", "--policy", "packed"]
    output(command, "run", "--trace", "article", *model, *policies, cwd=empty)
    for words in (["serve"], ["tune", "--trace", "article"]):
        done = subprocess.run(
            [command, *words], cwd=empty, capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, "extra" in done.stderr) == (3, True)


@pytest.mark.slow
def test_the_lowest_declared_versions_verify_bare_and_pass_the_default_tests(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    core = lowest(project["dependencies"])
    extras = lowest(*map(project["optional-dependencies"].get, ("http", "parquet", "tune")))
    programs = tmp_path / "venv/bin"
    output(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    output(programs / "pip", "install", ROOT, *core, cwd=tmp_path)
    for manifest in ("minilm", "minilm-int8-stable"):
        # The exit status is 1 if a check fails.
        output(programs / "batch-budget", "verify", "--manifest", manifest, cwd=tmp_path)
    for saved in ("qwen3", "modernbert", "mpnet"):
        model = ROOT / "tests/model/saved" / saved
        output(programs / "batch-budget", "manifest", "init", model, cwd=tmp_path)
        output(programs / "batch-budget", "verify", "--manifest", f"{saved}.toml", cwd=tmp_path)
    output(programs / "pip", "install", "--editable", f"{ROOT}[dev]", *core, *extras, cwd=tmp_path)
    output(programs / "pytest", "-q", "-n2", "--dist", "loadfile", cwd=ROOT)
