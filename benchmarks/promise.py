"""Does `serve --from` hold the rate that `tune` promises, as a client of its own sees it?

    python -m benchmarks.promise --data FOLDER --case azure-float32 --out results/promise.json

This file imports nothing of batch-budget's. It runs the commands, reads their JSON, and has its own
open-loop client, which counts each latency from the call's scheduled time. A call that fails is
infinitely late. The server gets one CPU and the client another, as in `tune`. In the case
`tutorial` they share two, and the tutorial's commands are timed with no cost model in the cache.

Each run at a rate plays the whole trace, faster or slower. `served_ms` is compared with the median
of three runs of the second half, at the trace's own rate.
It needs Linux. FOLDER has the public data of docs/architecture.md.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from statistics import median

import aiohttp

MIX = "--texts {data}/xquad.en.json --skip-overlong --mix"
AZURE = "import {data}/AzureLLMInferenceTrace_conv.csv"
TRACES = {
    "azure": (
        f"{AZURE} --limit 480 --rate 25 {MIX} question=0.8,passage=0.2",
        "question:p95=100,passage:p95=1000",
    ),
    "questions": (f"make --rate 50 --requests 700 {MIX} question=1", "question:p95=50"),
    "tight": (f"make --rate 80 --requests 1200 --seed 7 {MIX} question=1", "question:p95=30"),
    "bursty": (
        f"make --arrivals gamma --cv 2 --rate 40 --requests 800 --seed 11 {MIX} "
        "question=0.9,passage=0.1",
        "p95=150",
    ),
    "bulk": (
        f"make --rate 35 --requests 700 --call-size mixed:1=0.97,32=0.03 {MIX} question=1",
        "call_p50=50,call_max=1500",
    ),
}
MANIFESTS = {"float32": "minilm", "int8": "minilm-int8-fast"}
CASES = [*(f"{trace}-{precision}" for trace in TRACES for precision in MANIFESTS), "tutorial"]
BRIEF = "--candidates 24 --finalists 1 --budget-s 20 --workers 1 --threads 1"
"""The choice matters little here, and the promise is found as it always is."""
TUTORIAL = (
    f"{AZURE} --limit 1000 --rate 40 {MIX} question=0.8,passage=0.2",
    "--slo question:p95=50,passage:p95=1000",
)
BEYOND = 1.4
PATIENCE_S = 5


def words(line, cpus):
    program = [sys.executable, "-m", "harness"]
    return ["taskset", "-c", ",".join(map(str, cpus)), *program, *line.split()]


def command(line, cpus, folder):
    done = subprocess.run(words(line, cpus), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{line}: exit status {done.returncode}\n{done.stderr}")
    return done.stdout


@contextmanager
def server(cpus, folder):
    line = words("serve --from choice --port 0", cpus)
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


def read_calls(path):
    """Each call's time in seconds, its class and its texts."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows = [row for row in rows if "arrival_ms" in row]
    calls = [list(call) for _, call in groupby(rows, lambda row: row.get("call") or row["id"])]
    return [
        (call[0]["arrival_ms"] / 1000, call[0].get("class"), [row["text"] for row in call])
        for call in calls
    ]


async def offer(url, calls, speed):
    """Each call's latency in ms."""

    async def send(due_s, class_name, texts):
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post(url, json={"input": texts, "class": class_name}) as reply:
                body = await reply.read()
                took_ms = (time.monotonic() - due_s) * 1000
                if reply.status == 200 and len(json.loads(body)["data"]) == len(texts):
                    return took_ms
        return math.inf

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        started_s, sent = time.monotonic(), []
        for at_s, *call in calls:
            due_s = started_s + (at_s - calls[0][0]) / speed
            await asyncio.sleep(max(due_s - time.monotonic(), 0))
            sent.append(asyncio.create_task(send(due_s, *call)))
        return await asyncio.gather(*sent)


def figure(limit, calls, latencies_ms):
    statistic = limit["statistic"]
    values = sorted(
        ms
        for (_, class_name, texts), ms in zip(calls, latencies_ms, strict=True)
        if limit["class_name"] in (None, class_name)
        for _ in range(1 if statistic.startswith("call_") else len(texts))
    )
    percent = 100 if statistic.endswith("max") else int(statistic[-2:])
    return values[math.ceil(percent * len(values) / 100) - 1]


