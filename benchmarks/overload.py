"""Does `serve` stay correct and level at three times its capacity, and how soon does it recover?

    python -m benchmarks.overload xquad.en.json --out results/overload.json

Starts its own server on loopback and finds its capacity on XQuAD's questions and passages, mixed
80/20, with 64 clients that each wait for their answer. Then come Poisson arrivals: calm (0.3 times
the capacity), overload, and calm again with no pause. In the overload, some clients disconnect and
some send a bad call. Every vector is compared with the one-by-one vector of its own text from the
stock graph. Exits 1 if any caller got anything else than that vector or the refusal that was due.

`--case deadlines` offers passages at twice the capacity, with deadlines of 500 ms, to each of our
three policies. `--case long` offers them with no deadline, beside 20 questions a second.
"""

import argparse
import asyncio
import base64
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from harness.system.cpus import available_cpus, cpu_name
from harness.traces.corpus import read_retrieval

OVERLOAD, CALM = 3.0, 0.3
CAPACITY_S, CAPACITY_CLIENTS, CALM_S, RECOVERY_S = 5, 64, 5, 8
MAX_CALLS = 100_000
DISCONNECTING, BAD = 0.25, 0.02
BAD_CALLS = {
    "400 invalid_json": b'{"input": ["cut off',
    "400 not_text": b'{"input": ["fine", "lone \\ud800"]}',
    "400 overlong": json.dumps({"input": ["fine", "word " * 400]}).encode(),
    "413 too_many_inputs": json.dumps({"input": [""] * 2049}).encode(),
}
DEADLINE_MS, QUESTIONS_PER_S = 500, 20
SLO = "short:p95=100,medium:p95=1000,long:p95=1000"
SOUND = {"own vector", "disconnected", "429 queue_full", *BAD_CALLS}


@dataclass
class Phase:
    endings: Counter = field(default_factory=Counter)
    served: list[tuple[float, float]] = field(default_factory=list)
    """For each call that got its vector: when it was due, and its latency, in seconds."""
    last_refusal_s: float = 0.0
    max_abs_diff: float = 0.0

    def summary(self, since_s: float = 0) -> dict:
        latencies = [latency for due, latency in self.served if due >= since_s]
        p50, p95 = np.percentile(latencies, [50, 95], method="inverted_cdf") * 1000
        return {"p50": round(p50, 1), "p95": round(p95, 1), "n": len(latencies)}


class Clients:
    def __init__(self, session, url, texts, tolerance, passages=0.2, **keys):
        """`keys` go into each call's body."""
        self.passages, self.keys = passages, {"encoding_format": "base64", **keys}
        self.session, self.url, self.texts, self.tolerance = session, url, texts, tolerance
        self.draw = random.Random(0)

    async def call(self, phase, due_s, origin_s, unruly=False):
        draw = self.draw
        text, expected = draw.choice(self.texts[draw.random() < self.passages])
        due, body = "own vector", json.dumps({"input": text, **self.keys}).encode()
        if unruly and draw.random() < BAD:
            due, body = draw.choice(list(BAD_CALLS.items()))
        leaves = unruly and draw.random() < DISCONNECTING
        try:
            async with asyncio.timeout(draw.uniform(0, 1) if leaves else 60):
                async with self.session.post(self.url, data=body) as reply:
                    answer = json.loads(await reply.read())
        except (TimeoutError, aiohttp.ClientError) as error:
            left = leaves and isinstance(error, TimeoutError)
            phase.endings["disconnected" if left else type(error).__name__] += 1
            return
        if reply.status == 200:
            vector = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
            difference = float(np.abs(vector - expected).max())
            phase.max_abs_diff = max(phase.max_abs_diff, difference)
            ending = "own vector" if difference <= self.tolerance else "wrong vector"
            phase.served.append((due_s, time.monotonic() - origin_s - due_s))
        else:
            ending = f"{reply.status} {answer['error']['code']}"
            phase.last_refusal_s = max(phase.last_refusal_s, due_s)
        wanted = ending == due or (due, ending) == ("own vector", "429 queue_full")
        phase.endings[ending if wanted else f"{ending}, for {due}"] += 1

    async def capacity(self) -> float:
        phase, origin_s = Phase(), time.monotonic()

        async def client():
            while time.monotonic() < origin_s + CAPACITY_S:
                await self.call(phase, 0, origin_s)

        await asyncio.gather(*[client() for _ in range(CAPACITY_CLIENTS)])
        return len(phase.served) / (time.monotonic() - origin_s)

    async def offer(self, calls, rate, seconds, unruly=False) -> Phase:
        """Open loop. It returns after the last arrival, with calls still open."""
        phase, origin_s, due_s = Phase(), time.monotonic(), 0.0
        for _ in range(MAX_CALLS):
            due_s += self.draw.expovariate(rate)
            if due_s >= seconds:
                break
            await asyncio.sleep(origin_s + due_s - time.monotonic())
            calls.create_task(self.call(phase, due_s, origin_s, unruly))
        return phase

    async def metrics(self) -> dict[str, float]:
        async with self.session.get(self.url.replace("/v1/embeddings", "/metrics")) as reply:
            lines = [line.split() for line in (await reply.text()).splitlines() if line[0] != "#"]
        return {name.removeprefix("batch_budget_"): float(value) for name, value in lines}


def stolen_s() -> float:
    """CPU time that a hypervisor gave to other guests. It lowers every rate."""
    return getattr(psutil.cpu_times(), "steal", 0.0)


