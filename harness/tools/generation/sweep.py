"""Simulating every server on every offer, and setting the published study's figures beside ours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import msgspec

from harness.measuring.records.provenance import versions
from harness.measuring.trials.loads import LoadSearch
from harness.system.checks import check_range
from harness.system.errors import InputError, suggest
from harness.tools.generation.engine import Decoder, capacity, make_timeline, simulate
from harness.tools.generation.records import (
    GenerationResult,
    HighestRate,
    PolicyName,
    PublishedFigure,
    Row,
    ServerSettings,
    Timeline,
    ranked,
    server_name,
)
from harness.tools.generation.traffic import Traffic, plan_traffic

POLICIES: dict[PolicyName, tuple[int, ...]] = {
    "sequential": (1,),
    "static": (8, 32),
    "continuous": (32,),
}
"""Each with the study's batch limits."""
MAX_RETRIES = 20
TOLERANCE = 0.03
_MEASURES: dict[tuple[str, str], Callable[[Row], float]] = {
    ("useful throughput", "tokens/s"): lambda row: row.useful_tokens_per_s,
    ("capacity", "tokens/s"): lambda row: row.capacity_tokens_per_s,
    ("capacity", "req/s"): lambda row: row.capacity_requests_per_s,
    ("TTFT p50", "ms"): lambda row: row.ttft_ms.p50 or 0.0,
    ("TTFT p50", "s"): lambda row: (row.ttft_ms.p50 or 0.0) / 1000,
    ("TTFT p95", "ms"): lambda row: row.ttft_ms.p95 or 0.0,
    ("padding", "%"): lambda row: 100 * row.padding_share,
    ("idle", "%"): lambda row: 100 * row.idle_share,
}
_Run = tuple[str, int, float]
"""A policy, its batch limit and a rate."""
# A run, a measure, its unit, and the figure as printed, since the digits give its rounding.
_FIGURES = (
    ("continuous", 32, 1.5, "capacity", "tokens/s", "599"),
    ("continuous", 32, 1.5, "capacity", "req/s", "3.44"),
    ("continuous", 32, 0.2, "useful throughput", "tokens/s", "32-38"),
    ("static", 8, 0.2, "useful throughput", "tokens/s", "32-38"),
    ("continuous", 32, 0.2, "TTFT p95", "ms", "32-33"),
    ("static", 8, 0.2, "TTFT p95", "ms", "3789-4527"),
    ("continuous", 32, 0.8, "TTFT p50", "ms", "28-30"),
    ("continuous", 32, 1.0, "TTFT p50", "ms", "29-31"),
    ("continuous", 32, 1.5, "TTFT p50", "ms", "31-36"),
    ("static", 8, 0.8, "TTFT p50", "s", "3.7-12"),
    ("static", 8, 1.0, "TTFT p50", "s", "6.5-33.8"),
    ("static", 8, 1.5, "TTFT p50", "s", "63.5-74.9"),
    ("static", 8, 1.5, "padding", "%", "51"),
    ("static", 32, 1.5, "padding", "%", "64"),
    ("continuous", 32, 1.5, "idle", "%", "0-1.8"),
    ("continuous", 32, 1.5, "TTFT p95", "ms", "46"),
)
# The study names no batch limits for its range of padding. These are the runs that it quotes.
_PADDING_RUNS = {("static", 8, 0.8), ("static", 8, 1.0), ("static", 8, 1.5), ("static", 32, 1.5)}
TIMELINE_ATTEMPTS = 40
HALVINGS = 12
PRECISION = 1.01


def plan_servers(
    settings: ServerSettings, policies: Sequence[str] = (), max_batches: Sequence[int] = ()
) -> list[Decoder]:
    """List the servers to simulate. With `long_above`, each that batches also comes with pools."""
    _check(settings)
    for size in max_batches:
        check_range("--max-batch", size, 1, 1e9)
    names = {str(name): name for name in POLICIES}
    servers = []
    for word in dict.fromkeys(policies or names):
        if (policy := names.get(word)) is None:
            raise InputError(f"--policy {word} is unknown here. {suggest(word, names)}")
        batches = policy != "sequential"
        for size in dict.fromkeys(max_batches if batches and max_batches else POLICIES[policy]):
            servers.append(Decoder(policy, size, settings))
            if batches and settings.long_above is not None:
                servers.append(Decoder(policy, size, settings, pools=True))
    for server in servers:
        if server.policy == "continuous" and min(server.pool_slots) < 1:
            raise InputError(
                f"--max-batch {server.max_batch} leaves one of the two pools without a slot. "
                "Give at least 2, and more than --long-slots."
            )
    return servers


