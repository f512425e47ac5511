"""Does `serve` stay correct and level for ten minutes among unruly clients and dying workers?

    python -m benchmarks.soak xquad.en.json --out results/soak.json

Starts its own server on loopback, with the default policy and queues. Queries, bulk calls,
documents of the model's full length, slow clients and clients that hang up arrive at steady rates,
and once a minute the worker is killed. It ends with SIGTERM while hundreds of calls are open and
more keep coming. Every vector is compared with the one-by-one vector of its own text.
It measures no speed. Exits 1 if any of its checks fails.
"""

import argparse
import asyncio
import errno
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import psutil

from benchmarks.overload import texts_with_vectors
from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.system.cpus import available_cpus, cpu_name

BULK_TEXTS = 48
PATIENCE_S = 120
"""A call or a slow client that has no ending after this long counts as hanging."""
SAMPLE_S = 5
MOST_GROWTH = 1.05
"""Flat means that the last three minutes' median is at most this times that of minutes 3 to 5."""
DRAIN_MS = 3000
"""Too short for a full queue, so that some open calls finish and some are given up."""
DUE = {
    "open at SIGTERM": {"own vectors", "queue_full", "closed"},
    "after SIGTERM": {"own vectors", "queue_full", "closed", "port closed"},
    "long document": {"own vectors", "worker_died"},
    "query": {"own vectors", "worker_died"},
    "bulk call": {"own vectors", "worker_died"},
    "slow upload": {"own vectors", "worker_died"},
    "hangs up": {"left"},
    "silent": {"closed"},
    "half headers": {"closed"},
    "half body": {"408, closed"},
    "idle after a call": {"200, closed", "500, closed"},
}


def head(length):
    return b"POST /embed HTTP/1.1\r\nHost: soak\r\nContent-Length: %d\r\n\r\n" % length


def raw_call(texts):
    body = json.dumps({"inputs": texts}).encode()
    return head(len(body)) + body


