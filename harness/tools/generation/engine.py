"""One simulated device that generates tokens in steps, under static or continuous batching.

Time is integer nanoseconds. A step gives each decoding sequence one token, and the step that reads
the end of a prompt gives that request its first. No step exceeds the slots or the token budget,
and none starts before one of its members was sent, except under `as_published`.

Equal steps in a row are taken as one stretch, so the work grows with requests, not with tokens.
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from heapq import heappop, heappush
from itertools import compress
from typing import Literal, NamedTuple

from harness.scheduling.request import NS_PER_MS, NS_PER_S, Outcome
from harness.system.percentiles import Spread, spread
from harness.tools.generation.records import Latencies, Row, Seat, Server, ServerSettings, Timeline
from harness.tools.generation.traffic import NEVER_NS, Attempt, Clients, Offer, can_fit, to_ns


class Decoder(Server, frozen=True):
    """A simulated server with its settings."""

    settings: ServerSettings = ServerSettings()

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
        return int(self.pools and self.settings.is_long(output_tokens))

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
    device = (_Static if server.policy == "static" else _Continuous)(server, clients)
    while device.now_ns < NEVER_NS:
        yield from device.work()
        device.now_ns = clients.next_ns()


class _Device:
    """What both kinds of batching have: a clock, and a first-come queue for each pool."""

    def __init__(self, server: Decoder, clients: Clients) -> None:
        self.server, self.settings, self.clients = server, server.settings, clients
        self.now_ns = 0
        self.queues: list[deque[Attempt]] = [deque() for _ in server.pool_slots]
        self.to_abort: deque[Attempt] = deque()
        """All have the same timeout, so clients hang up in the order in which they sent."""

    def receive(self) -> None:
        """Queue what has been sent by now, and abort what has been given up."""
        for attempt in self.clients.sent_by(self.now_ns):
            self.queues[self.server.pool(attempt.job.output_tokens)].append(attempt)
            if self.settings.abort_on_timeout:
                self.to_abort.append(attempt)
        while self.to_abort and self.to_abort[0].deadline_ns <= self.now_ns:
            self.abort(self.to_abort.popleft())

    def abort(self, attempt: Attempt) -> None:
        queue = self.queues[self.server.pool(attempt.job.output_tokens)]
        if queue and queue[0] is attempt:
            queue.popleft()

    def advance(self, steps: int, sequences: int, prompt: int, output: int) -> Stretch:
        step_ns = self.server.step_ns(sequences, prompt)
        stretch = Stretch(self.now_ns, steps, step_ns, sequences, prompt, output)
        self.now_ns = stretch.end_ns
        return stretch


def _oldest(queues: Iterable[deque[Attempt]]) -> deque[Attempt] | None:
    """Return the queue whose head has waited longest."""
    return min(filter(None, queues), key=lambda queue: queue[0].number, default=None)


class _Static(_Device):
    """Gather a batch, run it at full size until its longest output ends, return all together."""

    def work(self) -> Iterator[Stretch]:
        """Run until nothing waits."""
        self.receive()
        while queue := _oldest(self.queues):
            if batch := self.gather(queue):
                yield from self.generate(batch)
            self.receive()

    def gather(self, queue: deque[Attempt]) -> list[Attempt]:
        opens_ns = self.now_ns = max(self.now_ns, queue[0].sent_ns)
        closes_ns = opens_ns + to_ns(self.settings.window_ms)
        batch: list[Attempt] = []
        room = self.server.budget
        while len(batch) < self.server.max_batch and room > 0:
            if queue:
                whole = 0 if self.settings.enable_chunked_prefill else queue[0].job.prompt_tokens
                room -= max(1, whole)
                if room >= 0:
                    batch.append(queue.popleft())
            elif self.now_ns < closes_ns:
                self.now_ns = min(self.clients.next_ns(), closes_ns)
                self.receive()
            else:
                break
        if self.settings.as_published:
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
        self.decoding: dict[int, int] = {}
        """By attempt number, the step of its last token."""
        self.endings: list[tuple[int, int]] = []
        # A prompt is cut only where the budget ends, so at most one is ever half read.
        self.reading: Attempt | None = None
        self.unread = 0

    def work(self) -> Iterator[Stretch]:
        """Run until nothing waits."""
        while True:
            self.receive()
            starting, prompt = self.admit()
            output = len(self.decoding) + len(starting)
            if not (sequences := output + (self.reading is not None)):
                return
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
        if not (queue := _oldest(compress(self.queues, self.free))):
            return None
        if queue[0].job.prompt_tokens > room and not self.settings.enable_chunked_prefill:
            return None
        attempt, taken = queue.popleft(), self.server.max_batch - sum(self.free)
        attempt.slot = heappop(self.vacated) if self.vacated else taken
        attempt.start_ns = self.now_ns
        self.free[self.server.pool(attempt.job.output_tokens)] -= 1
        self.unread = attempt.job.prompt_tokens
        return attempt

    def repeat(self, sequences: int, chunk: int) -> int:
        """Take the step just filled as often as nothing can change it, and say how often."""
        abort_ns = self.to_abort[0].deadline_ns if self.to_abort else NEVER_NS
        quiet_ns = min(self.clients.next_ns(), abort_ns) - self.now_ns
        steps = -(-quiet_ns // self.server.step_ns(sequences, chunk))
        if self.endings:
            steps = min(steps, self.endings[0][0] - self.step)
        if self.reading:
            steps = min(steps, 1 + (self.unread - 1) // chunk)
        self.unread -= (steps - 1) * chunk
        return steps

    def finish(self, starting: list[Attempt]) -> None:
        for attempt in starting:
            attempt.first_token_ns = self.now_ns
            last_step = self.decoding[attempt.number] = self.step + attempt.job.output_tokens - 1
            heappush(self.endings, (last_step, attempt.number))
        while self.endings and self.endings[0][0] <= self.step:
            if (number := heappop(self.endings)[1]) in self.decoding:
                self.leave(attempt := self.clients.attempts[number])
                self.clients.answer(attempt)

    def abort(self, attempt: Attempt) -> None:
        super().abort(attempt)
        if attempt is self.reading or attempt.number in self.decoding:
            self.leave(attempt)

    def leave(self, attempt: Attempt) -> None:
        if attempt is self.reading:
            self.reading = None
        else:
            unmade = self.decoding.pop(attempt.number) - self.step
            attempt.tokens = attempt.job.output_tokens - unmade
        attempt.last_token_ns = attempt.end_ns = self.now_ns
        heappush(self.vacated, attempt.slot)
        self.free[self.server.pool(attempt.job.output_tokens)] += 1


def capacity(server: Decoder, offer: Offer) -> tuple[float, float]:
    """Work out the most requests and useful tokens a second. Under a budget it is a bound."""
    cost = server.settings
    jobs = [job for job in offer.jobs if can_fit(job, cost)]
    if not jobs:
        return 0.0, 0.0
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
    return 1000 / ms, 1000 / ms * sum(outputs)


def _expected_longest(weights: dict[int, float], draws: int) -> float:
    total, below, expected = sum(weights.values()), 0.0, 0.0
    for tokens in sorted(tokens for tokens, weight in weights.items() if weight):
        up_to = min(1.0, below + weights[tokens] / total)
        expected += tokens * (up_to**draws - below**draws)
        below = up_to
    return expected


def simulate(server: Decoder, offer: Offer) -> tuple[Row, list[Attempt]]:
    """Simulate one run, and sum it up over all offered requests."""
    jobs, clients = offer.jobs, Clients(offer.jobs, server.settings)
    steps = busy_ns = end_ns = computed = longest_ns = 0
    for stretch in serve(server, clients):
        steps += stretch.steps
        busy_ns += stretch.steps * stretch.step_ns
        computed += stretch.steps * stretch.output_tokens
        longest_ns = max(longest_ns, stretch.step_ns)
        end_ns = stretch.end_ns

    # Each counts from the first arrival, however often it was retried.
    ttft_ns, latency_ns, tpot_ns = ([math.inf] * len(jobs) for _ in range(3))
    for request, answer in clients.answers.items():
        ttft_ns[request] = answer.first_token_ns - answer.job.arrival_ns
        latency_ns[request] = answer.end_ns - answer.job.arrival_ns
        tpot_ns[request] = _ratio(answer.end_ns - answer.first_token_ns, answer.tokens - 1)

    def latencies(requests: Collection[int]) -> Latencies:
        return Latencies(_ms(ttft_ns[n] for n in requests), _ms(latency_ns[n] for n in requests))

    classes: dict[str, list[int]] = {}
    if server.settings.long_above is not None:
        classes = {"short": [], "long": []}
        for n, job in enumerate(jobs):
            classes["long" if server.settings.is_long(job.output_tokens) else "short"].append(n)
    outcomes = Counter(completed=len(clients.answers), rejected=clients.rejected)
    outcomes["expired"] = len(jobs) - outcomes.total()
    useful = sum(answer.tokens for answer in clients.answers.values())
    unpadded = sum(attempt.tokens for attempt in clients.attempts)
    most_requests, most_tokens = capacity(server, offer)
    row = Row(
        *server.identity,
        rate=offer.rate,
        seed=offer.seed,
        offered=len(jobs),
        outcomes={outcome.value: outcomes[outcome] for outcome in Outcome},
        attempts=len(clients.attempts) + clients.rejected,
        steps=steps,
        duration_ms=end_ns / NS_PER_MS,
        useful_tokens=useful,
        useful_tokens_per_s=_ratio(useful * NS_PER_S, end_ns),
        compute_tokens_per_s=_ratio(computed * NS_PER_S, end_ns),
        padding_share=_ratio(computed - unpadded, computed),
        abandoned_share=_ratio(unpadded - useful, computed),
        idle_share=1 - _ratio(busy_ns, end_ns),
        capacity_tokens_per_s=most_tokens,
        capacity_requests_per_s=most_requests,
        ttft_ms=_ms(ttft_ns),
        tpot_ms=_ms(compress(tpot_ns, (job.output_tokens > 1 for job in jobs))),
        latency_ms=_ms(latency_ns),
        longest_step_ms=longest_ns / NS_PER_MS,
        completed_only=latencies(clients.answers),
        classes={name: latencies(members) for name, members in classes.items()},
        early_first_tokens=sum(ns < 0 for ns in ttft_ns),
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
            first_token=each.first_token_ns / NS_PER_MS or None,
            last_token=each.last_token_ns / NS_PER_MS,
            end=each.end_ns / NS_PER_MS,
        )
        for each in attempts
        if each.end_ns
    ]
    return Timeline(*row.identity, unit=unit, seats=seats, rate=row.rate, seed=row.seed)


def _ms(times_ns: Iterable[float]) -> Spread:
    return spread([ns / NS_PER_MS for ns in times_ns])


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
