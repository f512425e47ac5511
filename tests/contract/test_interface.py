"""Commands, flags, exported names and exit statuses. More may come, but none may go."""

import ast
import errno
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import pytest

import harness
from tests.contract.command import SAMPLES
from tests.contract.expected import check_names

COMMANDS = [
    *("", "reproduce", "run", "verify", "review", "report", "compare", "serve", "embed"),
    *("calibrate", "simulate", "capacity", "tune", "policies", "manifest init"),
    *("trace import", "trace make", "trace show", "generation steps", "generation simulate"),
]
FLAGS_OF_A_LINE = re.compile(r"^[│* ]{1,6}(--[\w-]+(?:[,/ ]+--[\w-]+)*)", re.MULTILINE)
FUNCTIONS = ["Batcher", "embed", "load_result", "play", "run", "simulate", "verify"]


def test_every_command_keeps_its_flags(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    found = {}
    for command in COMMANDS:
        ran = cli(*command.split(), "--help")
        assert ran.status == 0, ran.err
        lines = " ".join(FLAGS_OF_A_LINE.findall(ran.out))
        found[f"batch-budget {command}".strip()] = re.findall(r"--[\w-]+", lines)
    check_names("flags", found)


def test_the_exported_names_and_their_keywords_stay():
    assert all(getattr(harness, name) for name in harness.__all__)
    found = {name: [*inspect.signature(getattr(harness, name)).parameters] for name in FUNCTIONS}
    check_names("python", {"harness": harness.__all__} | found)


def test_help_leads_with_the_three_first_jobs(cli):
    shown = cli("--help").out
    places = [
        shown.index(word)
        for word in ("Start here", " reproduce  ", " run  ", " verify  ", " trace  ")
    ]
    assert places == sorted(places)


def test_a_usage_error_reads_like_any_other(cli):
    ran = cli("run", "--repeat", "3")
    assert ran.status == 2
    assert ran.err.startswith("error: No such option")
    assert ran.err.endswith("See `batch-budget run --help`.\n")


def test_help_shows_long_flags_whole(cli):
    assert "--max-num-batched-tokens N" in cli("generation", "simulate", "--help").out


def test_a_run_that_passes_exits_0(measured):
    [run] = measured.json["policies"][0]["runs"]
    assert (measured.status, run["used_positions"], run["outcomes"]["completed"]) == (0, 60, 3)
    assert (run["equality"]["passed"], run["equality"]["compared"]) == (True, 3)


def test_a_wrong_vector_exits_1(cli):
    ran = cli("verify", "--policy", "longest", "--inject", "swap", "--json")
    assert (ran.status, ran.json["policies"][0]["passed"]) == (1, False)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("nonsense", "nonsense"),
        ("run --trace missing.jsonl", "missing.jsonl"),
        ("run --trace article --workers 0", "--workers"),
        ("run --trace article --policy buckets:nonsense=1", "nonsense"),
        ("trace show bad.jsonl", "line 2"),
        ("trace make --rate 0 --out t.jsonl", "--rate"),
        ("generation steps --slots 0", "--slots"),
        ("report newer.json", "newer.json"),
    ],
)
def test_bad_input_exits_2_and_is_named(cli, tmp_path, words, named):
    (tmp_path / "bad.jsonl").write_text('{"arrival_ms": 0, "tokens": 8}\n{"arrival_ms": \n')
    newer = json.loads((SAMPLES / "result-1-run.json").read_text()) | {"format": 999}
    (tmp_path / "newer.json").write_text(json.dumps(newer))
    ran = cli(*words.split())
    assert (ran.status, ran.out) == (2, "") and named in ran.err


def test_a_faulty_policy_exits_2_and_is_named(cli, cost_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness import Policy\nclass Broken(Policy):\n    def lane(self, request): 1 / 0\n"
    )
    flags = ["--trace", "article", "--policy", "mine.py:Broken", "--cost-model", cost_model]
    ran = cli("simulate", *flags)
    assert ran.status == 2 and "Broken" in ran.err and "ZeroDivisionError" in ran.err


def test_a_failure_of_the_machine_exits_3(cli):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        ran = cli("trace", "make", "--out", "t.jsonl")
    assert ran.status == 3 and "No space left" in ran.err


def test_an_interrupt_exits_130(cli):
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt):
        assert cli("trace", "make", "--out", "t.jsonl").status == 130


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.py")), ids=lambda p: p.name)
def test_this_suite_uses_nothing_private(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.add(ast.unparse(node))
    allowed = {"harness": {*harness.__all__, "__all__"}, "tests": {"contract"}}
    parts = [name.split(".") for name in names if "." in name]
    assert not [part for part in parts if part[0] in allowed and part[1] not in allowed[part[0]]]


def test_policies_lists_each_with_its_parameters(cli):
    listed = {
        entry["name"]: entry["parameters"] for entry in cli("policies", "--json").json["policies"]
    }
    assert listed["buckets"] == {"max_batch": "8", "max_wait_ms": "15", "bounds": "32/128/256"}
    assert "max_batch_tokens" in listed["tei"]