class Soak:
    def __init__(self, session, server, origin, texts, tolerance):
        self.session, self.server, self.origin, self.tolerance = session, server, origin, tolerance
        self.questions, self.passages, self.documents = texts
        self.draw = random.Random(0)
        self.endings, self.kills = defaultdict(Counter), Counter()
        self.killed_s, self.vectors, self.max_abs_diff = -math.inf, 0, 0.0
        self.samples = defaultdict(list)

    async def client(self, kind, play):
        try:
            ending = await asyncio.wait_for(play(), PATIENCE_S)
        except TimeoutError:
            ending = "no ending"
        except (OSError, aiohttp.ClientError) as error:
            refused = getattr(error, "errno", None) == errno.ECONNREFUSED
            ending = "port closed" if refused else type(error).__name__
        self.endings[kind][ending] += 1

    async def call(self, pairs, slowly=False):
        route, key = self.draw.choice([("/v1/embeddings", "input"), ("/embed", "inputs")])
        body, started_s = json.dumps({key: [text for text, _ in pairs]}).encode(), time.monotonic()

        async def trickle():
            for part in np.array_split(np.frombuffer(body, np.uint8), 10):
                yield part.tobytes()
                await asyncio.sleep(1)

        async with self.session.post(
            self.origin + route, data=trickle() if slowly else body
        ) as got:
            reply = await got.json()
        if got.status != 200:
            code = reply.get("code") or reply["error"]["code"]
            unexplained = code == "worker_died" and self.killed_s < started_s - 1
            return f"{code}, with no kill" if unexplained else code
        rows = reply if key == "inputs" else [entry["embedding"] for entry in reply["data"]]
        expected = np.array([vector for _, vector in pairs])
        if key == "inputs":  # TEI's route normalises, whether or not the model does.
            expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        if np.shape(rows) != expected.shape:
            return "wrong vectors"
        difference = float(np.abs(np.array(rows, float) - expected).max())
        self.vectors += len(rows)
        self.max_abs_diff = max(self.max_abs_diff, difference)
        return "own vectors" if difference <= self.tolerance else "wrong vectors"

    async def raw(self, sent, leave_s=None):
        """Sends these bytes, and then hangs up, or waits for the server to do so."""
        address = urlsplit(self.origin)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write(sent)
            if leave_s is not None:
                await asyncio.sleep(leave_s)
                return "left"
            received = await reader.read()
            return f"{received[9:12].decode()}, closed" if received else "closed"
        finally:
            writer.close()

    async def hang_up(self):
        texts = [text for text, _ in self.draw.sample(self.passages, self.draw.choice([1, 20]))]
        return await self.raw(raw_call(texts), self.draw.uniform(0, 0.1))

    def clients(self):
        """Each kind, with the seconds between two of them."""
        sample = self.draw.sample
        return [
            ("query", 0.1, lambda: self.call(sample(self.questions, 1))),
            ("bulk call", 10, lambda: self.call(sample(self.passages, BULK_TEXTS))),
            ("long document", 20, lambda: self.call(sample(self.documents, 1))),
            ("slow upload", 2, lambda: self.call(sample(self.questions, 2), slowly=True)),
            ("hangs up", 1, self.hang_up),
            ("silent", 1, lambda: self.raw(b"")),
            ("half headers", 1, lambda: self.raw(head(99)[:30])),
            ("half body", 1, lambda: self.raw(head(99) + b'{"inputs": ')),
            ("idle after a call", 1, lambda: self.raw(raw_call("Is it on?"))),
        ]

    def processes(self):
        """The server's own, and its workers."""
        found = [self.server, *self.server.children(recursive=True)]
        workers = [each for each in found if "harness.measuring.workers.process" in each.cmdline()]
        return [each for each in found if each not in workers], workers

    async def kill_worker(self):
        self.killed_s = time.monotonic()
        for worker in self.processes()[1]:
            worker.kill()
            self.kills["killed"] += 1
        for status, name in ((503, "health_gave_503"), (200, "health_gave_200_again")):
            with suppress(TimeoutError):
                async with asyncio.timeout(25):
                    while await self.status("/health") != status:
                        await asyncio.sleep(0.02)
                    self.kills[name] += 1

    async def status(self, route):
        async with self.session.get(self.origin + route) as reply:
            return reply.status

    def open_files(self):
        return sum(each.num_fds() for each in self.processes()[0])

    async def sample(self):
        own, workers = self.processes()
        for name, group in (("server_rss_mb", own), ("worker_rss_mb", workers)):
            self.samples[name].append(round(sum(p.memory_info().rss for p in group) / 1e6, 1))
        self.samples["open_files"].append(self.open_files())

    async def run(self, seconds):
        origin_s = time.monotonic()

        async def every(period_s, first_s, start):
            for due_s in np.arange(first_s, seconds, period_s):
                await asyncio.sleep(origin_s + due_s - time.monotonic())
                tasks.create_task(start())

        async with asyncio.TaskGroup() as tasks:
            for kind, period_s, play in self.clients():
                tasks.create_task(every(period_s, 0, lambda k=kind, p=play: self.client(k, p)))
            tasks.create_task(every(60, 30.3, self.kill_worker))  # Just after a bulk call came.
            tasks.create_task(every(SAMPLE_S, SAMPLE_S - 1, self.sample))
        async with self.session.get(self.origin + "/metrics") as reply:
            lines = [line.split() for line in (await reply.text()).splitlines() if line[0] != "#"]
        wanted = ("requests_total", "worker_restarts", "queue_depth")
        named = {name.removeprefix("batch_budget_"): value for name, value in lines}
        return {name: float(value) for name, value in named.items() if name.startswith(wanted)}

    async def drain(self):
        """Fills both queues, sends SIGTERM, and keeps calling. Returns how many calls were open."""
        sample = self.draw.sample
        plays = [
            *[lambda: self.call(sample(self.passages, 20))] * 100,
            *[lambda: self.call(sample(self.passages, 1))] * 400,
            *[lambda: self.call(sample(self.questions, 2), slowly=True)] * 150,
        ]
        async with asyncio.TaskGroup() as tasks:
            calls = [tasks.create_task(self.client("open at SIGTERM", play)) for play in plays]
            while not self.endings["open at SIGTERM"]["queue_full"] and not all(
                call.done() for call in calls
            ):
                await asyncio.sleep(0.01)
            still_open = sum(not call.done() for call in calls)
            self.server.terminate()
            until_s = time.monotonic() + PATIENCE_S
            while self.server.poll() is None and time.monotonic() < until_s:
                tasks.create_task(
                    self.client("after SIGTERM", lambda: self.call(sample(self.questions, 1)))
                )
                await asyncio.sleep(0.01)
        return still_open


