"""`embed` beside other engines and the floor, float32 with float32 and int8 with int8. For Linux.

    python -m benchmarks.peers xquad.en.json --out results/peers.json

Each contender has a process, and all take short turns on the same CPUs. Trial turns choose each
peer's best setting, and do not count. In every round after them each contender has one turn, in a
shuffled order. A figure is the median over the rounds of the ratio of two times in one round.
docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import random
import re
import select
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.peers.install import MODELS, OFFLINE, Texts, convert, model_folder, python_for
from benchmarks.peers.report import FLOORS, OURS, compare, precision_of, show
from benchmarks.peers.worker import CONTENDERS
from harness.measuring.metrics.equality import cosines
from harness.model.download import fetch
from harness.model.model import load_manifest
from harness.system.cpus import allowed_cpus
from harness.system.outputs import write_atomically
from harness.system.places import cache_folder

LIBRARIES = ("fastembed", "st-torch", "st-onnx")
CONVERTED = ("ctranslate2", "openvino")
WORKLOADS = ["questions", "passages", "mix", "query"]
QUERIES_A_TURN = 5
TOLERANCE = 1e-5
MIN_INT8_COSINE = 0.5
"""It only shows that an engine ran the right model. What int8 costs is a result."""
NEAR_BEST = 1.25
FINAL_TRIALS = 2
PATIENCE_S = 300


def settings_of(name, title, tokens, threads):
    """The worker says what a setting means. Ours has none to choose."""
    if name in OURS:
        return [()]
    if name in LIBRARIES:
        sizes = {"questions": [8, 16, 32], "passages": [1, 2, 4], "mix": [1, 4, 8], "query": [1]}
        return [(size,) for size in sizes[title]]
    sizes = (
        [512] if title == "query" else [n for n in (128, 256, 512, 1024) if n <= max(tokens, 256)]
    )
    if name in FLOORS:
        ops = ["MatMulInteger"] if name == "floor-int8" else ["Conv", "MatMul"]
        return [(size, op) for op in ops for size in sizes if size in (256, 512)]
    settings = [(size,) for size in sizes] + [(n, "shared") for n in sizes[-2:] if threads > 1]
    if name == "onnxruntime-int8" and threads > 1:
        settings += [(size, "no arena") for size in sizes]
    if name == "openvino-int8" and "avx512_bf16" in describe_cpu()["flags"]:
        settings += [(*setting, "bf16") for setting in settings]
    return settings


class Worker:
    def __init__(self, name, python, threads, folder, scratch, cpu_clock):
        self.name, self._out, self._log = name, scratch / "out.npy", scratch / f"{name}.log"
        self._threads, self._cpu_clock = threads, cpu_clock
        self.loaded = set()  # The options for which it has loaded a model.
        script = Path(__file__).with_name("worker.py")
        limits = {f"{n}_NUM_THREADS": str(threads) for n in ("OMP", "MKL", "OPENBLAS", "RAYON")}
        cpus = ",".join(map(str, allowed_cpus()[-threads:]))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["taskset", "--cpu-list", cpus, python, script, name, str(threads), folder],
                env=os.environ | OFFLINE | limits,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def answer(self):
        if not select.select([self.process.stdout], [], [], PATIENCE_S)[0]:
            sys.exit(f"{self.name} gave no answer in {PATIENCE_S} s:\n{self._log.read_text()}")
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed:\n{self._log.read_text()}")
        return json.loads(line)

    def turn(self, workload, setting, alone=False):
        """The time in ms, and the vectors. With `alone`, each text has a call to itself."""
        calls = [[text] for text in workload.texts] if alone else [workload.texts]
        request = {"calls": calls, "tokens": workload.tokens // len(calls), "setting": setting}
        request |= {"out": str(self._out), "cpu_clock": self._cpu_clock}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        elapsed_ms = self.answer()
        self._wait_until_idle()
        return elapsed_ms, np.load(self._out)

    def peak_rss_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6)

    def _wait_until_idle(self):
        """Some libraries' threads spin after a call, which would slow the next contender."""
        for _ in range(100 * (self._threads > 1)):
            time.sleep(0.005)
            tasks = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
            with suppress(OSError):  # A thread has just ended.
                if not any(") R " in task.read_text() for task in tasks):
                    return


def best_setting(worker, title, workload, threads):
    """Every setting gets a trial. If the best two are close, they get more, by turns."""
    times = {}

    def trial(setting):
        return round(worker.turn(workload, setting, title == "query")[0], 2)

    settings = settings_of(worker.name, title, workload.tokens, threads)
    for setting in settings:
        # A first turn may load a model, and OpenVINO compiles for each new shape.
        if len(settings) > 1 and (
            worker.name.startswith("openvino") or setting[1:] not in worker.loaded
        ):
            worker.loaded.add(setting[1:])
            trial(setting)
        times[setting] = [trial(setting)]
    least = min(times.values())[0]
    finalists = [s for s in sorted(times, key=times.get)[:2] if times[s][0] <= least * NEAR_BEST]
    for setting in finalists * FINAL_TRIALS * (len(finalists) > 1):
        times[setting].append(trial(setting))
    return {
        "setting": min(finalists, key=lambda setting: np.median(times[setting])),
        "trials": [{"setting": setting, "times_ms": ms} for setting, ms in times.items()],
        "times_ms": [],
    }


def accuracy(name, vectors, expected):
    """How far the vectors are from the stock graph's. A wrong one ends the benchmark."""
    difference = float(np.abs(vectors - expected).max())
    cosine = float(cosines(vectors, expected).min())
    if not (cosine >= MIN_INT8_COSINE if precision_of(name) == "int8" else difference <= TOLERANCE):
        sys.exit(f"{name} gave wrong vectors: a difference of {difference}, a cosine of {cosine}")
    return {"max_abs_diff": difference, "min_cosine": cosine}


