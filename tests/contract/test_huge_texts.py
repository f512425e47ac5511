"""A text of many megabytes is judged by a part, in every command, within 1 GB."""

import json
import resource
import subprocess
import sys

import numpy as np
import pytest

import harness
from tests.contract.command import ROOT

SENTENCE = "Inspect the bearing temperature. "
HUGE = SENTENCE * 473_000


def capped(folder, *words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    words = [sys.executable, "-m", "harness", *words]
    ran = subprocess.run(words, cwd=folder, capture_output=True, text=True, preexec_fn=cap)
    assert "Traceback" not in ran.stderr, ran.stderr
    return ran


@pytest.fixture
def truncating(tmp_path):
    text = (ROOT / "manifests/minilm.toml").read_text()
    assert 'overlong = "reject"' in text
    (tmp_path / "cut.toml").write_text(text.replace('"reject"', '"truncate"'))
    return tmp_path / "cut.toml"


def test_embed_refuses_it_with_about_its_length(tmp_path):
    (tmp_path / "in.txt").write_text(f"short\n{HUGE}\n")
    ran = capped(tmp_path, "embed", "in.txt", "--out", "v.npy")
    assert ran.returncode == 2 and "line 2: it has about 2,3" in ran.stderr


def test_embed_truncates_it_as_it_would_a_shorter_one(tmp_path, truncating):
    (tmp_path / "in.txt").write_text(f"{HUGE}\n")
    ran = capped(tmp_path, "embed", "in.txt", "--out", "v.npy", "--manifest", "cut.toml")
    assert ran.returncode == 0, ran.stderr
    right = harness.embed([SENTENCE * 60], manifest=truncating)
    assert np.abs(np.load(tmp_path / "v.npy") - right).max() < 1e-6


def test_one_huge_word_has_no_part_to_go_by_and_is_refused(tmp_path, truncating):
    (tmp_path / "in.txt").write_text("a" * 15_600_000)
    ran = capped(tmp_path, "embed", "in.txt", "--out", "v.npy", "--manifest", "cut.toml")
    assert ran.returncode == 2 and "line 1: it has 15,600,000 characters, too many" in ran.stderr


def test_trace_show_estimates_its_length_and_says_so(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"arrival_ms": 0, "text": HUGE}))
    ran = capped(tmp_path, "trace", "show", "t.jsonl", "--json")
    assert json.loads(ran.stdout)["tokens"]["max"] == pytest.approx(5 * 473_000, rel=0.01)
    assert "estimated" in ran.stderr


def test_a_first_line_beyond_the_limit_is_refused(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"arrival_ms": 0, "text": "word " * 10**7}))
    ran = capped(tmp_path, "trace", "show", "t.jsonl")
    assert ran.returncode == 2 and "line 1: the line has more than" in ran.stderr
