"""Simulating every server on every offer, and setting the published study's figures beside ours."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count, product

from msgspec.structs import asdict

from harness.measuring.records.provenance import versions
from harness.measuring.trials.loads import LoadSearch
from harness.system.checks import accepted, check_range, one_of, whole
from harness.system.errors import InputError
from harness.system.messages import Advance, unheard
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
)
from harness.tools.generation.traffic import Offer, Prompt, Traffic, plan_traffic
from harness.traces.trace import MAX_TOKENS

POLICIES: dict[PolicyName, tuple[int, ...]] = {
    "sequential": (1,),
    "static": (8, 32),
    "continuous": (32,),
}
"""Each with the study's batch limits."""
_RANGES = {
    **dict.fromkeys(["max_num_batched_tokens", "long_above", "long_slots"], (1, 1e9)),
    "timeout_ms": (0.001, 1e9),
    "retries": (0, 20),
}
"""Any other setting is from 0 to a billion."""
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
# The study names no batch limits for its range of padding. These are the runs that it quotes.
_PADDED = "static 8 at 0.8–1.5, 32 at 1.5 req/s"
_PADDED_RUNS = {("static 8", 0.8), ("static 8", 1.0), ("static 8", 1.5), ("static 32", 1.5)}
# Runs, a measure, its unit, and the figure as printed, since the digits give its rounding.
_FIGURES = (
    ("continuous 32", "capacity", "tokens/s", "599"),
    ("continuous 32", "capacity", "req/s", "3.44"),
    ("continuous 32 at 0.2 req/s", "useful throughput", "tokens/s", "32-38"),
    ("static 8 at 0.2 req/s", "useful throughput", "tokens/s", "32-38"),
    ("continuous 32 at 0.2 req/s", "TTFT p95", "ms", "32-33"),
    ("static 8 at 0.2 req/s", "TTFT p95", "ms", "3789-4527"),
    ("continuous 32 at 0.8 req/s", "TTFT p50", "ms", "28-30"),
    ("continuous 32 at 1.0 req/s", "TTFT p50", "ms", "29-31"),
    ("continuous 32 at 1.5 req/s", "TTFT p50", "ms", "31-36"),
    ("static 8 at 0.8 req/s", "TTFT p50", "s", "3.7-12"),
    ("static 8 at 1.0 req/s", "TTFT p50", "s", "6.5-33.8"),
    ("static 8 at 1.5 req/s", "TTFT p50", "s", "63.5-74.9"),
    ("static 8 at 1.5 req/s", "padding", "%", "51"),
    ("static 32 at 1.5 req/s", "padding", "%", "64"),
    ("continuous 32 at 1.5 req/s", "idle", "%", "0-1.8"),
    ("continuous 32 at 1.5 req/s", "TTFT p95", "ms", "46"),
    (_PADDED, "padding", "%", "47-64"),
)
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
    servers = []
    for word in dict.fromkeys(policies or POLICIES):
        policy: PolicyName = accepted("--policy", one_of([*POLICIES]), word)
        batches = policy != "sequential"
        sizes = max_batches if batches and max_batches else POLICIES[policy]
        pooling = [False, True] if batches and settings.long_above else [False]
        for size, pools in product(dict.fromkeys(sizes), pooling):
            servers.append(Decoder(policy, size, pools, settings))
    for server in servers:
        if server.policy == "continuous" and min(server.pool_slots) < 1:
            raise InputError(
                f"--max-batch {server.max_batch} leaves one of the two pools without a slot. "
                "Give at least 2, and more than --long-slots."
            )
    return servers


def _check(settings: ServerSettings) -> None:
    for name, value in asdict(settings).items():
        check_range(f"--{name.replace('_', '-')}", value, *_RANGES.get(name, (0, 1e9)))
    check_range("--step-ms plus --sequence-ms", settings.step_ms + settings.sequence_ms, 0.001, 1e9)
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


def count_steps(outputs_text: str, slots: int, command: list[str]) -> GenerationResult:
    """Count each policy's steps, with all requests at once."""
    outputs = [
        accepted("--outputs", whole(1, MAX_TOKENS), n.strip()) for n in outputs_text.split(",")
    ]
    check_range("--slots", slots, 1, 1e9)
    servers = plan_servers(ServerSettings(step_ms=1, sequence_ms=0, window_ms=0), (), [slots])
    runs = [simulate(server, Offer([Prompt(0, 0, n) for n in outputs])) for server in servers]
    return GenerationResult(
        command=command,
        outputs=outputs,
        steps={row.policy: row.steps for row, _ in runs},
        timelines=[make_timeline(row, attempts, "steps") for row, attempts in runs],
        versions=versions(["batch-budget"]),
    )


