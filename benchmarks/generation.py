"""Does the generation simulator take time linear in a trace's size?

    python -m benchmarks.generation AzureLLMInferenceTrace_conv.csv [--out FILE.json]

Simulates a quarter, a half and all of the trace, then the trace played four times in a row, and
prints the time for each request. Linear growth keeps that figure level. At its own rate the Azure
sample overloads these servers, so the queue grows with the trace too.
"""

import argparse
import time
from dataclasses import replace

from benchmarks.common import publish
from harness.tools.generation.engine import Decoder, simulate
from harness.tools.generation.records import ServerSettings
from harness.tools.generation.sweep import plan_servers
from harness.tools.generation.traffic import OfferedTraffic, plan_traffic

SIZES = (0.25, 0.5, 1, 4)
REPEATS = 3


def resized(offer: OfferedTraffic, size: float) -> OfferedTraffic:
    lap_ns = offer.jobs[-1].arrival_ns
    laps = [
        replace(job, arrival_ns=job.arrival_ns + lap * lap_ns)
        for lap in range(max(1, int(size)))
        for job in offer.jobs
    ]
    return replace(offer, jobs=laps[: int(size * len(offer.jobs))])


def microseconds_a_request(server: Decoder, offer: OfferedTraffic) -> float:
    best = float("inf")
    for _ in range(REPEATS):
        started = time.process_time()
        simulate(server, offer)
        best = min(best, time.process_time() - started)
    return best * 1e6 / len(offer.jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the generation simulator on a trace.")
    parser.add_argument("trace", help="a trace with prompt and output lengths")
    parser.add_argument("--out", help="a JSON file for the figures")
    arguments = parser.parse_args()
    traffic = plan_traffic(arguments.trace)
    offers = [resized(traffic.offers(traffic.rates[0])[0], size) for size in SIZES]
    servers = {server.policy: server for server in plan_servers(ServerSettings(), max_batches=[32])}
    chunked = ServerSettings(prompt_token_ms=0.05, max_num_batched_tokens=512)
    cases = {**servers, "continuous, chunked prefill": Decoder("continuous", 32, chunked)}
    rows = []
    for name, server in cases.items():
        times = [microseconds_a_request(server, offer) for offer in offers]
        by_size = {str(len(offer.jobs)): us for offer, us in zip(offers, times, strict=True)}
        rows.append({"server": name, **by_size, "last_over_first": times[-1] / times[0]})
    publish(arguments.out, microseconds_a_request=rows)


if __name__ == "__main__":
    main()
