"""One simulated device that generates tokens in steps, under static or continuous batching.

Time is integer nanoseconds. A step gives each decoding sequence one token, and the step that reads
the end of a prompt gives that request its first. No step exceeds the slots or the token budget,
and none starts before one of its members was sent, except under `as_published`.

Equal steps in a row are taken as one stretch, so the work grows with requests, not with tokens.
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from heapq import heappop, heappush
from typing import Literal, NamedTuple

from harness.scheduling.request import NS_PER_MS, NS_PER_S, Outcome
from harness.system.percentiles import Spread, spread
from harness.tools.generation.records import (
    Latencies,
    PolicyName,
    Row,
    Seat,
    ServerSettings,
    Timeline,
)
from harness.tools.generation.traffic import (
    Attempt,
    Clients,
    OfferedTraffic,
    can_fit,
    is_long,
    to_ns,
)


@dataclass(frozen=True)
class Decoder:
    """A simulated server: its policy, its slots and its settings."""

    policy: PolicyName
    max_batch: int
    settings: ServerSettings
    pools: bool = False

    @property
    def budget(self) -> int:
        """Tokens a step: one for each decoding sequence, and every prompt token read."""
        return self.settings.max_num_batched_tokens or sys.maxsize

    @property
    def pool_slots(self) -> list[int]:
        """How continuous batching divides its slots: the short pool's, then the long pool's."""
        if not self.pools:
            return [self.max_batch]
        long = self.settings.long_slots or self.max_batch // 2
        return [self.max_batch - long, long]

    def pool(self, output_tokens: int) -> int:
        return int(self.pools and is_long(output_tokens, self.settings))

    def step_ns(self, sequences: int, prompt_tokens: int) -> int:
        cost = self.settings
        return to_ns(
            cost.step_ms + cost.sequence_ms * sequences + cost.prompt_token_ms * prompt_tokens
        )


class Stretch(NamedTuple):
    """Equal steps in a row. The counts are of one step."""

    start_ns: int
    steps: int
    step_ns: int
    sequences: int
    prompt_tokens: int
    output_tokens: int
    """Computed, so padding included."""

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.steps * self.step_ns


def serve(server: Decoder, clients: Clients) -> Iterator[Stretch]:
    """Run until no client has anything left to send. Sequential is continuous with one slot."""
    if server.policy == "static":
        return _Static(server, clients).run()
    return _Continuous(server, clients).run()


class _Device:
    """What both kinds of batching have: a clock, and a first-come queue for each pool."""

    def __init__(self, server: Decoder, clients: Clients) -> None:
        self.server = server
        self.clients = clients
        self.now_ns = 0
        self.queues: list[deque[Attempt]] = [deque() for _ in range(1 + server.pools)]

    def receive(self, until_ns: int) -> None:
        for attempt in self.clients.sent_by(until_ns):
            self.queues[self.server.pool(attempt.job.output_tokens)].append(attempt)

    def oldest(self, queues: list[deque[Attempt]]) -> deque[Attempt] | None:
        """The one of these queues whose head has waited longest."""
        best = None
        for queue in queues:
            while queue and self.clients.aborted(queue[0], self.now_ns):
                queue.popleft()
            if queue and (best is None or queue[0].number < best[0].number):
                best = queue
        return best

    def sleep(self) -> bool:
        """Wait for the next client. False if there is none."""
        if (next_ns := self.clients.next_ns()) is None:
            return False
        self.now_ns = next_ns
        return True

    def advance(self, steps: int, sequences: int, prompt: int, output: int) -> Stretch:
        step_ns = self.server.step_ns(sequences, prompt)
        stretch = Stretch(self.now_ns, steps, step_ns, sequences, prompt, output)
        self.now_ns = stretch.end_ns
        return stretch


class _Static(_Device):
    """Gather a batch, run it at full size until its longest output ends, return all together."""

    def run(self) -> Iterator[Stretch]:
        while True:
            self.receive(self.now_ns)
            if (queue := self.oldest(self.queues)) is None:
                if not self.sleep():
                    return
            elif batch := self.gather(queue):
                yield from self.generate(batch)

    def gather(self, queue: deque[Attempt]) -> list[Attempt]:
        server = self.server
        opens_ns = self.now_ns = max(self.now_ns, queue[0].sent_ns)
        closes_ns = opens_ns + to_ns(server.settings.window_ms)
        batch: list[Attempt] = []
        room = server.budget
        while len(batch) < server.max_batch and room > 0:
            if self.oldest([queue]) is not None:
                whole = 0 if server.settings.enable_chunked_prefill else queue[0].job.prompt_tokens
                room -= max(1, whole)
                if room >= 0:
                    batch.append(queue.popleft())
            elif (next_ns := self.clients.next_ns()) is not None and next_ns <= closes_ns:
                self.now_ns = next_ns
                self.receive(next_ns)
            else:
                self.now_ns = closes_ns
                break
        if server.settings.as_published:
            # The study's look-ahead: the batch starts before its later members have arrived.
            self.now_ns = opens_ns
        return [attempt for attempt in batch if not self.clients.aborted(attempt, self.now_ns)]

    def generate(self, batch: list[Attempt]) -> Iterator[Stretch]:
        size, start_ns, budget = len(batch), self.now_ns, self.server.budget
        prompt = sum(attempt.job.prompt_tokens for attempt in batch)
        if chunks := max(0, prompt - 1) // budget:
            yield self.advance(chunks, size, budget, 0)
        yield self.advance(1, size, prompt - chunks * budget, size)
        first_token_ns = self.now_ns
        if rest := max(attempt.job.output_tokens for attempt in batch) - 1:
            yield self.advance(rest, size, 0, size)
        step_ns = self.server.step_ns(size, 0)
        for slot, attempt in enumerate(batch):
            attempt.slot, attempt.start_ns, attempt.end_ns = slot, start_ns, self.now_ns
            attempt.tokens = attempt.job.output_tokens
            attempt.first_token_ns = first_token_ns
            attempt.last_token_ns = first_token_ns + (attempt.tokens - 1) * step_ns
            self.clients.answer(attempt)


class _Continuous(_Device):
    """Before each step, decoding sequences take their token of the budget; prompts get the rest."""

    def __init__(self, server: Decoder, clients: Clients) -> None:
        super().__init__(server, clients)
        self.step = 0
        self.free = server.pool_slots
        self.vacated: list[int] = []
        self.seated = 0
        self.decoding: dict[int, int] = {}
        """By attempt number, the step of its last token."""
        self.endings: list[tuple[int, int]] = []
        self.deadlines: list[tuple[int, int]] = []
        # A prompt is cut only where the budget ends, so at most one is ever half read.
        self.reading: Attempt | None = None
        self.unread = 0

    def run(self) -> Iterator[Stretch]:
        while True:
            self.receive(self.now_ns)
            self.abort()
            starting, prompt = self.admit()
            output = len(self.decoding) + len(starting)
            sequences = output + (self.reading is not None)
            if sequences == 0:
                if not self.sleep():
                    return
                continue
            steps = 1 if starting else self.repeat(sequences, prompt)
            yield self.advance(steps, sequences, prompt, output)
            self.step += steps
            self.finish(starting)

    def admit(self) -> tuple[list[Attempt], int]:
        """Fill one step. Gives those whose first token it makes, and its prompt tokens."""
        starting, prompt = [], 0
        room = self.server.budget - len(self.decoding)
        while room > 0 and (attempt := self.reading or self.seat(room)):
            chunk = min(self.unread, room)
            self.unread -= chunk
            prompt += chunk
            room -= max(1, chunk)
            self.reading = attempt if self.unread else None
            if not self.unread:
                starting.append(attempt)
        return starting, prompt

    def seat(self, room: int) -> Attempt | None:
        open_queues = [queue for queue, free in zip(self.queues, self.free, strict=True) if free]
        if (queue := self.oldest(open_queues)) is None:
            return None
        settings = self.server.settings
        if queue[0].job.prompt_tokens > room and not settings.enable_chunked_prefill:
            return None
        attempt = queue.popleft()
        attempt.slot = heappop(self.vacated) if self.vacated else self.seated
        attempt.start_ns = self.now_ns
        self.seated += 1
        self.free[self.server.pool(attempt.job.output_tokens)] -= 1
        self.unread = attempt.job.prompt_tokens
        if settings.abort_on_timeout and attempt.deadline_ns is not None:
            heappush(self.deadlines, (attempt.deadline_ns, attempt.number))
        return attempt

    def repeat(self, sequences: int, chunk: int) -> int:
        """Take the step just filled as often as nothing can change it, and say how often."""
        step_ns = self.server.step_ns(sequences, chunk)
        events_ns = [self.clients.next_ns(), self.deadlines[0][0] if self.deadlines else None]
        if self.server.settings.abort_on_timeout:
            # Aborting a prompt that waits for room may let in a smaller one behind it.
            events_ns += [queue[0].deadline_ns for queue in self.queues if queue]
        waits_ns = (ns - self.now_ns for ns in events_ns if ns is not None and ns > self.now_ns)
        limits = [-(-wait_ns // step_ns) for wait_ns in waits_ns]
        if self.endings:
            limits.append(self.endings[0][0] - self.step)
        if self.reading:
            limits.append(1 + (self.unread - 1) // chunk)
        steps = min(limits)
        self.unread -= (steps - 1) * chunk
        return steps

    def finish(self, starting: list[Attempt]) -> None:
        for attempt in starting:
            attempt.first_token_ns = self.now_ns
            last_step = self.decoding[attempt.number] = self.step + attempt.job.output_tokens - 1
            heappush(self.endings, (last_step, attempt.number))
        while self.endings and self.endings[0][0] <= self.step:
            if (number := heappop(self.endings)[1]) in self.decoding:
                self.clients.answer(self.leave(number))

    def abort(self) -> None:
        while self.deadlines and self.deadlines[0][0] <= self.now_ns:
            number = heappop(self.deadlines)[1]
            if self.reading and self.reading.number == number:
                self.reading = None
                self.leave(number)
            elif number in self.decoding:
                self.leave(number)

    def leave(self, number: int) -> Attempt:
        attempt = self.clients.attempts[number]
        if number in self.decoding:
            attempt.tokens = attempt.job.output_tokens - (self.decoding.pop(number) - self.step)
        attempt.last_token_ns = attempt.end_ns = self.now_ns
        assert attempt.slot is not None
        heappush(self.vacated, attempt.slot)
        self.seated -= 1
        self.free[self.server.pool(attempt.job.output_tokens)] += 1
        return attempt


@dataclass(frozen=True)
class Ceiling:
    """The most that a server can deliver."""

    requests_per_s: float
    tokens_per_s: float
    """Useful ones."""


def capacity(server: Decoder, offer: OfferedTraffic) -> Ceiling:
    """Work out a server's capacity. It is exact for slots, and an upper bound under a budget."""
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
    """Simulate one run, and sum it up over all offered requests."""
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
    """Sum up these requests' latencies, each from its first arrival, however often retried."""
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


def _times(values_ns: Iterable[float]) -> Spread:
    n, *figures = astuple(spread(values_ns))
    return Spread(n, *(None if ns in (None, math.inf) else ns / NS_PER_MS for ns in figures))


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
