"""Runs each page's `sh` blocks in an empty folder, and follows its links.

A fenced block whose first line is `# name.ext` is first written to that file. A `text` block after
an `sh` block is part of what that prints, with `…` for anything. A block must succeed, unless it
says `# exits with 1`. Slow commands, and those that need other data, stand in `console` blocks: of
those, only the flags are checked.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from harness.cli.app import build_app
from tests.conftest import ROOT, run_cli
from tests.support import cost_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def cache(tmp_path_factory, miniature):
    """It already has a cost model, so that no example waits for a calibration."""
    cache, model = tmp_path_factory.mktemp("cache"), cost_model(miniature)
    (cache / "costs").mkdir()
    (cache / "costs" / model.key.path.name).write_bytes(msgspec.json.encode(model))
    return cache


def shell(text, folder):
    """The exit status and the output. Commands that need no shell run in this process."""
    lines = text.replace("\\\n", " ").splitlines()
    if all(re.fullmatch(r"batch-budget [^|<>$;]*", line) for line in lines):
        ran = [run_cli(*shlex.split(line, comments=True)[1:], cwd=folder) for line in lines]
        return max(each.status for each in ran), "".join(each.err + each.out for each in ran)
    words = ["bash", "-eo", "pipefail", "-c", text]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=240)
    return done.returncode, done.stderr + done.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "sh" for kind, _ in blocks(page))],
    ids=lambda page: page.stem,
)
def test_the_quick_commands_do_what_the_page_says(page, tmp_path, cache, quick_model, monkeypatch):
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(cache))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed, compared = None, 0
    for kind, text in blocks(page):
        first, _, rest = text.partition("\n")
        if named := re.fullmatch(r"# ([\w-]+\.\w+)", first):
            (tmp_path / named[1]).write_text(rest)
        elif kind == "text" and printed is not None:
            for line in text.splitlines():
                pattern = ".*?".join(map(re.escape, " ".join(line.split()).split("…")))
                assert re.search(pattern, " ".join(printed.split())), f"{line}\n{printed}"
            compared += 1
        printed = None
        if kind == "sh":
            assert "||" not in text, "such a block cannot fail"
            status, printed = shell(text, tmp_path)
            assert status == ("# exits with 1" in text), f"{text}\n{printed}"
            for out in re.findall(r"--out (\S+)", text):
                assert (tmp_path / out).exists(), text
    assert compared, "show what one of the commands prints"


@each_page
def test_the_slow_commands_use_flags_that_exist(page):
    text = "".join(text for kind, text in blocks(page) if kind == "console").replace("\\\n", " ")
    for line in re.findall(r"^(?:scripts/)?batch-budget (.*)", text, re.MULTILINE):
        words, command = shlex.split(line, comments=True), build_app()
        while hasattr(command, "commands"):
            command = command.get_command(None, words.pop(0))
        known = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