async def measure(url, server, texts, tolerance, seconds) -> dict:
    processes = [server, *server.children()]

    async def sample_rss() -> list[float]:
        samples = []
        for _ in range(seconds):
            await asyncio.sleep(1)
            samples.append(round(sum(each.memory_info().rss for each in processes) / 1e6, 1))
        return samples

    async def time_to_empty_queue() -> float | None:
        origin_s = time.monotonic()
        while (waited_s := time.monotonic() - origin_s) < RECOVERY_S:
            if (await clients.metrics())["queue_depth"] == 0:
                return round(waited_s, 2)
            await asyncio.sleep(0.05)
        return None

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = Clients(session, url, texts, tolerance)
        started_s, stolen_before_s = time.monotonic(), stolen_s()
        capacity = await clients.capacity()
        async with asyncio.TaskGroup() as calls:
            before = await clients.offer(calls, CALM * capacity, CALM_S)
            rss = calls.create_task(sample_rss())
            during = await clients.offer(calls, OVERLOAD * capacity, seconds, unruly=True)
            emptied = calls.create_task(time_to_empty_queue())
            after = await clients.offer(calls, CALM * capacity, RECOVERY_S)
        counted = await clients.metrics()
    stolen_cpus = (stolen_s() - stolen_before_s) / (time.monotonic() - started_s)
    phases = {"before": before, "overload": during, "after": after}
    return {
        "stolen_cpus": round(stolen_cpus, 2),
        "capacity_per_s": round(capacity, 1),
        "overload_s": seconds,
        "offered_per_s": round(during.endings.total() / seconds, 1),
        "served_per_s": round(sum(sum(times) <= seconds for times in during.served) / seconds, 1),
        "endings": {name: dict(phase.endings.most_common()) for name, phase in phases.items()},
        "sound": all(phase.endings.keys() <= SOUND for phase in phases.values()),
        "max_abs_diff": max(phase.max_abs_diff for phase in phases.values()),
        "completed_latency_ms": {
            "before": before.summary(),
            "overload": during.summary(),
            "after_queue_emptied": after.summary(emptied.result() or 0),
        },
        "recovery": {
            "last_refusal_s": round(after.last_refusal_s, 2),
            "queue_empty_s": emptied.result(),
        },
        "server": {name: n for name, n in counted.items() if name.startswith(("requests", "work"))},
        "rss_mb_each_second": rss.result(),
    }


async def twice_the_capacity(url, texts, tolerance, seconds, case) -> dict:
    """Capacity is for passages. What ends in the first second, or in the drain, is left out."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        given = session, url, texts, tolerance
        capacity = await Clients(*given, passages=1).capacity()
        keys = {"deadline_ms": DEADLINE_MS} if case == "deadlines" else {}
        async with asyncio.TaskGroup() as calls:
            offers = [Clients(*given, passages=1, **keys).offer(calls, 2 * capacity, seconds)]
            if case == "long":
                offers.append(Clients(*given, passages=0).offer(calls, QUESTIONS_PER_S, seconds))
            phases = dict(
                zip(("passages", "questions"), await asyncio.gather(*offers), strict=False)
            )
    delivered = sum(1 < sum(times) <= seconds for times in phases["passages"].served)
    endings = {ending for phase in phases.values() for ending in phase.endings}
    return {
        "capacity_per_s": round(capacity, 1),
        "passages_delivered_share": round(delivered / (seconds - 1) / capacity, 3),
        **{name: dict(phase.endings) | phase.summary() for name, phase in phases.items()},
        "sound": endings <= {*SOUND, "504 expired, for own vector"},
    }


@contextmanager
def serving(flags):
    command = [sys.executable, "-m", "harness", "serve", *flags.split(), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (ready := server.stdout.readline().split()):
                sys.exit("error: the server did not start.")
            yield ready[-1], server
        finally:
            server.terminate()


def texts_with_vectors(xquad: Path, manifest) -> list[list[tuple[str, np.ndarray]]]:
    """Questions, and the passages that fit."""
    found, tokenizer, reference = (
        read_retrieval(xquad),
        Tokenizer(manifest),
        Reference(open_engine(Model(manifest), 1)),
    )
    return [
        [
            (text, reference.vector(tokens.ids.tobytes()))
            for text, tokens in zip(texts, tokenizer.encode(texts), strict=True)
            if not tokens.refusal
        ]
        for texts in (found.questions, found.passages)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Overload a server of its own, on loopback.")
    parser.add_argument("xquad", type=Path, help="xquad.en.json, from google-deepmind/xquad")
    parser.add_argument("--case", choices=("recovery", "deadlines", "long"), default="recovery")
    parser.add_argument("--policy", default="adaptive", help="for the case of recovery")
    parser.add_argument("--seconds", type=int, default=60, choices=range(2, 121), metavar="2..120")
    parser.add_argument("--out", type=Path, help="also write the result here")
    args = parser.parse_args()
    manifest = load_manifest("minilm")
    texts = texts_with_vectors(args.xquad, manifest)
    given = texts, manifest.tolerance, args.seconds
    if args.case == "recovery":
        with serving(f"--policy {args.policy}") as (url, server):
            found = {"policy": args.policy} | asyncio.run(measure(url, server, *given))
    else:
        ours = [f"--policy {name}" for name in ("adaptive", "continuous", "deadline")]
        found = {}
        for flags in ours if args.case == "deadlines" else ["", f"--slo {SLO}"]:
            with serving(flags) as (url, _):
                found[f"serve {flags}".strip()] = asyncio.run(
                    twice_the_capacity(url, *given, args.case)
                )
        found["sound"] = all(each["sound"] for each in found.values())
    setting = {"format": 1, "cpu": cpu_name(), "cpus": available_cpus()}
    document = json.dumps(setting | found, indent=1)
    print(document)
    if args.out:
        args.out.write_text(document + "\n")
    sys.exit(0 if found["sound"] else 1)


if __name__ == "__main__":
    main()