def run(url, calls, limits, speed):
    gc.collect()
    latencies_ms = asyncio.run(offer(url, calls, speed))
    figures = [figure(limit, calls, latencies_ms) for limit in limits]
    failed = latencies_ms.count(math.inf)
    within = all(ms <= limit["limit_ms"] for ms, limit in zip(figures, limits, strict=True))
    found = {
        "held": within and not failed,
        "failed_calls": failed,
        "figures_ms": [round(ms, 1) if ms < math.inf else None for ms in figures],
    }
    print(f"  at {speed:.2f} times the trace's rate: {found}", flush=True)
    time.sleep(0.3)
    return found


def measure(case, args, folder):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    ours, theirs = ([first, second],) * 2 if case == "tutorial" else ([second], [first])
    if case == "tutorial":
        os.environ["BATCH_BUDGET_CACHE"] = str(folder / "cache")
        making, flags = TUTORIAL
    else:
        trace, precision = case.split("-")
        making, slo = TRACES[trace]
        flags = f"--slo {args.slo or slo} --manifest {MANIFESTS[precision]} {BRIEF}"
    started_s = time.monotonic()
    command(f"trace {making.format(data=args.data.resolve())} --out mine.jsonl", theirs, folder)
    tune = f"tune --trace mine.jsonl {flags} --out choice --json"
    tuned = json.loads(command(tune, [first, second], folder))
    sizing, limits = tuned["tuning"]["sizing"], tuned["choice"]["headroom"]
    print(f"{case}: {tuned['choice']['spec']}, {sizing}", flush=True)
    calls = read_calls(folder / "mine.jsonl")
    texts = sum(len(call[2]) for call in calls)
    speed = (sizing["rate_per_s"] or 0) * (calls[-1][0] - calls[0][0]) / texts
    places = [n for n, call in enumerate(calls) for _ in call[2]]
    with server(theirs, folder) as url:
        commands_s, before = time.monotonic() - started_s, os.sched_getaffinity(0)
        os.sched_setaffinity(0, ours)
        asyncio.run(offer(url, calls[:20], 1))
        own = [run(url, calls[places[texts // 2] :], limits, 1)["figures_ms"] for _ in range(3)]
        # In turn, so that the machine's drift falls on both rates.
        order = [1, BEYOND] * 5 if speed else []
        runs = [(times, run(url, calls, limits, times * speed)) for times in order]
        os.sched_setaffinity(0, before)
    promised, beyond = ([found for times, found in runs if times == each] for each in (1, BEYOND))
    return {
        "case": case,
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "cpu": tuned["provenance"]["cpu"],
        "python": platform.python_version(),
        "flags": flags,
        "choice": tuned["choice"]["spec"],
        "commands_s": round(commands_s, 1),
        "held_at_promise": f"{sum(found['held'] for found in promised)} of {len(promised)}",
        "held_beyond": f"{sum(found['held'] for found in beyond)} of {len(beyond)}",
        "own_rate": [
            {key: limit[key] for key in ("class_name", "statistic", "limit_ms", "served_ms")}
            | {"client_ms": ms, "ratio": ms and limit["served_ms"] and limit["served_ms"] / ms}
            for limit, ms in zip(limits, map(median, zip(*own, strict=True)), strict=True)
        ],
        "sizing": sizing,
        "at_promise": promised,
        "beyond": beyond,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--case", choices=CASES, action="append", help="Repeat it. Default: all.")
    parser.add_argument("--slo", help="Other limits than the case's, for a slower machine.")
    parser.add_argument("--out", type=Path, help="A JSON list, to which each case is appended.")
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two CPUs")
    # The tutorial comes last, as it empties the cache.
    for case in sorted(args.case or CASES, key=CASES.index):
        with tempfile.TemporaryDirectory() as folder:
            found = measure(case, args, Path(folder))
        shown = ("case", "commands_s", "held_at_promise", "held_beyond", "own_rate")
        print(json.dumps({key: found[key] for key in shown}, indent=1))
        if args.out:
            stored = json.loads(args.out.read_text()) if args.out.exists() else []
            args.out.write_text(json.dumps([*stored, found], indent=1) + "\n")


if __name__ == "__main__":
    main()
