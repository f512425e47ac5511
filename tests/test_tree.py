"""The core stands apart from serving and from the tools, and the tools from each other."""

import os
import shutil
import subprocess
import sys

from harness.tool_table import TOOLS
from tests.conftest import ROOT
from tests.miniature import write_miniature


def test_each_folder_of_tools_has_its_line_in_the_table():
    folders = {path.parent.name for path in (ROOT / "harness/tools").glob("*/__init__.py")}
    assert folders == set(TOOLS)


def test_reproduce_runs_with_serving_and_every_tool_deleted(tmp_path):
    left_out = shutil.ignore_patterns("serving", "tools", "__pycache__")
    shutil.copytree(ROOT / "harness", tmp_path / "harness", ignore=left_out)
    for folder in ("manifests", "traces"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    # The miniature takes MiniLM's place: it has its tokenizer, and so the article's lengths.
    shutil.copy(write_miniature(tmp_path), tmp_path / "manifests")
    ran = subprocess.run(
        [sys.executable, "-m", "harness", "reproduce", "--repeats", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert "74.32%" in ran.stdout
