"""Every server on every offer, and what the result keeps of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import msgspec

from harness.core.errors import InputError
from harness.core.search import LoadSearch
from harness.generation.capacity import capacity
from harness.generation.engine import Decoder
from harness.generation.metrics import simulate, timeline
from harness.generation.published import compare
from harness.generation.ranking import ranked, server_name
from harness.generation.records import (
    GenerationResult,
    HighestRate,
    PublishedFigure,
    Row,
    Serving,
    Timeline,
)
from harness.generation.servers import plan_servers
from harness.generation.traffic import Traffic, plan_traffic
from harness.machine.provenance import versions
from harness.workloads.generate import check_range

TIMELINE_ATTEMPTS = 40


def sweep(
    servers: Sequence[Decoder],
    traffic: Traffic,
    ttft_limit_ms: float | None = None,
    command: Sequence[str] = (),
    progress: Callable[[float, float], None] = lambda done, total: None,
) -> GenerationResult:
    check_range("--ttft-limit-ms", ttft_limit_ms, 0.001, 1e9)
    if ttft_limit_ms is not None and traffic.rates == (None,):
        raise InputError(
            "--ttft-limit-ms needs a rate to vary, but the trace's requests all come at once. "
            "Use a longer part of the trace."
        )
    runs = len(traffic.rates) * len(traffic.seeds)
    # A search takes about ten rates.
    search_runs = 0 if ttft_limit_ms is None else 10 * len(traffic.seeds)
    total = len(servers) * (runs + search_runs)

    rows: list[Row] = []
    timelines: dict[str, Timeline] = {}
    busiest = max(traffic.rates, key=lambda rate: rate or 0)
    for rate in traffic.rates:
        offers = traffic.offers(rate)
        for server in servers:
            for offer in offers:
                row, attempts = simulate(server, offer)
                rows.append(row)
                progress(len(rows), total)
                # The first seed, so that every server is drawn on the same requests.
                if rate == busiest and server_name(row) not in timelines:
                    timelines[server_name(row)] = timeline(row, attempts[:TIMELINE_ATTEMPTS], "ms")

    highest_rates = []
    if ttft_limit_ms is not None:
        for searched, server in enumerate(servers):
            tick = partial(progress, len(rows) + searched * search_runs, total)
            highest_rates.append(highest_rate(server, traffic, ttft_limit_ms, tick))
    return GenerationResult(
        command=list(command),
        settings=servers[0].settings,
        workload=traffic.workload,
        rows=rows,
        highest_rates=highest_rates,
        published=_beside_the_study(servers, traffic, rows),
        timelines=[timelines[name] for name in _best_of_each_policy(rows)],
        versions=versions(["batch-budget"]),
    )


def _best_of_each_policy(rows: list[Row]) -> list[str]:
    """The static and the continuous server that the verdict compares."""
    best = {seeds[0].policy: server_name(seeds[0]) for seeds in reversed(ranked(rows))}
    policies = dict.fromkeys(row.policy for row in rows if row.policy != "sequential")
    return [best[policy] for policy in policies]


def _beside_the_study(
    servers: Sequence[Decoder], traffic: Traffic, rows: list[Row]
) -> list[PublishedFigure]:
    """Empty unless this sweep is the study's; then its other static batcher is run too."""
    looks_ahead = servers[0].settings.as_published
    settings = Serving(as_published=looks_ahead)
    if traffic != plan_traffic() or not set(plan_servers(settings)) <= set(servers):
        return []
    flipped = msgspec.structs.replace(settings, as_published=not looks_ahead)
    offers = [offer for rate in traffic.rates for offer in traffic.offers(rate)]
    other = [row for row in rows if row.policy != "static"] + [
        simulate(replace(server, settings=flipped), offer)[0]
        for server in servers
        if server.policy == "static"
        for offer in offers
    ]
    return compare(rows, other) if looks_ahead else compare(other, rows)


HALVINGS = 12
PRECISION = 1.01


def highest_rate(
    server: Decoder, traffic: Traffic, ttft_limit_ms: float, tick: Callable[[], None]
) -> HighestRate:
    """The rate at which every seed's p95 holds, to within 1%, and never above capacity."""

    @cache
    def worst_p95_ms(rate: float) -> float:
        worst = -math.inf
        for offer in traffic.offers(rate):
            p95 = simulate(server, offer)[0].ttft_ms.p95
            worst = max(worst, math.inf if p95 is None else p95)
            tick()
        return worst

    ceiling = min(capacity(server, offer).requests_per_s for offer in traffic.offers(1.0))
    lowest = ceiling / 2**HALVINGS
    search = LoadSearch(start=ceiling, lowest=lowest, highest=ceiling, step=2, precision=PRECISION)
    rate = search.run(lambda rate: worst_p95_ms(rate) <= ttft_limit_ms)
    p95 = worst_p95_ms(rate or lowest) if ceiling else math.inf
    return HighestRate(
        policy=server.policy,
        max_batch=server.max_batch,
        pools=server.pools,
        ttft_limit_ms=ttft_limit_ms,
        rate=rate,
        ttft_p95_ms=p95 if math.isfinite(p95) else None,
        bound_by="capacity" if rate == ceiling else "ttft",
    )
