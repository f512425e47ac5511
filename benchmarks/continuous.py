"""The policy `continuous` beside the others, on XQuAD's questions and passages.

python -m benchmarks.continuous xquad.en.json [PART ...] [--out results/continuous.json]

The parts are: latency, saturation, sharing, serving and documents.
Each ratio between policies is from one interleaved run.
"""

import argparse
import asyncio
import math
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import aiohttp
import msgspec

from benchmarks.common import MANIFEST, publish, study, xquad_mix
from harness.measuring.commands.run import run_on
from harness.measuring.metrics.metrics import running_spans
from harness.measuring.metrics.objective import Objective
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.loads import capacity_per_s
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.runner import Simulator
from harness.measuring.verdict.statistics import paired_interval
from harness.model.model import load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling.trial import Conditions
from harness.system.messages import Observer
from harness.system.percentiles import spread
from harness.tools.predict.calibrate import find_cost_model
from harness.traces.corpus import read_retrieval
from harness.traces.making import make_trace
from harness.traces.options import Recipe

QUERIES_A_SECOND = 5
LONG_MODEL = "ibm-granite/granite-embedding-small-english-r2"


def mix_at(rate, requests):
    return make_trace(Recipe("poisson", rate, requests=requests), MIX, name="XQuAD, 80/20")


def ratio_row(summary, name, figure):
    theirs, ours = ([figure(run.metrics) for run in c.timed_runs] for c in summary.contenders)
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    found = paired_interval(logs, 1, anytime=False)
    return {"figure": name, "other": median(theirs), "continuous": median(ours), **vars(found)}


def half_loaded():
    """50% of `adaptive`'s saturated throughput."""
    trace = mix_at(1, 500)
    RUNNER.interleave = True
    rate = capacity_per_s(RUNNER, RUNNER.admit(trace), *RUNNER.describe(["adaptive"]), Conditions())
    return mix_at(rate / 2, 500)


def latency(_options):
    experiment = study(repeats=4, interleave=True)
    summary = run_on(experiment, RUNNER, ["adaptive", "continuous"], half_loaded(), 1)
    names = ("question:p95", "passage:p95", "question:p50", "encoder-time")
    return [ratio_row(summary, name, Objective.parse(name).of) for name in names]


def saturation(_options):
    """Lone calls that all arrive within a few milliseconds."""
    experiment = study(repeats=4, interleave=True)
    summary = run_on(experiment, RUNNER, ["packed", "continuous"], mix_at(1e5, 400), 1)
    return [ratio_row(summary, "requests a second", lambda metrics: metrics.throughput_per_s)]


def sharing(_options):
    """What sharing a step could save: how often a batch passes a layer at which another waits."""
    simulator, rows = (
        Simulator(
            ContenderResolver(MANIFEST, 1, lambda engine: find_cost_model(engine, Observer()))
        ),
        [],
    )
    step_ns = (
        2 * simulator.lineup.cost(simulator.engine).packed_ns([16])
        - simulator.lineup.cost(simulator.engine).packed_ns([16, 16])
    ) / 6
    trace = half_loaded()
    for load in (1, 1.6):
        (contender,) = run_on(study(repeats=1), simulator, ["continuous"], trace, load).contenders
        trial = contender.runs[0].trial
        # At best, each paused batch shares all its remaining layers with the one that paused it.
        steps = sum(6 - batch.pauses[0].layers_done for batch in trial.batches if batch.pauses)
        busy_ns = sum(end - start for b in trial.batches for start, end in running_spans(trial, b))
        rows.append(
            {"load": load / 2, "predicted_saving_at_most_percent": 100 * steps * step_ns / busy_ns}
        )
    return rows


async def ask(session, url, texts):
    started_s = time.monotonic()
    async with session.post(url, data=msgspec.json.encode({"input": texts})) as reply:
        await reply.read()
    return reply.status, time.monotonic() - started_s


