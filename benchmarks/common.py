"""What the benchmarks of replays and predictions share."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import msgspec

from harness.measuring.commands.experiment import Experiment
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import Plan
from harness.model.model import load_manifest
from harness.report.text import make_console, table
from harness.scheduling.batch import Layout
from harness.system.outputs import write_atomically
from harness.traces.making import load_texts

MANIFEST = load_manifest("minilm")


def study(kind="run", folder=None, **plan):
    return Experiment(kind, ["python", *sys.argv], Plan(policies=(), **plan), folder)


@contextmanager
def busy_loops(wanted=True):
    """Three other programs, each of which spins and rests for one to four seconds at a time."""
    code = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    until = time.monotonic() + random.uniform(1, 4)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(1, 4))
"""
    words = [sys.executable, "-c", code]
    loops = [subprocess.Popen(words, start_new_session=True) for _ in range(3 * wanted)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def xquad_mix(path, tokenizer):
    """Four questions to each passage, of those that fit the model."""
    return load_texts(
        Path(path),
        "question=0.8,passage=0.2",
        lambda text: tokenizer.count(text) <= MANIFEST.max_length,
    )


def full_request_ms(engine):
    """One 256-token request on the stock graph: the unit of the capacity comparison's limits."""
    tokenizer = engine.model.tokenizer
    (tokens,) = tokenizer.encode([tokenizer.text_of_length(256, 0)])
    times_ms = []
    for _ in range(45):
        started = time.perf_counter()
        engine.encode([tokens.ids], Layout.own())
        times_ms.append((time.perf_counter() - started) * 1000)
    return median(times_ms[5:])


def publish(out, **tables):
    """Prints each list of rows as a table, and with `out` stores them beside those there."""
    console = make_console()
    for title, rows in tables.items():
        cells = [[f"{v:.4g}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
        console.print(f"\n{title}")
        console.print(table([key.replace("_", " ") for key in rows[0]], cells))
    if out is not None:
        stored = json.loads(Path(out).read_text()) if Path(out).exists() else {}
        # A table that stays keeps the provenance of the run that made it.
        kept = stored.keys() - {*tables, "provenance", "earlier_provenance"}
        earlier = stored.get("earlier_provenance", {})
        earlier = {title: earlier.get(title, stored["provenance"]) for title in sorted(kept)}
        stored |= {"provenance": provenance(MANIFEST), "earlier_provenance": earlier, **tables}
        write_atomically(Path(out), msgspec.json.format(msgspec.json.encode(stored), indent=1))
