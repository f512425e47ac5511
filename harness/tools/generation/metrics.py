"""Summing up one simulated run over all offered requests, and a server's capacity by arithmetic."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from harness.scheduling.request import NS_PER_MS, NS_PER_S, Outcome
from harness.system.percentiles import spread
from harness.tools.generation.engine import Decoder, serve
from harness.tools.generation.records import Latencies, Row, Seat, Timeline, Times
from harness.tools.generation.traffic import Attempt, Clients, OfferedTraffic, can_fit, is_long


@dataclass(frozen=True)
class Ceiling:
    requests_per_s: float
    tokens_per_s: float
    """Useful ones."""


def capacity(server: Decoder, offer: OfferedTraffic) -> Ceiling:
    """Exact while the slots are the only limit; an upper bound once a token budget binds."""
    cost = server.settings
    jobs = [job for job in offer.jobs if can_fit(job, cost)]
    if not jobs:
        return Ceiling(0.0, 0.0)
    weights = offer.output_weights or Counter(job.output_tokens for job in jobs)
    total = sum(weights.values())
    pools: list[dict[int, float]] = [{} for _ in server.pool_slots]
    for tokens, weight in weights.items():
        pools[server.pool(tokens)][tokens] = weight / total
    outputs = [sum(tokens * share for tokens, share in pool.items()) for pool in pools]
    prompt = sum(job.prompt_tokens for job in jobs) / len(jobs)

    # Both are means for one request: its part of the device's steps, and the steps that it sits.
    if server.policy == "static":
        size = min(server.max_batch, server.budget)
        slot_steps = sum(sum(pool.values()) * _expected_longest(pool, size) for pool in pools)
        steps = slot_steps / size + max(0.0, prompt / server.budget - 1 / size)
    else:
        slot_steps = sum(outputs)
        steps = max(
            *(output / slots for output, slots in zip(outputs, server.pool_slots, strict=True)),
            (slot_steps + max(0.0, prompt - 1)) / server.budget,
        )
    ms = steps * cost.step_ms + slot_steps * cost.sequence_ms + prompt * cost.prompt_token_ms
    return Ceiling(1000 / ms, 1000 / ms * sum(outputs))


def _expected_longest(weights: dict[int, float], draws: int) -> float:
    total, below, expected = sum(weights.values()), 0.0, 0.0
    for tokens in sorted(tokens for tokens, weight in weights.items() if weight):
        up_to = min(1.0, below + weights[tokens] / total)
        expected += tokens * (up_to**draws - below**draws)
        below = up_to
    return expected


def simulate(server: Decoder, offer: OfferedTraffic) -> tuple[Row, list[Attempt]]:
    clients = Clients(offer.jobs, server.settings)
    steps = busy_ns = end_ns = computed = longest_ns = 0
    for stretch in serve(server, clients):
        steps += stretch.steps
        busy_ns += stretch.steps * stretch.step_ns
        computed += stretch.steps * stretch.output_tokens
        longest_ns = max(longest_ns, stretch.step_ns)
        end_ns = stretch.end_ns

    requests, answers = range(len(offer.jobs)), clients.answers.values()
    useful = sum(answer.tokens for answer in answers)
    unpadded = sum(attempt.tokens for attempt in clients.attempts)
    outcomes = Counter(map(clients.outcome, requests))
    everyone, ceiling = _latencies(clients, requests), capacity(server, offer)
    classes: dict[str, list[int]] = {}
    if server.settings.long_above is not None:
        classes = {"short": [], "long": []}
        for i, job in enumerate(offer.jobs):
            classes["long" if is_long(job.output_tokens, server.settings) else "short"].append(i)
    row = Row(
        policy=server.policy,
        max_batch=server.max_batch,
        pools=server.pools,
        rate=offer.rate,
        seed=offer.seed,
        offered=len(requests),
        outcomes={outcome.value: outcomes[outcome] for outcome in Outcome},
        attempts=len(clients.attempts) + outcomes[Outcome.REJECTED],
        steps=steps,
        duration_ms=end_ns / NS_PER_MS,
        useful_tokens=useful,
        useful_tokens_per_s=_ratio(useful * NS_PER_S, end_ns),
        compute_tokens_per_s=_ratio(computed * NS_PER_S, end_ns),
        padding_share=_ratio(computed - unpadded, computed),
        abandoned_share=_ratio(unpadded - useful, computed),
        idle_share=1 - _ratio(busy_ns, end_ns),
        capacity_tokens_per_s=ceiling.tokens_per_s,
        capacity_requests_per_s=ceiling.requests_per_s,
        ttft_ms=everyone.ttft_ms,
        tpot_ms=_times(
            _tpot_ns(clients.answers.get(i)) for i in requests if offer.jobs[i].output_tokens > 1
        ),
        latency_ms=everyone.latency_ms,
        longest_step_ms=longest_ns / NS_PER_MS,
        completed_only=_latencies(clients, list(clients.answers)),
        classes={name: _latencies(clients, members) for name, members in classes.items()},
        early_first_tokens=sum(_ttft_ns(answer) < 0 for answer in answers),
    )
    return row, clients.attempts


def make_timeline(row: Row, attempts: Iterable[Attempt], unit: Literal["ms", "steps"]) -> Timeline:
    """Where these attempts of a run sat. A step counts as a millisecond."""
    seats = [
        Seat(
            request=each.request,
            slot=each.slot,
            arrival=each.sent_ns / NS_PER_MS,
            start=each.start_ns / NS_PER_MS,
            first_token=None if each.first_token_ns is None else each.first_token_ns / NS_PER_MS,
            last_token=each.last_token_ns / NS_PER_MS,
            end=each.end_ns / NS_PER_MS,
        )
        for each in attempts
        if each.slot is not None
    ]
    return Timeline(
        policy=row.policy,
        max_batch=row.max_batch,
        unit=unit,
        seats=seats,
        rate=row.rate,
        seed=row.seed,
        pools=row.pools,
    )


def _latencies(clients: Clients, requests: Sequence[int]) -> Latencies:
    """From a request's first arrival, however often it was retried."""
    answers = [clients.answers.get(request) for request in requests]
    return Latencies(
        _times(map(_ttft_ns, answers)),
        _times(each.end_ns - each.job.arrival_ns if each else math.inf for each in answers),
    )


def _ttft_ns(answer: Attempt | None) -> float:
    if answer is None or answer.first_token_ns is None:
        return math.inf
    return answer.first_token_ns - answer.job.arrival_ns


def _tpot_ns(answer: Attempt | None) -> float:
    if answer is None or answer.first_token_ns is None:
        return math.inf
    return (answer.end_ns - answer.first_token_ns) / (answer.tokens - 1)


def _times(values_ns: Iterable[float]) -> Times:
    n, *figures = astuple(spread(values_ns))
    return Times(n, *(None if ns in (None, math.inf) else ns / NS_PER_MS for ns in figures))


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
