"""Benchmarks take too long for a test, so a change to the package can break them unseen."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_name_that_a_benchmark_uses_exists(tmp_path):
    (settings := tmp_path / "mypy.ini").write_text(
        "[mypy]\ncheck_untyped_defs=true\nignore_missing_imports=true\nfollow_imports=silent\n"
    )
    flags = ["--config-file", settings, "--cache-dir", tmp_path, "--explicit-package-bases"]
    lines = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "benchmarks"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    ).stdout.splitlines()
    assert "source files" in lines[-1]
    assert [line for line in lines if line.endswith(("[attr-defined]", "[name-defined]"))] == []
