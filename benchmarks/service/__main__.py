"""The rate that examples/service holds under a latency limit: before, after, and batched plainly.

    python -m benchmarks.service xquad.en.json --out results/service.json

It needs Linux, two CPUs, sentence-transformers, FastAPI and uvicorn. The services share one CPU and
take turns. The client has the other, and shares no code with them. docs/benchmarks.md has more.
"""

import argparse
import asyncio
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import aiohttp
import numpy as np

from benchmarks.common import MANIFEST, publish
from benchmarks.servers.rates import beyond_trials, estimates, next_rate
from harness.model.tokenizer import Tokenizer
from harness.traces.corpus import read_retrieval

ROOT = Path(__file__).parent.parent.parent
EXAMPLE = ROOT / "examples/service"
SERVICES = {"before": "before:app", "plain": "benchmarks.service.plain:app", "after": "after:app"}
LIMITS = {"question": 2, "passage": 4}
"""For p95, in times of one 256-token request."""
KIND = "strict"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONPATH": f"{EXAMPLE}{os.pathsep}{ROOT}",
}


def on_cpu(cpu, *words):
    return ["taskset", "-c", str(cpu), sys.executable, "-m", *map(str, words)]


def start(stack, name, cpu, folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    words = on_cpu(cpu, "uvicorn", SERVICES[name], "--port", port, "--log-level", "warning")
    process = subprocess.Popen(words, cwd=folder, env=ENVIRONMENT)
    stack.callback(process.kill)
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return f"http://127.0.0.1:{port}/embed"
        time.sleep(0.2)
    sys.exit(f"{name} did not start.")


async def play(url, arrivals):
    """Each text's latency in ms from its scheduled time, and its vector. A refusal has neither."""

    async def call(at_s, text):
        await asyncio.sleep(began + at_s - time.monotonic())
        async with session.post(url, json=[text]) as reply:
            if reply.status != 200:
                return np.inf, None
            (vector,) = await reply.json()
        return (time.monotonic() - began - at_s) * 1000, vector

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.monotonic() + 0.05
        return await asyncio.gather(*(call(at_s, text) for at_s, text in arrivals))


def alone(url, text):
    return asyncio.run(play(url, [(0, text)]))[0]


def trial(url, pools, limits_ms, rate, seconds, seed, seen):
    """With one seed, every service gets the same texts and gaps, scaled to its rate."""
    draw, arrivals, names, at_s = random.Random(seed), [], [], 0
    while at_s < seconds:
        names.append("passage" if draw.random() < 0.2 else "question")
        arrivals.append((at_s, draw.choice(pools[names[-1]])))
        at_s += draw.expovariate(rate)
    late, wrong = dict.fromkeys(pools, 0), 0
    answers = asyncio.run(play(url, arrivals))
    for name, (_, text), (ms, vector) in zip(names, arrivals, answers, strict=True):
        late[name] += bool(ms > limits_ms[name])
        wrong += bool(vector and not np.allclose(seen.setdefault(text, vector), vector, atol=1e-5))
    requests = {name: names.count(name) for name in pools}
    return {"rate_per_s": rate, "requests": requests, "late": {KIND: late}, "wrong_vectors": wrong}


def tune(xquad, limits_ms, rate, cpu, folder):
    slo = ",".join(f"{name}:p95={ms:.0f}" for name, ms in limits_ms.items())
    make = f"trace make --requests 600 --rate {rate:.1f} --skip-overlong --out mine.jsonl"
    choose = f"tune --trace mine.jsonl --slo {slo} --workers 1 --threads 1 --out choice"
    choose += " --objective question:p95 --quick --finalists 1 --replay-s 10 --repeats 3"
    for words in (
        [*make.split(), "--mix", "question=0.8,passage=0.2", "--texts", xquad],
        [*choose.split(), "--engine", f"{EXAMPLE}/encoder.py:encode"],
    ):
        subprocess.run(on_cpu(cpu, "harness", *words), cwd=folder, env=ENVIRONMENT, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=lambda path: Path(path).resolve())
    parser.add_argument("--cycles", type=int, default=8)
    parser.add_argument("--turn-s", type=float, default=5)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()

    served_on, client_on = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [client_on])
    found, tokenizer = read_retrieval(options.xquad), Tokenizer(MANIFEST)
    pools = {
        name: [text for text in texts if tokenizer.count(text) <= MANIFEST.max_length]
        for name, texts in (("question", found.questions), ("passage", found.passages))
    }
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {name: start(stack, name, served_on, folder) for name in ("before", "plain")}
        full = tokenizer.text_of_length(256, 0)
        unit_ms = median([alone(urls["before"], full)[0] for _ in range(20)][5:])
        limits_ms = {name: times * unit_ms for name, times in LIMITS.items()}
        sample = pools["question"][:12] + pools["passage"][:3]
        one_by_one = 1000 * len(sample) / sum(alone(urls["before"], text)[0] for text in sample)
        # At a rate that it holds already, `tune` would have no reason to change anything.
        tune(options.xquad, limits_ms, 1.1 * one_by_one, served_on, folder)
        urls["after"] = start(stack, "after", served_on, folder)
        cycles, seen = [], {}
        for url in urls.values():
            trial(url, pools, limits_ms, 0.4 * one_by_one, 1, -1, seen)
        for number in range(options.cycles):
            cycle = {}
            for name in random.Random(number).sample(list(urls), len(urls)):
                so_far = [each for earlier in cycles for each in earlier[name]]
                rate = next_rate(so_far, KIND, number) if so_far else 0.8 * one_by_one
                turn = trial(urls[name], pools, limits_ms, rate, options.turn_s, number, seen)
                cycle[name] = [turn]
            cycles.append(cycle)

    rows = []
    for name in urls:
        pair = [{each: cycle[each] for each in (name, "after")} for cycle in cycles]
        figures = estimates(cycles if name == "after" else pair, KIND, "after")
        own = [each for cycle in cycles for each in cycle[name]]
        rows.append(
            {
                "service": name,
                "rate_per_s": figures[name]["value"],
                "rate_interval": figures[name]["interval"],
                "beyond_trials": beyond_trials(own, KIND),
                "after_over_it": None if name == "after" else figures["ratio"],
                "wrong_vectors": sum(each["wrong_vectors"] for each in own),
            }
        )
    turns = [{"service": n, **each} for cycle in cycles for n in cycle for each in cycle[n]]
    publish(options.out, turns=turns, limits_ms=[limits_ms], rates=rows)
