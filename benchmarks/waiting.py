"""How long a user waits for an answer.

    python -m benchmarks.waiting slowest OTHER_CHECKOUT --data FOLDER [--turns N] [--only NAME]
    python -m benchmarks.waiting everything --data FOLDER [--only NAME]
    python -m benchmarks.waiting findings [--turns 10]

`slowest` sets the five slowest jobs beside another checkout's, taking turns. `everything` times the
other commands and the exported functions, on a small and a large input. `findings` repeats
`reproduce`. Each takes --out FILE. FOLDER has the public data of docs/architecture.md.

Each job is a fresh process, with a cache of its checkout's own. Downloads and derived graphs are
made beforehand. CPU time covers the children that it waited for; memory is the largest process's.
"""

import argparse
import compileall
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent.parent
MIX = "--texts {data}/xquad.en.json --skip-overlong --mix question=0.8,passage=0.2"
LENGTHS = "--lengths mixed:8-22=0.8,70-225=0.2"
SLOWEST = {
    "first simulate": "simulate --trace article --policy single --policy buckets",
    "tune": "tune --trace mine.jsonl --slo question:p95=50,passage:p95=1000",
    "reproduce": "reproduce",
    "verify": "verify",
    "million": "simulate --trace million.jsonl --policy buckets --repeats 1 --cost-model cost.json",
}
PAIR = "--policy single --policy adaptive"
SERVE = """
import subprocess, sys, urllib.request
words = [sys.executable, "-m", "harness", "serve", "--port", "0"]
with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = next(word for word in server.stdout.readline().split() if word.startswith("http"))
        for _ in range(len(texts) // 16):
            body = json.dumps(dict(input=[texts.pop() for _ in range(16)])).encode()
            headers = dict([("Content-Type", "application/json")])
            urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
    finally:
        server.terminate()
"""
BATCHER = """
with harness.Batcher() as batcher:
    for start in range(0, len(texts), 16):
        batcher.embed_blocking(texts[start : start + 16])
"""
PROLOGUE = """
import harness, json
texts = open("{size}.txt").read().splitlines()
policies = ["single", "adaptive"]
"""
SIZES = {
    "small": {"requests": 100, "played": 32, "texts": 32},
    "large": {"requests": 20_000, "played": 300, "texts": 3000},
}
# In order, since later ones read what earlier ones wrote. A name with brackets is Python.
EVERYTHING = {
    "--help": "--help",
    "policies": "policies",
    "calibrate": "calibrate",
    "manifest init": "manifest init sentence-transformers/all-MiniLM-L6-v2 --out {size}.toml",
    "trace make": f"trace make --rate 40 --requests {{requests}} {LENGTHS} --out a.jsonl --force",
    "trace import": "trace import {size}.csv --out b.jsonl --force",
    "trace show": "trace show {size}.jsonl",
    "simulate": f"simulate --trace {{size}}.jsonl {PAIR} --out {{size}}",
    "simulate --vary": "simulate --trace {size}.jsonl --policy buckets --vary load=1/2/3/4",
    "capacity": "capacity --trace {size}.jsonl --policy adaptive --slo p95=100",
    "report": "report {size}",
    "report csv": "report {size} --format csv",
    "compare": "compare {size} {size}",
    "run": f"run --trace {{size}}-played.jsonl {PAIR} --repeats 1",
    "review": f"review --trace {{size}}-played.jsonl {PAIR} --slo p95=5000 --repeats 1",
    "verify --trace": "verify --trace {size}-played.jsonl --policy continuous",
    "embed": "embed {size}.txt --out {size}.npy",
    "generation steps": "generation steps",
    "generation simulate": "generation simulate --requests {played}",
    "serve, called()": SERVE,
    "Batcher()": BATCHER,
    "embed()": "harness.embed(texts)",
    "play()": "harness.play('adaptive', [(25 * n, 8 + n % 90) for n in range({requests})])",
    "load_result()": "harness.load_result('{size}').requests()",
    "simulate()": "harness.simulate(trace='{size}.jsonl', policy=policies, repeats=1)",
    "run()": "harness.run(trace='{size}-played.jsonl', policy=policies, repeats=1)",
    "verify()": "harness.verify(trace='{size}-played.jsonl', policy=['continuous'])",
}