def measure(workers, title, workload, threads, rounds):
    found = {worker.name: best_setting(worker, title, workload, threads) for worker in workers}
    draw = random.Random(threads)
    for number in range(rounds):
        for worker in draw.sample(workers, len(workers)):
            own = found[worker.name]
            elapsed_ms, vectors = worker.turn(workload, own["setting"], title == "query")
            own["times_ms"].append(round(elapsed_ms, 2))
            if worker.name in FLOORS:
                continue
            own |= accuracy(worker.name, vectors, workload.expected)
            if number == 0 and title == "mix" and threads == 1:
                _, alone = worker.turn(workload, own["setting"], alone=True)
                own["batched_against_alone"] = float(np.abs(vectors - alone).max())
    size = {"texts": len(workload.texts), "tokens": workload.tokens}
    return {"workload": title, "threads": threads, **size, "contenders": found} | compare(found)


@contextmanager
def started(pythons, threads, folder, args, result):
    with ExitStack() as stack:
        scratch, workers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, python in pythons.items():
            worker = Worker(name, python, threads, folder, scratch, args.cpu_clock)
            stack.enter_context(worker.process)
            stack.callback(worker.process.kill)  # PyTorch takes seconds to end by itself.
            workers.append(worker)
        result["versions"] |= {worker.name: worker.answer() for worker in workers}
        yield workers


def cells_of(model, pythons, args, result):
    """A measurement for each number of threads and each workload."""
    folder = model_folder(model, args.environments)
    texts = Texts(args.xquad, folder)
    if not model.manifest:
        pythons = {n: p for n, p in pythons.items() if n not in (*LIBRARIES, "onnxruntime-int8")}
    if engines := [name for name in pythons if name.startswith(CONVERTED)]:
        convert(folder, pythons[engines[0]], texts.calibration)
    workloads = {
        title: texts.workload(*counts, args.scale) for title, counts in model.workloads.items()
    } | {"query": texts.queries(QUERIES_A_TURN)}
    for threads in args.threads:
        with started(pythons, threads, folder, args, result) as workers:
            if model.manifest and threads == max(args.threads):
                result["peak_rss_mb"] = peak_rss_mb(workers, workloads["mix"])
            for title, workload in workloads.items():
                if title in args.workloads and (title != "query" or threads == 1):
                    print(f"{model.repository}, {title}, threads: {threads}.", file=sys.stderr)
                    yield measure(workers, title, workload, threads, args.rounds)


def peak_rss_mb(workers, workload):
    """Of fresh processes after one turn: ours as it is, and each peer at its smallest batches."""
    peaks = {}
    for worker in (worker for worker in workers if worker.name not in FLOORS):
        worker.turn(workload, (1,))
        peaks[worker.name] = worker.peak_rss_mb()
    return peaks


def foreign_cpu_s():
    """A running total of the CPU time that neither this process nor its children took."""
    times = psutil.cpu_times()
    ours = sum(os.times()[:4]) + sum(sum(c.cpu_times()[:4]) for c in psutil.Process().children())
    return times.user + times.nice + times.system + times.steal - ours


def describe_cpu():
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    notable = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"}
    named = {key.replace(" ", "_"): info.get(key) for key in ("model name", "cpu family", "model")}
    flags = sorted(notable & set(info.get("flags", "").split()))
    return named | {"flags": flags, "cpus": len(allowed_cpus())}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("xquad", type=Path, help="xquad.en.json, from github.com/google-deepmind/xquad")
    add("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="contenders to run")
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="models to run")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="workloads to run")
    add("--threads", nargs="+", type=int, default=[1, 2], help="thread budgets")
    add("--rounds", type=int, default=9, help="turns that count, for each contender")
    add("--scale", type=float, default=1, help="multiplies the number of texts")
    add(
        "--cpu-clock", action="store_true", help="time by CPU use: for one thread on a busy machine"
    )
    add("--environments", type=Path, default=cache_folder(), help="where the peers are installed")
    add("--out", type=Path, help="write the result here, as JSON, after each workload")
    args = parser.parse_args()
    if min(args.rounds, args.scale, *args.threads) <= 0 or max(args.threads) > len(allowed_cpus()):
        parser.error(f"counts must be positive, and --threads at most {len(allowed_cpus())}")
    if args.cpu_clock and args.threads != [1]:
        parser.error("--cpu-clock cannot see a thread that idles. Add --threads 1")
    args.environments = args.environments.absolute()
    return args


def main():
    args = parse_arguments()
    found = {name: python_for(name, args.environments) for name in args.only}
    pythons = {name: python for name, python in found.items() if python}
    if "onnxruntime-int8" in pythons:
        fetch(load_manifest("minilm-int8"))  # The workers stay off the network.
    result = {
        "format": 2,
        "cpu": describe_cpu(),
        "versions": {},
        "not_installed": [name for name in found if name not in pythons],
        "rounds": args.rounds,
        "clock": "cpu" if args.cpu_clock else "wall",
        "cells": [],
    }
    started_s, foreign_s = time.monotonic(), foreign_cpu_s()
    for name in args.models:
        for cell in cells_of(MODELS[name], pythons, args, result):
            result["cells"].append({"model": name} | cell)
            result["elapsed_s"] = round(elapsed_s := time.monotonic() - started_s)
            result["foreign_cpus"] = round((foreign_cpu_s() - foreign_s) / elapsed_s, 2)
            if args.out:
                write_atomically(args.out, json.dumps(result, indent=1).encode() + b"\n")
    show(result)


if __name__ == "__main__":
    main()
