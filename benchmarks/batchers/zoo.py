"""How often `verify`, with default flags, catches each fault of the zoo and passes the others.

    python -m benchmarks.batchers.zoo [--as file|object|http] [--seeds 20] [--busy] [--out FILE]

The batchers mostly sleep, so many run at once. For the time of one, give `--at-once 1`.
Runs that FILE holds already are not made again.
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
from pathlib import Path
from statistics import median

import harness
from benchmarks.batchers import ROOT, figures, script_fails, store, stored
from tests.tools.blackbox import zoo


@contextlib.contextmanager
def served(name):
    words = [sys.executable, "-m", "tests.tools.blackbox.zoo", name]
    server = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    try:
        yield server.stdout.readline().strip()
    finally:
        server.kill()
        server.wait()


def verify(job):
    name, way, seed = job
    address = f"{zoo.__file__}:{name}"
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if way == "http":
            url = stack.enter_context(served(name))
            target = {"url": url, "request": zoo.API[1], "response": zoo.API[3]}
            target |= {"reference": zoo.batchers.alone} if name in zoo.NEED_A_REFERENCE else {}
        else:
            target = {"function": address if way == "file" else getattr(zoo, name)}
        started = time.monotonic()
        result = harness.verify(**target, seed=seed, out=out)
        row = {"batcher": name, "seed": seed, "failed": result.failed}
        row |= figures(found := result.to_dict(), time.monotonic() - started)
        if "reproducer" in found:  # On a new batcher, which has seen no other call.
            fresh = stack.enter_context(served(name)) if way == "http" else address
            row["script_fails"] = script_fails(found, fresh)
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


def summary(name, rows):
    kind = "faulty" if name in zoo.FAULTY else "correct"
    told = f"{name:32}{kind:8}{'unseen' * (name in zoo.UNSEEN):7}"
    told += f"failed {sum(row['failed'] for row in rows):2} of {len(rows)}"
    told += f"  {median(row['seconds'] for row in rows):5.1f} s"
    if cases := [row for row in rows if "script_fails" in row]:
        told += f"  calls at most {max(len(row['texts_of_calls']) for row in cases)}"
        told += f"  scripts that fail {sum(row['script_fails'] for row in cases)}"
    return told


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*zoo.CORRECT, *zoo.FAULTY])
    parser.add_argument("--as", dest="way", choices=("file", "object", "http"), default="file")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=16)
    parser.add_argument("--busy", action="store_true", help="beside a busy loop for each CPU")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    # A function that ends the process would end this one.
    left_out = {"http": zoo.NOT_OVER_HTTP, "object": {"EndsTheProcessOnANul"}}.get(given.way, ())
    names = [name for name in given.names if name not in left_out]
    jobs = [(name, given.way, seed) for seed in range(given.seeds) for name in names]
    table = (
        given.way + ", beside busy loops" * given.busy + ", one at a time" * (given.at_once == 1)
    )
    rows = stored(given.out).get(table, []) if given.out else []
    done = {(row["batcher"], given.way, row["seed"]) for row in rows}
    _ = harness.verify  # It is imported once, before the workers fork.
    with (
        busy_loops(len(os.sched_getaffinity(0)) * given.busy),
        multiprocessing.get_context("fork").Pool(given.at_once, maxtasksperchild=1) as pool,
    ):
        for row in pool.imap_unordered(verify, [job for job in jobs if job not in done]):
            rows.append(row)
            wrong = row["failed"] != (row["batcher"] in zoo.FAULTY)
            if wrong or not row.get("script_fails", True):
                print("Unexpected:", row, flush=True)
            if given.out:
                store(given.out, table, sorted(rows, key=lambda r: (r["batcher"], r["seed"])))
    for name in names:
        print(summary(name, [row for row in rows if row["batcher"] == name]))


if __name__ == "__main__":
    main()