def growth(samples):
    tenth = len(samples) / 10
    early, late = samples[round(2 * tenth) : round(5 * tenth)], samples[round(7 * tenth) :]
    return {"early": median_low(early), "late": median_low(late), "most": max(samples)}


async def measure(server, origin, texts, tolerance, seconds):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        soak = Soak(session, server, origin, texts, tolerance)
        await asyncio.sleep(1)
        files_before = soak.open_files()
        counted = await soak.run(seconds)
    await asyncio.sleep(1)
    files = {"before": files_before, "after": soak.open_files()}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as soak.session:
        open_at_sigterm = await soak.drain()
    levels = {name: growth(samples) for name, samples in soak.samples.items()}
    kills = soak.kills
    return {
        "checks": {
            "the_queue_was_full_at_sigterm": "queue_full" in +soak.endings["open at SIGTERM"],
            "every_ending_was_due": all(soak.endings[k].keys() <= due for k, due in DUE.items()),
            "health_followed_each_kill": len(kills) == 3 and len(set(kills.values())) == 1,
            "each_worker_was_replaced": counted["worker_restarts_total"] == kills["killed"],
            "nothing_is_left": counted["queue_depth"] == 0 and files["after"] <= files["before"],
            **{f"{k}_is_flat": v["late"] <= MOST_GROWTH * v["early"] for k, v in levels.items()},
        },
        "endings": soak.endings,
        "calls_open_at_sigterm": open_at_sigterm,
        "vectors_checked": soak.vectors,
        "max_abs_diff": soak.max_abs_diff,
        "workers": kills,
        "server": counted,
        "open_files_at_rest": files,
        "levels": levels,
        f"samples_every_{SAMPLE_S}_s": soak.samples,
    }


def documents_with_vectors(manifest):
    model = Model(manifest)
    reference = Reference(open_engine(model, 1))
    texts = [model.tokenizer.text_of_length(manifest.max_length, salt) for salt in range(3)]
    vectors = [reference.vector(each.ids.tobytes()) for each in model.tokenizer.encode(texts)]
    return list(zip(texts, vectors, strict=True))


def main():
    parser = argparse.ArgumentParser(description="Soak a server of its own, on loopback.")
    parser.add_argument("xquad", type=Path, help="xquad.en.json, from google-deepmind/xquad")
    parser.add_argument("--minutes", type=int, default=10, help="under 7, nothing is level yet")
    parser.add_argument("--manifest", default="minilm", help="its limit is the documents' length")
    parser.add_argument("--out", type=Path, help="also write the result here")
    args = parser.parse_args()
    manifest = load_manifest(args.manifest)
    texts = (*texts_with_vectors(args.xquad, manifest), documents_with_vectors(manifest))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "errors").open("w+") as errors:
        flags = ["--port", "0", "--access-log", f"{folder}/access.jsonl"]
        flags += ["--manifest", args.manifest, "--drain-ms", str(DRAIN_MS)]
        command = [sys.executable, "-m", "harness", "serve", *flags]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as server:
            try:
                if not (ready := server.stdout.readline().split()):
                    sys.exit(f"error: the server did not start. {Path(errors.name).read_text()}")
                origin = ready[-1].removesuffix("/v1/embeddings")
                seconds = 60 * args.minutes
                found = asyncio.run(measure(server, origin, texts, manifest.tolerance, seconds))
            finally:
                if server.poll() is None:
                    server.terminate()
            status = server.wait(60)
        said = Path(errors.name).read_text()
    print(said, file=sys.stderr)
    found["checks"]["clean_exit_and_no_traceback"] = status == 0 and "Traceback" not in said
    setting = {"format": 1, "cpu": cpu_name(), "cpus": available_cpus(), "minutes": args.minutes}
    setting |= {"manifest": manifest.name, "document_tokens": manifest.max_length}
    document = json.dumps(setting | found, indent=1)
    print(document)
    if args.out:
        args.out.write_text(document + "\n")
    sys.exit(0 if all(found["checks"].values()) else 1)


if __name__ == "__main__":
    main()