def _check(settings: ServerSettings) -> None:
    check_range("--step-ms", settings.step_ms, 0, 1e9)
    check_range("--sequence-ms", settings.sequence_ms, 0, 1e9)
    check_range("--prompt-token-ms", settings.prompt_token_ms, 0, 1e9)
    check_range("--step-ms plus --sequence-ms", settings.step_ms + settings.sequence_ms, 0.001, 1e9)
    check_range("--window-ms", settings.window_ms, 0, 1e9)
    check_range("--max-num-batched-tokens", settings.max_num_batched_tokens, 1, 1e9)
    check_range("--long-above", settings.long_above, 1, 1e9)
    check_range("--long-slots", settings.long_slots, 1, 1e9)
    check_range("--timeout-ms", settings.timeout_ms, 0.001, 1e9)
    check_range("--retries", settings.retries, 0, MAX_RETRIES)
    check_range("--backoff-ms", settings.backoff_ms, 0, 1e9)
    for flag, given, needs, present in (
        ("--long-slots", settings.long_slots, "--long-above", settings.long_above),
        ("--retries", settings.retries, "--timeout-ms", settings.timeout_ms),
        ("--abort-on-timeout", settings.abort_on_timeout, "--timeout-ms", settings.timeout_ms),
        ("--backoff-ms", settings.backoff_ms, "--retries", settings.retries),
    ):
        if given and not present:
            raise InputError(f"{flag} does nothing without {needs}. Give both, or neither.")
    if settings.as_published and settings.timeout_ms is not None:
        raise InputError(
            "--as-published looks ahead, so it would batch a retry before its timeout. "
            "Drop it, or drop --timeout-ms."
        )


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
                    timelines[server_name(row)] = make_timeline(
                        row, attempts[:TIMELINE_ATTEMPTS], "ms"
                    )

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
    """Compare with the study, if this sweep is the study's. Its other static batcher runs too."""
    looks_ahead = servers[0].settings.as_published
    settings = ServerSettings(as_published=looks_ahead)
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


def compare(as_published: Sequence[Row], causal: Sequence[Row]) -> list[PublishedFigure]:
    """Set the published figures beside ours, from the whole study's rows under each batcher."""

    def beside(
        label: str, runs: set[_Run], measure: str, unit: str, printed: str
    ) -> PublishedFigure:
        read = _MEASURES[measure, unit]
        ours, ours_causal = (
            sorted(read(row) for row in rows if (row.policy, row.max_batch, row.rate) in runs)
            for rows in (as_published, causal)
        )
        ends = printed.split("-")
        if len(ends) == 1:
            # Where the study gives one number for a figure that varies, it is one seed's.
            matches = any(agrees(value, printed) for value in ours)
        else:
            matches = agrees(ours[0], ends[0]) and agrees(ours[-1], ends[1])
        return PublishedFigure(
            figure=f"{label}: {measure}",
            unit=unit,
            published=(float(ends[0]), float(ends[-1])),
            as_published=(ours[0], ours[-1]),
            causal=(ours_causal[0], ours_causal[-1]),
            matches=matches,
        )

    figures = []
    for policy, size, rate, measure, unit, printed in _FIGURES:
        label = f"{policy} {size}" + ("" if measure == "capacity" else f" at {rate} req/s")
        figures.append(beside(label, {(policy, size, rate)}, measure, unit, printed))
    padding = beside("static 8 at 0.8–1.5, 32 at 1.5 req/s", _PADDING_RUNS, "padding", "%", "47-64")
    return [*figures, padding]


def agrees(ours: float, printed: str) -> bool:
    """Whether ours is within 3% of a printed figure, or within half of its last digit."""
    rounding = 0.5 / 10.0 ** len(printed.partition(".")[2])
    return abs(ours - float(printed)) <= max(rounding, TOLERANCE * float(printed))
