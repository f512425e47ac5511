"""Scheduling to limits, on the virtual clock: rates held, overload, and engines of every cost.

    python -m benchmarks.limits FOLDER [rates confirm overload engines] --out results/limits.json

FOLDER holds xquad.en.json and AzureLLMInferenceTrace_conv.csv. `rates` has the workloads on which
`deadline` was tuned. `confirm` has other seeds, limits and costs. See docs/benchmarks.md.
"""

import argparse
import csv
import math
import random
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, product
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import MANIFEST, publish
from harness.model.model import Model
from harness.scheduling.cost import PositionCost
from harness.scheduling.limits import read_limits
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Request
from harness.scheduling.specs import BUILT_IN
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import exact_timing, play_virtual
from harness.system.percentiles import spread
from harness.traces.corpus import read_retrieval

REQUESTS, HANDOVER_NS, BULK_TEXTS = 3000, 200_000, 8
"""Each start and each resumption costs a handover. A bulk call has so many texts on average."""
TRAFFIC = ("poisson", "azure", "bulk")
OURS = ("adaptive", "continuous", "deadline")


@dataclass(frozen=True)
class Encoder:
    call_ns: float
    token_ns: float
    attention_ns: float

    def padded_ns(self, size, width):
        return self.call_ns + size * width * (self.token_ns + self.attention_ns * width)

    def packed_ns(self, lengths):
        return self.call_ns + sum([n * (self.token_ns + self.attention_ns * n) for n in lengths])


SETS = {  # MiniLM on two machines; a seed; p95 limits for questions and passages, in T.
    "rates": (Encoder(1.3e6, 225e3, 150), 1, [(2, 4), (1 / 2, 4), (1 / 3, 4), (2, 2), (1, 10)]),
    "confirm": (Encoder(1.7e6, 92e3, 37), 2, [(3, 6), (0.6, 3), (0.4, 8), (1.5, 2.5), (1, 5)]),
}


class Workloads:
    def __init__(self, folder):
        found, count = read_retrieval(folder / "xquad.en.json"), Model(MANIFEST).tokenizer.count
        self.lengths = {
            name: [n for n in map(count, texts) if n <= MANIFEST.max_length]
            for name, texts in (("question", found.questions), ("passage", found.passages))
        }
        with (folder / "AzureLLMInferenceTrace_conv.csv").open() as log:
            times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in csv.DictReader(log)]
        self.azure_s = [(each - times[0]).total_seconds() for each in times]

    def draw(self, traffic, seed, passages=0.2):
        """Return (time, class, tokens, call) for each text. The times run from 0 to 1."""
        draw, calls, texts = random.Random(seed), [], 0
        size = BULK_TEXTS if traffic == "bulk" else 1
        while texts < REQUESTS:
            is_passage = draw.random() * (passages / size + 1 - passages) < passages / size
            name, count = (
                ("passage", draw.randint(1, 2 * size - 1)) if is_passage else ("question", 1)
            )
            calls.append((name, draw.choices(self.lengths[name], k=count)))
            texts += count
        times = list(accumulate(draw.expovariate(1) for _ in calls))
        if traffic == "azure":
            times = self.azure_s[seed * REQUESTS :][: len(calls)]
        return [
            ((at - times[0]) / (times[-1] - times[0]), name, tokens, str(number))
            for number, (at, (name, lengths)) in enumerate(zip(times, calls, strict=True))
            for tokens in lengths
        ]


def play(spec, rows, rate, cost, limits=None, deadline_ms=None):
    """Return each request with its latency in ms."""
    requests = []
    for n, (at, name, tokens, call) in enumerate(rows):
        at_ns = round(at * len(rows) / rate * NS_PER_S)
        until_ns = deadline_ms and at_ns + deadline_ms * NS_PER_MS
        requests.append(Request(str(n), tokens, at_ns, name, until_ns, 5 * tokens, n, call))
    exact = exact_timing(cost)
    trial = play_virtual(
        Timetable(requests, MANIFEST.max_length, layers=6),
        load_policy(spec, cost, limits),
        spec,
        Conditions(),
        lambda job, idle_ns: (exact(job, idle_ns)[0], HANDOVER_NS),
    )
    return [
        (request, (end_ns - request.arrival_ns) / NS_PER_MS if how == "completed" else math.inf)
        for request, how, end_ns in zip(requests, trial.outcome, trial.end_ns, strict=True)
    ]


def capacity_per_s(rows, cost):
    """The encoder's greatest throughput, in packed batches of 512 tokens."""
    lengths = [row[2] for row in rows]
    calls_ns = (sum(lengths) / 512 - 1) * cost.call_ns
    return len(rows) * NS_PER_S / (cost.packed_ns(lengths) + calls_ns)


