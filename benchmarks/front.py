"""How much CPU does `serve`'s front process take for a short call, beside the least it could?

    python -m benchmarks.front --out results/front.json

The yardstick is a bare aiohttp handler that tokenises the text and writes a fixed vector of the
same size. Both servers are pinned to one CPU and take turns of half a second, in a shuffled order.
The client and `serve`'s worker have another CPU. Calls are Poisson arrivals on kept connections,
each with one question, and both servers get the same ones. The figure is the ratio of the CPU time
of all their threads, with a 95% interval from resampling the rounds. It needs Linux.
"""

import argparse
import asyncio
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
import psutil
import tokenizers
from aiohttp import web

from benchmarks.common import MANIFEST, publish
from harness.machine.cpus import allowed_cpus
from harness.model.download import fetch_tokenizer

TURN_S = 0.5
WORDS = "how many pumps does the second hall have and who repairs their seals in winter".split()  # noqa: SIM905
SERVE = ["-m", "harness", "serve", "--port", "0"]


def bare():
    tokenizer = tokenizers.Tokenizer.from_file(str(fetch_tokenizer(MANIFEST)))
    tokenizer.no_padding()
    vector = np.random.default_rng(0).normal(0, 0.05, 384).astype(np.float32)

    async def embed(request):
        tokens = len(tokenizer.encode((await request.json())["input"]).ids)
        data = [{"object": "embedding", "index": 0, "embedding": vector.tolist()}]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "data": data, "model": "minilm", "usage": usage}
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
    app.router.add_post("/v1/embeddings", embed)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1/embeddings", flush=True)
    web.run_app(app, sock=listener, access_log=None, print=None)


@contextmanager
def started(command, cpu, other_cpu, folder=None):
    """The server's process and its URL."""
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as server:
        try:
            if not (ready := server.stdout.readline().split()):
                sys.exit(f"error: {' '.join(command)} did not start.")
            for process in (server, *server.children()):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, [cpu if process is server else other_cpu])
            yield server, ready[-1]
        finally:
            server.terminate()


def used(process):
    """Nanoseconds on a CPU, and times that it was given one, over all its threads."""
    files = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return np.array([file.read_text().split() for file in files], int).sum(axis=0)[[0, 2]]


async def turn(session, process, url, calls):
    async def call(due_s, text):
        await asyncio.sleep(origin_s + due_s - time.monotonic())
        async with session.post(url, json={"model": "minilm", "input": text}) as reply:
            assert len((await reply.json())["data"][0]["embedding"]) == 384

    before, origin_s = used(process), time.monotonic()
    await asyncio.gather(*(call(*each) for each in calls))
    await asyncio.sleep(0.01)  # What it does after the last reply counts too.
    return used(process) - before


async def measure(servers, rounds, count):
    draw, found = random.Random(0), {name: [] for name in servers}
    async with aiohttp.ClientSession() as session:
        for _ in range(rounds + 2):
            texts = [" ".join(draw.sample(WORDS, draw.randint(6, 14))) + "?" for _ in range(count)]
            calls = [(draw.uniform(0, TURN_S), text) for text in texts]
            for name in draw.sample(list(servers), len(servers)):
                found[name].append(await turn(session, *servers[name], calls) / count)
    return {name: np.array(turns[2:]) for name, turns in found.items()}  # Two were to warm up.


def row(name, turns, yardstick):
    picks = np.random.default_rng(0).integers(len(turns), size=(5000, len(turns)))
    ratios = turns[picks, 0].sum(axis=1) / yardstick[picks, 0].sum(axis=1)
    low, high = np.quantile(ratios, [0.025, 0.975]).tolist()
    cpu_ns, switches = turns.mean(axis=0).tolist()
    ratio = cpu_ns / float(yardstick[:, 0].mean())
    figures = {"cpu_ms": cpu_ns / 1e6, "switches": switches, "ratio": ratio}
    return {"server": name, **figures, "low": low, "high": high}


def main():
    parser = argparse.ArgumentParser(description="The front's CPU time for a short call.")
    parser.add_argument("--rate", type=int, default=60, help="calls a second")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--also", type=Path, help="another checkout, whose server takes turns too")
    parser.add_argument("--out", type=Path, help="also write the result here")
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.bare:
        return bare()
    if len(cpus := allowed_cpus()) < 2:
        sys.exit("error: this needs two CPUs.")
    commands = {"bare": (["-m", "benchmarks.front", "--bare"], None), "serve": (SERVE, None)}
    if args.also:
        commands["other checkout"] = SERVE, args.also
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(started([sys.executable, *words], cpus[0], cpus[-1], folder))
            for name, (words, folder) in commands.items()
        }
        os.sched_setaffinity(0, cpus[-1:])
        found = asyncio.run(measure(servers, args.rounds, round(args.rate * TURN_S)))
    setting = {"calls_a_second": args.rate, "rounds": args.rounds}
    rows = [row(name, turns, found["bare"]) | setting for name, turns in found.items()]
    return publish(args.out, each_short_call=rows)


if __name__ == "__main__":
    main()