class Checkout:
    def __init__(self, path, folder, name):
        compileall.compile_dir(path / "harness", quiet=1)  # As an install does.
        self.folder, self.cache = folder, folder / f"cache-{name}"
        self._env = os.environ | {"PYTHONPATH": str(path), "BATCH_BUDGET_CACHE": str(self.cache)}

    def command(self, line):
        return self.python("-m", "harness", *shlex.split(line))

    def python(self, *words):
        """Its times and memory. What it printed is left in `output`."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            started_s = time.monotonic()
            child = subprocess.Popen(
                [sys.executable, *words], cwd=self.folder, env=self._env, stdout=out, stderr=err
            )
            _, status, usage = os.wait4(child.pid, 0)
            wall_s, child.returncode = (
                time.monotonic() - started_s,
                os.waitstatus_to_exitcode(status),
            )
            self.output = os.pread(out.fileno(), out.tell(), 0)
            if child.returncode:
                print(os.pread(err.fileno(), err.tell(), 0).decode()[-1000:], file=sys.stderr)
        return {
            "status": child.returncode,
            "wall_s": round(wall_s, 1),
            "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_mb": usage.ru_maxrss // 1024,
        }

    def prepare(self, *lines):
        for line in lines:
            if self.command(line)["status"]:
                raise SystemExit(f"{line} failed")

    def warm(self):
        self.prepare("verify --policy continuous")


def slowest(args, folder):
    ours, theirs = Checkout(HERE, folder, "ours"), Checkout(args.other.resolve(), folder, "theirs")
    names = args.only or SLOWEST
    ours.warm()
    theirs.warm()
    mix = MIX.format(data=args.data.resolve())
    ours.prepare(f"trace make --rate 40 --requests 800 {mix} --out mine.jsonl")
    if "million" in names:
        ours.prepare(f"trace make --rate 40 --requests 1000000 {LENGTHS} --out million.jsonl")
        ours.prepare("calibrate --out cost.json")
    for number, name in enumerate(names):
        runs = {ours: [], theirs: []}
        for turn in range(args.turns or 1):
            for checkout in (ours, theirs) if (number + turn) % 2 else (theirs, ours):
                shutil.rmtree(checkout.cache / "costs", ignore_errors=True)
                runs[checkout].append(checkout.command(SLOWEST[name]))
                shutil.rmtree(folder / "runs", ignore_errors=True)
        row = {"job": name, "failed": sum(bool(r["status"]) for own in runs.values() for r in own)}
        for key in ("wall_s", "cpu_s", "peak_mb"):
            here, there = (median(run[key] for run in own) for own in runs.values())
            row[key] = {"here": here, "other": there, "ratio": round(here / there, 2)}
        yield row


def everything(args, folder):
    ours, mix = Checkout(HERE, folder, "ours"), MIX.format(data=args.data.resolve())
    ours.warm()
    for size, counts in SIZES.items():
        ours.prepare(
            f"trace make --rate 40 --requests {counts['requests']} {LENGTHS} --out {size}.jsonl",
            f"trace make --rate 40 --requests {counts['played']} {mix} --out {size}-played.jsonl",
        )
        rows = (f"{n / 40},{8 + n % 200}\n" for n in range(counts["requests"]))
        (folder / f"{size}.csv").write_text("arrival_s,tokens\n" + "".join(rows))
        texts = (f"Check seal {n} of the pump. " * (1 + n % 5) for n in range(counts["texts"]))
        (folder / f"{size}.txt").write_text("\n".join(texts))
    for name in args.only or EVERYTHING:
        job, row = EVERYTHING[name], {"job": name}
        is_python = name.endswith("()")
        for size, counts in SIZES.items():
            line = (PROLOGUE + job if is_python else job).format(size=size, **counts)
            if size == "small" or line != job:
                row[size] = ours.python("-c", line) if is_python else ours.command(line)
        yield row


def findings(args, folder):
    ours = Checkout(HERE, folder, "ours")
    for _ in range(args.turns or 10):
        took, found = ours.command("reproduce --json"), json.loads(ours.output)
        reproduction = found["reproduction"]
        yield {
            "wall_s": took["wall_s"],
            "decision": found["verdict"]["decision"],
            "policy": found["verdict"]["policy"],
            "figures_match": all(figure["matches"] for figure in reproduction["exact"]),
            "not_held": {f["claim"]: f["held"] for f in reproduction["findings"] if not f["held"]},
        }


def main():
    studies = {study.__name__: study for study in (slowest, everything, findings)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("other", type=Path, nargs="?", help="For slowest: the other checkout.")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--turns", type=int, help="Runs of each. Default: 1, or 10 for findings.")
    parser.add_argument("--only", action="append", choices=[*SLOWEST, *EVERYTHING], metavar="NAME")
    parser.add_argument("--out", type=Path, help="A JSON object, which gains this study.")
    args, rows = parser.parse_args(), []
    if (args.study == "slowest") != bool(args.other) or not (args.data or args.study == "findings"):
        parser.error("slowest alone takes another checkout, and all but findings need --data")
    with tempfile.TemporaryDirectory() as folder:
        for row in studies[args.study](args, Path(folder)):
            rows.append(row)
            print(json.dumps(row), flush=True)
    if args.out:
        stored = json.loads(args.out.read_text()) if args.out.exists() else {}
        args.out.write_text(json.dumps(stored | {args.study: rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