def calls_ms(played, name):
    latencies = {}
    for request, ms in played:
        if request.class_name == name:
            latencies[request.call] = max(ms, latencies.get(request.call, 0))
    return spread(latencies.values())


def rate_held(spec, rows, cost, limits_ms, low):
    """Bisect to 1%, from `low` up. Return 0 if the limits do not hold even there."""
    limits = read_limits(",".join(f"{name}:call_p95={ms}" for name, ms in limits_ms.items()))

    def holds(rate):
        played = play(spec, rows, rate, cost, limits)
        return all(calls_ms(played, name).p95 <= ms for name, ms in limits_ms.items())

    if not holds(low):
        return 0, None
    high = 1.3 * capacity_per_s(rows, cost)
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, max(ms for _, ms in play(spec, rows, low, cost, limits))


def cells(workloads, name):
    cost, seed, pairs = SETS[name]
    unit_ms = cost.packed_ns([256]) / NS_PER_MS
    for traffic, (question, passage) in product(TRAFFIC, pairs):
        passage_ms = passage * unit_ms * (BULK_TEXTS if traffic == "bulk" else 1)
        limits_ms = {"question": round(question * unit_ms), "passage": round(passage_ms)}
        yield traffic, workloads.draw(traffic, seed), cost, limits_ms


def best_other(rows, cost, limits_ms):
    best = 0.05 * capacity_per_s(rows, cost), None, None
    for spec in dict.fromkeys(["continuous", "adaptive", *BUILT_IN]):
        if spec != "deadline":
            rate, slowest_ms = rate_held(spec, rows, cost, limits_ms, 1.01 * best[0])
            best = (rate, spec, slowest_ms) if rate else best
    return best


def rates(workloads, name):
    found = []
    for traffic, rows, cost, limits_ms in cells(workloads, name):
        theirs, other, their_slowest_ms = best_other(rows, cost, limits_ms)
        ours, slowest_ms = rate_held("deadline", rows, cost, limits_ms, theirs / 2)
        found.append(
            {
                "traffic": traffic,
                "limits_ms": "/".join(map(str, limits_ms.values())),
                "best_other": other,
                "its_load": theirs / capacity_per_s(rows, cost),
                "deadline_load": ours / capacity_per_s(rows, cost),
                "ratio": ours / theirs,
                "its_slowest_ms": their_slowest_ms,
                "slowest_ms": slowest_ms,
            }
        )
    ratios = [row["ratio"] for row in found]
    return {name: found, f"{name}_ratio": [{"mean": geometric_mean(ratios), "least": min(ratios)}]}


def overload(workloads, name):
    """At twice capacity, with deadlines of 500 ms: the tokens delivered, over capacity's."""
    found = []
    for (cost, seed, _), passages in product(SETS.values(), (1, 0.2, 0)):
        rows = workloads.draw("poisson", seed, passages)
        rate, row = 2 * capacity_per_s(rows, cost), {}
        for spec in OURS:
            played = play(spec, rows, rate, cost, deadline_ms=500)
            last_ns = played[-1][0].arrival_ns  # What ends in the drain does not count.
            done = [r.length for r, ms in played if r.arrival_ns + ms * NS_PER_MS <= last_ns]
            row[spec] = 2 * sum(done) / sum(each[2] for each in rows)
        found.append({"token_us": cost.token_ns / 1000, "passages": passages, **row})
    return {name: found}


def engines(workloads, name):
    """The default policy's p95 over the best plain batcher's, at shares of the best's capacity."""
    sizes, found = (1, 2, 4, 8, 16, 32, 64, 128, 256), []
    plain = [f"longest:max_batch={size},max_wait_ms=0" for size in sizes]  # The first is `single`.
    for call_ms, token_us, passages in product((0.1, 1.5, 20), (1, 20, 250), (0.2, 0)):
        cost = PositionCost(call_ms * NS_PER_MS, token_us * 1000)
        rows = workloads.draw("poisson", 3, passages)
        lengths, row = [each[2] for each in rows], {}
        least_ns = min(
            sum(cost.padded_ns(size, max(lengths[n : n + size])) for n in range(0, len(rows), size))
            for size in sizes
        )
        for load in (0.3, 0.7):
            rate = load * len(rows) * NS_PER_S / least_ns
            *theirs, packed, padded = (
                spread(ms for _, ms in play(spec, rows, rate, cost)).p95
                for spec in (*plain, "continuous", "continuous:pack=false")
            )
            row |= {f"at_{load}": packed / min(theirs), f"padded_at_{load}": padded / min(theirs)}
        found.append({"call_ms": call_ms, "token_us": token_us, "passages": passages, **row})
    return {name: found}


PARTS = {"rates": rates, "confirm": rates, "overload": overload, "engines": engines}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    given = Workloads(options.folder)
    for part in options.parts:
        publish(options.out, **PARTS[part](given, part))
