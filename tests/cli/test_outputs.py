"""An output has one owner: it is locked, never an input, and replaced whole."""

import shutil

import pytest

import harness
from tests.conftest import ROOT, run_cli

LOG = "arrival_ms,tokens\n0,5\n10,7\n"
GENERATE = ("generation", "steps", "--out", "out")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LOG, "trace import in.csv --out in.csv"),
        (LOG, "trace import in.csv --out link"),
        (LOG, "trace import link --out in.csv"),
        ("text\na b\n", "trace make --texts in.csv --out in.csv"),
        ("5\n7\n", "trace make --lengths histogram:in.csv --out in.csv"),
        ((ROOT / "manifests/minilm.toml").read_text(), "calibrate --manifest in.csv --out in.csv"),
        ("{}", "compare in.csv in.csv --out link.md"),
    ],
    ids=lambda value: value[:40] if " --" in value else "",
)
def test_no_command_replaces_its_input(cli, tmp_path, content, words):
    (tmp_path / "in.csv").write_text(content)
    for name in ("link", "link.md"):
        (tmp_path / name).symlink_to("in.csv")
    ran = cli(*words.split(), "--force")
    assert ran.status == 2 and "is an input of this command" in ran.err
    assert (tmp_path / "in.csv").read_text() == content
    assert len(list(tmp_path.iterdir())) == 3


def test_a_second_command_cannot_write_a_result_that_is_being_made(tmp_path, quick_model):
    second = []

    def embed(texts):
        second.append(run_cli(*GENERATE, "--force", cwd=tmp_path))
        raise OSError

    with pytest.raises(harness.HarnessError):
        harness.verify(function=embed, out="out")
    assert second[0].status == 2 and "another command is writing" in second[0].err
    assert run_cli(*GENERATE, cwd=tmp_path).status == 0


def test_force_leaves_nothing_of_the_old_result_and_all_of_the_users_own(cli, tmp_path):
    out = tmp_path / "out"
    (out / "measured").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/result-1-run.json", out / "result.json")
    for name in ("reproducer.py", "report.md", "requests.csv", "measured/result.json", "notes.md"):
        (out / name).write_text("old")
    refused = cli(*GENERATE)
    assert refused.status == 2 and "--force" in refused.err
    assert cli(*GENERATE, "--force").status == 0
    left = {file.name for file in out.rglob("*") if file.is_file()}
    assert left == {"result.json", "report.html", "notes.md"}


def test_a_failed_command_leaves_the_old_result_whole(cli, tmp_path):
    assert cli(*GENERATE).status == 0
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert cli(*GENERATE, "--force", "--outputs", "none").status == 2
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


def test_a_users_own_page_in_the_folder_is_not_replaced_unasked(cli, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert cli("generation", "steps", "--out", ".").status == 2
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    "slo", ["shrot:p95=0.001,long:p95=5000", "query:p95=1,p95=5000", "shrot.toml", "Short.toml"]
)
def test_a_limit_on_a_mistyped_class_gates_nothing_and_so_is_refused(
    cli, tmp_path, quick_model, slo
):
    for name in ("shrot", "Short"):
        limits = f"[classes.{name}]\np95_ms = 0.001\n[classes.long]\np95_ms = 5000\n"
        (tmp_path / f"{name}.toml").write_text(limits)
    ran = cli("run", "--trace", "article", "--slo", slo)
    assert ran.status == 2 and "has no class" in ran.err