async def queries(session, url, until):
    """An open loop, at Poisson times."""
    draw, calls = random.Random(0), []
    while not until.done():
        calls.append(asyncio.create_task(ask(session, url, [draw.choice(QUESTIONS)])))
        await asyncio.wait([until], timeout=draw.expovariate(QUERIES_A_SECOND))
    return await asyncio.gather(*calls)


async def ingest(session, url, callers, with_queries):
    texts = random.Random(1).choices(PASSAGES, k=2000)
    started_s = time.monotonic()
    bulk = asyncio.gather(*(ask(session, url, texts[n::callers]) for n in range(callers)))
    asked = await queries(session, url, bulk) if with_queries else []
    assert {status for status, _ in await bulk} == {200}
    return time.monotonic() - started_s, asked


async def against(url):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
        idle = await queries(session, url, asyncio.create_task(asyncio.sleep(10)))
        idle_s, rows = median(seconds for _, seconds in idle), []
        # The ingestion alone runs between the two, so that it is next to each.
        found = [await ingest(session, url, *case) for case in ((1, True), (1, False), (8, True))]
        for callers, (seconds, asked) in ((1, found[0]), (8, found[2])):
            p95_s = spread(seconds for _, seconds in asked).p95
            rows.append(
                {
                    "callers": callers,
                    "queries": len(asked),
                    "refused": len(asked) - Counter(status for status, _ in asked)[200],
                    "idle_median_ms": 1000 * idle_s,
                    "p95_ms": 1000 * p95_s,
                    "p95_over_idle": p95_s / idle_s,
                    "ingestion_s": seconds,
                    "alone_s": found[1][0],
                    "over_alone_plus_queries": seconds / (found[1][0] + len(asked) * idle_s),
                }
            )
    return rows


async def during_documents(url):
    """One query during each of several sendings of a document, at a random moment of it."""
    tokenizer, draw, rows = Tokenizer(load_manifest(LONG_MODEL)), random.Random(0), []
    async with aiohttp.ClientSession() as session:
        for tokens, times in ((1000, 20), (2000, 12), (8000, 6)):
            document, idle, during, first = [tokenizer.text_of_length(tokens, 0)], [], [], 0
            alone_s = min([(await ask(session, url, document))[1] for _ in range(2)])
            for _ in range(times):
                idle.append((await ask(session, url, QUESTIONS[:1]))[1])
                sent = asyncio.create_task(ask(session, url, document))
                await asyncio.sleep(draw.uniform(0.1, 0.8) * alone_s)
                status, seconds = await ask(session, url, QUESTIONS[:1])
                during.append(seconds)
                first += not sent.done()
                assert (status, (await sent)[0]) == (200, 200)
            rows.append(
                {
                    "tokens": tokens,
                    "answered_first": f"{first} of {times}",
                    "document_ms": 1000 * alone_s,
                    "idle_ms": 1000 * median(idle),
                    "median_over_idle": median(during) / median(idle),
                    "longest_over_idle": max(during) / median(idle),
                    "longest_wait_over_document": (max(during) - median(idle)) / alone_s,
                }
            )
    return rows


def served(client, *flags):
    words = [sys.executable, "-m", "harness", "serve", "--port", "0", *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            return asyncio.run(client(server.stdout.readline().split()[-1]))
        finally:
            server.terminate()


def serving(_options):
    return served(against)


def documents(_options):
    return served(during_documents, "--manifest", LONG_MODEL)


if __name__ == "__main__":
    studies = latency, saturation, sharing, serving, documents
    parts = {each.__name__: each for each in studies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--out")
    options = parser.parse_args()
    RUNNER = ModelRunner(ContenderResolver(MANIFEST, 1))
    MIX, data = (
        xquad_mix(options.xquad, RUNNER.model.tokenizer),
        read_retrieval(Path(options.xquad)),
    )
    QUESTIONS = data.questions
    PASSAGES = [text for text in data.passages if RUNNER.model.tokenizer.count(text) <= 256]
    for name in options.parts:
        publish(options.out, **{name: parts[name](options)})
