"""How often `verify` catches each fault of a file of batchers, and passes the correct ones.

    python -m benchmarks.batchers.zoo [NAME ...] [--file FILE.py] [--as file|object|http]

The file is the tests' zoo by default. Another names its functions in `FAULTY` and `CORRECT`. It may
map a name to its exception classes in `REFUSALS`, and to several functions in `ENTRY_POINTS`.

The batchers mostly sleep, so many run at once. Runs that --out holds already are not made again.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median

import harness
from benchmarks.batchers import ROOT, figures, script_fails, store, stored
from benchmarks.batchers.server import API
from harness.system.users_code import load_module

ZOO = ROOT / "tests/tools/blackbox/zoo.py"


@contextlib.contextmanager
def served(address, refusals):
    words = [sys.executable, "-m", "benchmarks.batchers.server", address, *refusals]
    server = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    try:
        yield server.stdout.readline().strip()
    finally:
        server.kill()
        server.wait()


def verify(given, job):
    (name, seed), zoo = job, load_module(str(given.file))
    names = vars(zoo).get("ENTRY_POINTS", {}).get(name, [name])
    addresses = [f"{given.file}:{each}" for each in names]
    refusals = [getattr(r, "__name__", r) for r in vars(zoo).get("REFUSALS", {}).get(name, [])]
    row = {"batcher": name, "seed": seed}
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if given.way == "http":
            reference = vars(zoo).get("NEED_A_REFERENCE", {}).get(name)
            url = stack.enter_context(served(addresses[0], refusals))
            target = {"url": url, "reference": reference, **API}
        else:
            functions = addresses if given.way == "file" else [attrgetter(n)(zoo) for n in names]
            target = {"function": functions, "refusal": refusals}
        limits = {"budget_s": given.budget_s, "timeout_ms": given.timeout_ms}
        started = time.monotonic()
        try:
            result = harness.verify(**target, **limits, seed=seed, out=out)
        except Exception as error:
            return row | {"failed": None, "seconds": 0, "error": repr(error)}
        row |= {"failed": result.failed, "decision": result.verdict.decision}
        row |= figures(found := result.to_dict(), time.monotonic() - started)
        if "reproducer" in found:  # On a new batcher, which has seen no other call.
            if given.way == "http":
                addresses = [stack.enter_context(served(addresses[0], refusals))]
            ran = given.way == "file" and found["reproducer"]["script_fails"]
            row["script_fails"] = ran or script_fails(found, *addresses)
    return row | {"load": round(os.getloadavg()[0], 1)}


@contextlib.contextmanager
def busy_loops(count):
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    loops = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def summary(name, kind, rows):
    told = f"{name:32}{kind:8}failed {sum(bool(row['failed']) for row in rows):2} of {len(rows)}"
    told += f"  {median(row['seconds'] for row in rows):5.1f} s"
    if cases := [row for row in rows if "script_fails" in row]:
        told += f"  calls at most {max(len(row['texts_of_calls']) for row in cases)}"
        told += f"  scripts that fail {sum(row['script_fails'] for row in cases)}"
        told += f"  {' '.join(sorted({row['problems'][0] for row in cases}))}"
    return told


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--file", type=lambda path: Path(path).resolve(), default=ZOO)
    parser.add_argument("--as", dest="way", choices=("file", "object", "http"), default="file")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--budget-s", type=float)
    parser.add_argument("--timeout-ms", type=float)
    parser.add_argument("--at-once", type=int, default=6)
    parser.add_argument("--busy", action="store_true", help="beside a busy loop for each CPU")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    zoo = load_module(str(given.file))
    # A function that ends the process would end this one.
    left_out = {"http": vars(zoo).get("NOT_OVER_HTTP", ()), "object": {"EndsTheProcessOnANul"}}
    names = given.names or [*zoo.FAULTY, *zoo.CORRECT]
    names = [name for name in names if name not in left_out.get(given.way, ())]
    table = f"{given.file.stem}, as {given.way}{', beside busy loops' if given.busy else ''}"
    rows = stored(given.out).get(table, []) if given.out else []
    done = {(row["batcher"], row["seed"]) for row in rows}
    jobs = [(name, n) for n in range(given.seeds) for name in names if (name, n) not in done]
    _ = harness.verify  # It is imported once, before the workers fork.
    with (
        busy_loops(len(os.sched_getaffinity(0)) if given.busy else 0),
        multiprocessing.get_context("fork").Pool(given.at_once, maxtasksperchild=1) as pool,
    ):
        for row in pool.imap_unordered(partial(verify, given), jobs):
            rows.append(row)
            if row["failed"] != (row["batcher"] in zoo.FAULTY) or not row.get("script_fails", True):
                print("Unexpected:", row, flush=True)
            if given.out:
                store(given.out, table, sorted(rows, key=lambda r: (r["batcher"], r["seed"])))
    for name in names:
        kind = "faulty" if name in zoo.FAULTY else "correct"
        print(summary(name, kind, [row for row in rows if row["batcher"] == name]))


if __name__ == "__main__":
    main()
