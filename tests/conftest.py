import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli(*args, cwd, env=None, timeout=240, apart=False):
    """In this process, which saves a second of imports, unless `apart` or `env` is given."""
    ran = (_in_a_child if apart or env else _here)([*map(str, args)], cwd, env, timeout)
    assert "Traceback" not in ran.err, ran.err
    return ran


def _here(words, cwd, _env, _timeout):
    from harness.cli.app import main

    with (
        _captured(1, "stdout") as out,
        _captured(2, "stderr") as err,
        chdir(cwd),
        mock.patch.multiple(sys, argv=["batch-budget", *words], path=[str(cwd), *sys.path]),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Ran(ending.value.code, *out, *err)


@contextmanager
def _captured(descriptor, name):
    """At the descriptor, so that it holds what child processes write too."""
    found, before = [], os.dup(descriptor)
    with tempfile.TemporaryFile("a+", buffering=1) as file, mock.patch.object(sys, name, file):
        os.dup2(file.fileno(), descriptor)
        try:
            yield found
        finally:
            os.dup2(before, descriptor)
            os.close(before)
        file.seek(0)
        found.append(file.read())


def _in_a_child(words, cwd, env, timeout):
    done = subprocess.run(
        [sys.executable, "-m", "harness", *words],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Ran(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def cli(tmp_path):
    """Run the command in an empty folder, as a user would. No run may show a traceback."""
    return lambda *args, **options: run_cli(*args, cwd=tmp_path, **options)


@pytest.fixture(scope="session")
def shared():
    """The path of a public file, such as `data/xquad.en.json`. See docs/architecture.md."""

    def find(name):
        folder = os.environ.get("BATCH_BUDGET_DATA")
        path = Path(folder, Path(name).name) if folder else ROOT.parent / "shared" / name
        if not path.exists():
            pytest.skip(f"needs the public file {path.name}, in the folder $BATCH_BUDGET_DATA")
        return path

    return find


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The manifest of a model that is like MiniLM, but has few weights, and random ones."""
    from tests.miniature import write_miniature

    return write_miniature(tmp_path_factory.mktemp("miniature"))


@pytest.fixture
def quick_model(miniature, tmp_path, monkeypatch):
    """Where the weights do not matter: in this test's folder, `minilm` names the miniature."""
    (tmp_path / "minilm").write_text(miniature.read_text())
    monkeypatch.chdir(tmp_path)
