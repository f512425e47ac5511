"""From a log to a server in three commands; `tune`'s choice against a grid; and an ingestion.

python -m benchmarks.choice AzureLLMInferenceTrace_conv.csv xquad.en.json --out results/choice.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import publish
from harness.system.cpus import available_cpus
from harness.tools.tune.space import shapes

LIMITS = "question:p95=50,passage:p95=1000"
INGESTION_LIMITS = "query:p95=50,ingest:p95=5000"
GRID = ("single", "token-budget", "adaptive", "continuous")
SHORT_TUNE = ("--candidates", 8, "--repeats", 1, "--replay-s", 2)
COMMAND = [sys.executable, "-m", "harness"]


def command(*words):
    """Status 1 is a verdict too."""
    done = subprocess.run([*COMMAND, *map(str, words), "--json"], capture_output=True, text=True)
    if done.returncode > 1 or not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def first_vector(result):
    """Starts the server, and returns the size of the first vector that it gives."""
    words = [*COMMAND, "serve", "--from", result, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().rpartition(" at ")[2].strip()
            if not url:
                sys.exit(f"serve --from {result} did not start.")
            body = json.dumps({"input": "Is it up?"}).encode()
            call = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as reply:
                return len(json.load(reply)["data"][0]["embedding"])
        finally:
            server.terminate()


def three_commands(azure, xquad, quick):
    texts = ("--texts", xquad, "--mix", "question=0.8,passage=0.2", "--skip-overlong")
    times_s = [time.monotonic()]
    command("trace", "import", azure, "--limit", 1000, "--rate", 40, *texts, "--out", "mine.jsonl")
    times_s.append(time.monotonic())
    tuned = command("tune", "--trace", "mine.jsonl", "--slo", LIMITS, "--out", "choice", *quick)
    times_s.append(time.monotonic())
    size = first_vector("choice")
    times_s.append(time.monotonic())
    steps = zip(("import_s", "tune_s", "serve_s"), times_s, times_s[1:], strict=False)
    return tuned, {
        **{name: end - start for name, start, end in steps},
        "total_s": times_s[-1] - times_s[0],
        "decision": tuned["verdict"]["decision"],
        "choice": tuned["verdict"]["policy"],
        "vector_size": size,
    }


def against_grid(name, trace, chosen, policies, rounds, *limits):
    """The choice and the grid take turns in one run. The best is among those that pass."""
    cells = [
        f"{policy}@workers={workers},threads={threads}"
        for policy in policies
        for workers, threads in shapes(int(available_cpus()), None, None)
    ]
    flags = [word for spec in (chosen, *cells) for word in ("--policy", spec)]
    found = command("run", "--trace", trace, *flags, "--repeats", rounds, *limits)["policies"]
    rows = [
        {
            "trace": name,
            "spec": each["policy"],
            "passed": each["passed"],
            "p95_ms": geometric_mean(r["latency_ms"]["p95"] or float("inf") for r in each["runs"]),
            # Paired within a round, and within a group where memory cannot hold them all.
            "over_choice": ((each["comparison"] or {}).get("interval") or {"ratio": 1.0})["ratio"],
        }
        for each in found
    ]
    best = min([r for r in rows[1:] if r["passed"]] or rows[1:], key=lambda r: r["over_choice"])
    ratio = 1 / best["over_choice"]
    return rows, {"trace": name, "choice": chosen, "best": best["spec"], "choice_over_best": ratio}


def ingestion(quick):
    tuned = command("tune", "--trace", "ingestion", "--slo", INGESTION_LIMITS, "--quick", *quick)
    verdict, headroom = tuned["verdict"], tuned.get("choice", {}).get("headroom", [])
    return {
        "limits": INGESTION_LIMITS,
        "decision": verdict["decision"],
        "choice": verdict["policy"],
        "holds_both": len(headroom) == 2 and all(each["share"] >= 0 for each in headroom),
        **{f"{each['class_name']}_p95_ms": each["measured_ms"] for each in headroom},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("azure", type=Path)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--short", action="store_true", help="only see that it works")
    args = parser.parse_args()
    if args.short and args.out:
        parser.error("--short figures are not to be stored")
    azure, xquad, out = args.azure.resolve(), args.xquad.resolve(), args.out and args.out.resolve()
    quick, policies, rounds = (SHORT_TUNE, GRID[-1:], 1) if args.short else ((), GRID, 2)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if not args.short:  # No cost model and no packed graph, but the model is downloaded.
            os.environ["BATCH_BUDGET_CACHE"] = f"{folder}/cache"
        tuned, timed = three_commands(azure, xquad, quick)
        # The grid replays requests from the half that the search never saw.
        lines = Path("mine.jsonl").read_text().split("\n")
        Path("late.jsonl").write_text("\n".join(lines[500 : 540 if args.short else 750]) + "\n")
        chosen = tuned["verdict"]["policy"]
        grids = [against_grid("azure", "late.jsonl", chosen, policies, rounds, "--slo", LIMITS)]
        brief = quick or ("--budget-s", 40)
        chosen = command("tune", "--trace", "bursts", "--quick", *brief)["verdict"]
        grids.append(against_grid("bursts", "bursts", chosen["policy"], policies, rounds))
        held = ingestion(brief)
    publish(
        out,
        three_commands=[timed],
        grid=[row for rows, _ in grids for row in rows],
        choice_against_grid=[row for _, row in grids],
        ingestion=[held],
    )


if __name__ == "__main__":
    main()
