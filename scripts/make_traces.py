"""Write the built-in traces: python scripts/make_traces.py [FOLDER]"""

import sys
from dataclasses import replace
from pathlib import Path

from harness.scheduling.request import NS_PER_MS, Arrival
from harness.traces.lengths import DEFAULT_LENGTHS, parse_lengths
from harness.traces.making import make_trace, times_ns
from harness.traces.options import Recipe
from harness.traces.trace import Trace, write_trace

# About 7 ms a request, one by one, with MiniLM on one thread.
MIX = parse_lengths(DEFAULT_LENGTHS)


def part(requests: tuple[Arrival, ...], name: str, delay_ms: int) -> list[Arrival]:
    return [
        replace(each, class_name=name, arrival_ns=each.arrival_ns + delay_ms * NS_PER_MS)
        for each in requests
    ]


def in_order(requests: list[Arrival]) -> tuple[Arrival, ...]:
    ordered = sorted(requests, key=lambda each: each.arrival_ns)
    return tuple(replace(each, id=str(number)) for number, each in enumerate(ordered, 1))


def article() -> Trace:
    arrivals = Recipe("burst", rate=20, burst_size=8, burst_spacing_ms=1)
    repeats = [1, 32, 2, 16] * 16
    times = times_ns(arrivals, seed=0)
    requests = tuple(
        Arrival(str(number), next(times), " ".join(["Inspect the bearing temperature."] * count))
        for number, count in enumerate(repeats, 1)
    )
    origin = {"arrivals": str(arrivals), "texts": "one sentence, 1, 32, 2 and 16 times in turn"}
    return Trace("article", requests, origin)


def sparse_long() -> Trace:
    """For three seconds, the next short request arrives before the last one is done.

    A policy that always prefers short requests serves no long one in that time, however it
    batches. The stream then thins out, so the mean load is below capacity and backlogs drain.
    """
    dense = Recipe("constant", rate=240, duration_s=3)
    thin = Recipe("constant", rate=60, duration_s=1.4)
    lengths = parse_lengths("mixed:24-30=1")
    first = make_trace(dense, lengths, seed=4).requests
    second = make_trace(thin, lengths, seed=5).requests
    long = make_trace(Recipe("constant", rate=2.5, requests=11), parse_lengths("mixed:160-200=1"))
    parts = part(first, "short", 0) + part(second, "short", 3000) + part(long.requests, "long", 50)
    origin = {
        "arrivals": f"short {dense} for 3 s, then {thin} for 1.4 s; long {long.origin['arrivals']}",
        "lengths": f"short {lengths}; long {long.origin['lengths']}",
    }
    return Trace("sparse-long", in_order(parts), origin, utilisation=0.95)


def ingestion() -> Trace:
    """Single queries go on arriving while one call of 150 passages is being worked off."""
    queries = make_trace(
        Recipe("poisson", rate=20, requests=120), parse_lengths("mixed:8-30=1"), seed=6
    )
    passages = make_trace(
        Recipe("constant", rate=1, requests=150, call_size="150"),
        parse_lengths("lognormal:median=142,sigma=0.28,min=60,max=256"),
        seed=7,
    )
    parts = part(queries.requests, "query", 0) + part(passages.requests, "ingest", 200)
    origin = {
        "arrivals": f"query {queries.origin['arrivals']}; ingest one call of 150 at 200 ms",
        "lengths": f"query {queries.origin['lengths']}; ingest {passages.origin['lengths']}",
    }
    return Trace("ingestion", in_order(parts), origin)


def traces() -> list[Trace]:
    bursts = Recipe("burst", rate=64, requests=256, burst_size=32, burst_spacing_ms=0.5)
    busy = Recipe("poisson", rate=130, requests=520, utilisation=0.9)
    return [
        article(),
        make_trace(Recipe("poisson", rate=25, requests=120), MIX, seed=1, name="low-load"),
        make_trace(bursts, MIX, seed=2, name="bursts"),
        make_trace(busy, MIX, seed=3, name="near-capacity"),
        sparse_long(),
        ingestion(),
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "traces"
    for trace in traces():
        write_trace(trace, folder / f"{trace.name}.jsonl")
