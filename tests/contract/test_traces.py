"""Importing, making and showing traces. The logs' contents are made up."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from tests.contract.command import SAMPLES
from tests.contract.expected import check

LOGS = Path(__file__).with_name("logs")
DRAWN = "--lengths fixed:16"
EMBEDDINGS = f"{DRAWN} --where path=/v1/embeddings"
IMPORTS = {
    **dict.fromkeys(["nginx.log", "apache.log", "alb.log", "elb.log"], EMBEDDINGS),
    **dict.fromkeys(["tei.log", "tei.jsonl", "envoy.log", "nginx-msec.jsonl"], DRAWN),
    "traefik.log": DRAWN,
    "traefik.jsonl": f"{DRAWN} --where RequestPath!=",
    **dict.fromkeys(["spans.jsonl", "otlp.json", "console-spans.json"], ""),
    **dict.fromkeys(["batch.jsonl", "batch-output.jsonl"], ""),
    **dict.fromkeys(["azure.csv", "mooncake.jsonl", "burstgpt.csv"], ""),
    "ollama.log": f"{DRAWN} --limit 5 --where path!=",
    "app.log": r"--pattern ^(?P<time>\S+)\s(?P<class>\w+):\s(?P<text>.*)",
}
AT = "2026-03-03T10:00:09.123456789Z"
ENVELOPES = {
    "docker logs -t": lambda line: f"{AT} {line}",
    "docker's file": lambda line: json.dumps(
        {"log": f"{line}\n", "stream": "stdout", "time": AT}, separators=(",", ":")
    ),
    "compose": lambda line: f"embed-1  | {line}",
    "kubectl": lambda line: f"[pod/embed-7d9c-x2/server] {line}",
    "cri": lambda line: f"{AT} stdout F {line}",
}
MADE = [
    "--arrivals poisson --rate 50",
    "--arrivals gamma --cv 3 --lengths lognormal:median=40,sigma=0.8,max=256",
    "--arrivals constant --rate 8 --lengths fixed:32 --deadline-ms 250",
    "--arrivals burst --burst-size 2 --burst-spacing-ms 3 --lengths mixed:8-24=0.5,80-220=0.5",
    "--call-size 2 --output-lengths lognormal:median=100",
    "--lengths histogram:histogram.csv",
    "--texts texts.csv --mix question=0.7,passage=0.3",
]
RESHAPED = [
    "--start-s 0.3 --limit 4",
    "--limit 4 --load 2 --strip-texts --renumber",
    "--limit 4 --rate 10 --strip-texts --lengths clip:64",
    "--limit 4 --lengths lognormal:median=20 --seed 3",
]
ROWS = [
    {"id": "q1", "arrival_ms": 0.0, "tokens": 7, "class": "query"},
    {"id": "d7", "arrival_ms": 1.5, "tokens": 162, "class": "document"},
]


@pytest.fixture
def written(cli, tmp_path):
    """The requests that a `trace` command writes."""

    def written(*words):
        ran = cli("trace", *words, "--out", "out.jsonl", "--force")
        assert ran.status == 0, ran.err
        rows = [*map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())]
        assert rows[0].pop("meta")["format"] == 1
        return rows

    return written


def test_each_log_format_gives_its_requests(written):
    found = {name: written("import", LOGS / name, *IMPORTS[name].split()) for name in IMPORTS}
    check("traces/logs", found)


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_what_a_container_puts_around_a_log_is_taken_off(written, tmp_path, envelope):
    log = SAMPLES / "access-log-1.jsonl"
    lines = map(ENVELOPES[envelope], log.read_text().splitlines())
    (tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
    assert written("import", "log") == written("import", log)


def test_stored_traces_and_access_logs_open_whole(written):
    paths = [
        path for kind in ("trace", "access", "recording") for path in SAMPLES.glob(f"{kind}-*")
    ]
    check("traces/stored", {path.name: written("import", path) for path in sorted(paths)})


def write_table(path):
    if path.suffix == ".parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(ROWS)
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        if ".jsonl" in path.suffixes:
            file.writelines(f"{json.dumps(row)}\n" for row in ROWS)
        elif path.suffix == ".json":
            json.dump(ROWS, file, indent=1)
        else:
            table = csv.DictWriter(file, ROWS[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            table.writeheader()
            table.writerows(ROWS)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "jsonl.gz", "csv.gz", "parquet"])
def test_each_trace_format_gives_the_same_requests(cli, written, tmp_path, suffix):
    write_table(tmp_path / f"t.{suffix}")
    assert written("import", f"t.{suffix}") == ROWS
    shown = cli("trace", "show", f"t.{suffix}", "--json").json
    assert (shown["requests"], shown["duration_ms"], shown["total_tokens"]) == (2, 1.5, 169)


def test_the_built_in_traces_are_shown(cli):
    names = ["article", "low-load", "bursts", "near-capacity", "sparse-long", "ingestion"]
    check("traces/built-in", {name: cli("trace", "show", name, "--json").json for name in names})


def test_an_import_cuts_and_scales(written):
    found = {flags: written("import", "article", *flags.split()) for flags in RESHAPED}
    for row in (row for rows in found.values() for row in rows if "text" in row):
        row["text"] = len(row["text"])
    check("traces/reshaped", found)


def test_a_seed_gives_the_released_trace(written, tmp_path):
    (tmp_path / "histogram.csv").write_text("tokens,count\n8-16,3\n33-64,2\n")
    (tmp_path / "texts.csv").write_text(
        "text,class\nWhy?,question\nWhere?,question\nClose it.,passage\nDrain it.,passage\n"
    )
    found = {
        f"{flags} --seed {seed}": written("make", "--requests", 5, "--seed", seed, *flags.split())
        for flags, seed in [(MADE[0], 1), *((flags, 7) for flags in MADE)]
    }
    check("traces/made", found)