def sweep(
    servers: Sequence[Decoder],
    traffic: Traffic,
    ttft_limit_ms: float | None = None,
    command: Sequence[str] = (),
    progress: Advance = unheard,
) -> GenerationResult:
    check_range("--ttft-limit-ms", ttft_limit_ms, 0.001, 1e9)
    if ttft_limit_ms and not any(traffic.rates):
        raise InputError(
            "--ttft-limit-ms needs a rate to vary, but the trace's requests all come at once. "
            "Use a longer part of the trace."
        )
    rates = len(traffic.rates) + (10 if ttft_limit_ms else 0)  # A search takes about ten.
    total, done = len(servers) * rates * len(traffic.seeds), count(1)
    timelines: dict[str, Timeline] = {}

    def run(server: Decoder, offer: Offer) -> Row:
        row, attempts = simulate(server, offer)
        progress(min(next(done), total), total)
        # The first seed, so that every server is drawn on the same requests.
        if (row.rate or 0) == max(traffic.rates) and row.name not in timelines:
            timelines[row.name] = make_timeline(row, attempts[:TIMELINE_ATTEMPTS], "ms")
        return row

    rows = [run(*each) for rate in traffic.rates for each in product(servers, traffic.offers(rate))]
    best = {seeds[0].policy: seeds[0].name for seeds in reversed(ranked(rows))}
    batching = dict.fromkeys(row.policy for row in rows if row.policy != "sequential")
    return GenerationResult(
        command=list(command),
        settings=servers[0].settings,
        workload=traffic.workload,
        rows=rows,
        highest_rates=[
            _highest_rate(server, traffic, ttft_limit_ms, run)
            for server in servers
            if ttft_limit_ms
        ],
        published=_beside_the_study(servers, traffic, rows),
        timelines=[timelines[best[policy]] for policy in batching],
        versions=versions(["batch-budget"]),
    )


def _highest_rate(
    server: Decoder, traffic: Traffic, limit_ms: float, run: Callable[[Decoder, Offer], Row]
) -> HighestRate:
    """The rate at which every seed's p95 holds, to within 1%, and never above capacity."""

    @cache
    def worst_p95_ms(rate: float) -> float:
        return max(run(server, offer).figure("ttft_ms.p95") for offer in traffic.offers(rate))

    ceiling = min(capacity(server, offer)[0] for offer in traffic.offers(1.0))
    lowest = ceiling / 2**HALVINGS
    search = LoadSearch(start=ceiling, lowest=lowest, highest=ceiling, step=2, precision=PRECISION)
    rate = search.run(lambda rate: worst_p95_ms(rate) <= limit_ms)
    return HighestRate(
        *server.identity,
        ttft_limit_ms=limit_ms,
        rate=rate,
        ttft_p95_ms=worst_p95_ms(rate or lowest) if ceiling else None,
        bound_by="capacity" if rate == ceiling else "ttft",
    )


def _beside_the_study(
    servers: Sequence[Decoder], traffic: Traffic, rows: list[Row]
) -> list[PublishedFigure]:
    """Compare with the study, if this sweep is the study's. Its other static batcher runs too."""
    looks_ahead = servers[0].settings.as_published
    wanted = plan_servers(ServerSettings(as_published=looks_ahead))
    if traffic != plan_traffic() or not set(wanted) <= set(servers):
        return []
    flipped = plan_servers(ServerSettings(as_published=not looks_ahead), ["static"])
    offers = [offer for rate in traffic.rates for offer in traffic.offers(rate)]
    other = [row for row in rows if row.policy != "static"]
    other += [simulate(*each)[0] for each in product(flipped, offers)]
    both = (rows, other) if looks_ahead else (other, rows)
    return [_compared(*figure, *both) for figure in _FIGURES]


def _compared(
    runs: str, measure: str, unit: str, printed: str, as_published: list[Row], causal: list[Row]
) -> PublishedFigure:
    def is_meant(row: Row) -> bool:
        named = runs in (row.name, f"{row.name} at {row.rate} req/s")
        return named or (runs == _PADDED and (row.name, row.rate) in _PADDED_RUNS)

    ours, ours_causal = (
        sorted(map(_MEASURES[measure, unit], filter(is_meant, rows)))
        for rows in (as_published, causal)
    )
    low, _, high = printed.partition("-")
    # Where the study gives one number for a figure that varies, it is one seed's.
    one_agrees = any(agrees(value, low) for value in ours)
    return PublishedFigure(
        figure=f"{runs}: {measure}",
        unit=unit,
        published=(float(low), float(high or low)),
        as_published=(ours[0], ours[-1]),
        causal=(ours_causal[0], ours_causal[-1]),
        matches=agrees(ours[0], low) and agrees(ours[-1], high) if high else one_agrees,
    )


def agrees(ours: float, printed: str) -> bool:
    """Whether ours is within 3% of a printed figure, or within half of its last digit."""
    rounding = 0.5 / 10.0 ** len(printed.partition(".")[2])
    return abs(ours - float(printed)) <= max(rounding, TOLERANCE * float(printed))
