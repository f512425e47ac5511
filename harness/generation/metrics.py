"""One simulated run, summed up over all offered requests."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Literal

from harness.core.percentiles import spread
from harness.core.request import NS_PER_MS, NS_PER_S, Outcome
from harness.generation.capacity import capacity
from harness.generation.clients import Attempt, Clients, is_long
from harness.generation.engine import Decoder, serve
from harness.generation.records import Latencies, Row, Seat, Timeline, Times
from harness.generation.traffic import Offer


def simulate(server: Decoder, offer: Offer) -> tuple[Row, list[Attempt]]:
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


def timeline(row: Row, attempts: Iterable[Attempt], unit: Literal["ms", "steps"]) -> Timeline:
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
