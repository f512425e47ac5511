"""Whatever a release stored opens whole, and gives the figures that it gave then."""

import csv
import json
import lzma
import shutil
from collections import Counter

import numpy as np
import pytest

import harness
from tests.contract.command import SAMPLES
from tests.contract.expected import check, differences

RESULTS = sorted(SAMPLES.glob("result-*.json"))
GENERATIONS = sorted(SAMPLES.glob("generation-*.json"))
WITH_REQUESTS = [path for path in RESULTS if "capacity" not in path.name]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def totals(values):
    numbers = [value for value in values if value is not None]
    return {"n": len(values), "sum": sum(numbers), "max": max(numbers, default=None)}


def shorten(document):
    """Replace each run's long series by its totals, and drop what repeats another figure."""
    runs = [run for policy in document["policies"] for run in policy["runs"] + policy["checks"]]
    for point in document.get("sweep") or []:
        assert all(run in runs for run in point["runs"])
        point["runs"] = len(point["runs"])
    for run in runs:
        if run["queue"]:
            run["queue"] = {name: [*totals(row).values()] for name, row in run["queue"].items()}
        run["slowest"][1:] = [slow["id"] for slow in run["slowest"][1:]]
    return document


@each(RESULTS)
def test_a_result_gives_the_released_figures(cli, path):
    document = cli("report", path, "--out", "report.md", "--json").json
    stored = json.loads(path.read_text("utf-8"))
    copied = {key: stored[key] for key in ("command", "plan", "provenance")}
    assert not list(differences(copied, document))
    check(f"stored/{path.stem}", shorten(document), unpinned=[*copied, "result"])


@each(GENERATIONS)
def test_a_generation_record_is_given_back_whole(cli, path):
    document = cli("report", path, "--out", "report.md", "--json").json
    assert not list(differences(json.loads(path.read_text("utf-8")), document))


@each(RESULTS + GENERATIONS)
def test_a_record_makes_a_page_and_markdown(cli, tmp_path, path):
    stored = json.loads(path.read_text("utf-8"))
    names = [policy["label"] for policy in stored["plan"]["policies"]] if path in RESULTS else []
    for out, opening in [("r.html", "<!doctype html>"), ("r.md", "#")]:
        assert cli("report", path, "--out", out).status == 0
        written = (tmp_path / out).read_text("utf-8").replace("\\", "")
        assert written.lower().lstrip().startswith(opening)
        assert all(name.partition(":")[0] in written for name in names or ["continuous"])
    shown = cli("report", path, "--full", "--out", "full.md")
    assert shown.status == 0 and shown.out


@each(WITH_REQUESTS)
def test_a_result_exports_the_released_requests(cli, tmp_path, path):
    assert cli("report", path, "--out", "r.csv").status == 0
    assert cli("report", path, "--out", "r.json").status == 0
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    events = json.loads((tmp_path / "r.json").read_text("utf-8"))["traceEvents"]
    summed = "tokens arrival_ms dispatch_ms end_ms queue_age_ms latency_ms occupied_positions"
    found = {
        "outcomes": Counter(row["outcome"] for row in rows),
        "sums": {name: sum(float(row[name] or 0) for row in rows) for name in summed.split()},
        "last_row": rows[-1],
        "chrome_events": Counter(event["ph"] for event in events),
        "chrome_busy_us": sum(event.get("dur", 0) for event in events),
    }
    check(f"exports/{path.stem}", found)


@each([path for path in RESULTS + GENERATIONS if path not in WITH_REQUESTS])
@pytest.mark.parametrize("out", ["r.csv", "r.json"])
def test_a_record_without_requests_refuses_to_export_them(cli, tmp_path, path, out):
    assert cli("report", path, "--out", out).status == 2
    assert not (tmp_path / out).exists()


def test_python_reads_what_the_command_reads(cli):
    path = SAMPLES / "result-1-run.json"
    result = harness.load_result(path)
    document = cli("report", path, "--out", "report.md", "--json").json
    assert result.to_dict() | {"report": "report.md"} == document
    assert result.verdict.sentence == document["verdict"]["sentence"]
    tables = {"requests": result.requests(), "batches": result.batches(), "runs": result.runs()}
    found = {name: {"n": len(rows), "last": rows[-1]} for name, rows in tables.items()}
    verdict = [result.verdict.decision, result.verdict.policy]
    check("stored/python", found | {"verdict": verdict, "failed": result.failed})


def test_embed_resumes_the_unfinished_work_of_format_1(cli, tmp_path):
    folder = shutil.copytree(SAMPLES / "embed-1.partial", tmp_path / "v.npy.partial")
    rows = lzma.decompress((folder / "vectors.npy.xz").read_bytes())
    (folder / "vectors.npy.xz").rename(folder / "vectors.npy").write_bytes(rows)
    (tmp_path / "texts.txt").write_text("pump\nthe valve\n" * 1024 + "tank\n")
    done = cli("embed", "texts.txt", "--out", "v.npy", "--threads", 1, "--resume", "--json").json
    assert (done["resumed_rows"], done["rows"]) == (2048, 2049)
    vectors = np.load(tmp_path / "v.npy")
    assert rows.endswith(vectors[:2048].tobytes())
    assert np.abs(vectors[-3:] - harness.embed(["pump", "the valve", "tank"])).max() < 1e-5
