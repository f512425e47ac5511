"""What is offered to the server, and when its clients give up and ask again."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from random import Random

from harness.scheduling.request import NS_PER_MS, Outcome
from harness.system.checks import check_range
from harness.system.errors import InputError
from harness.tools.generation.records import ServerSettings, TrafficInfo
from harness.tools.logs.reading import read_trace
from harness.traces.lengths import LengthHistogram, Lengths, parse_lengths
from harness.traces.making import random_stream

MAX_DRAWN = 1_000_000
STUDY_RATES = (0.2, 0.8, 1.0, 1.5)
STUDY_SEEDS = (101, 202, 303)
STUDY_REQUESTS = 300
STUDY_OUTPUTS = "mixed:60=0.25,120=0.3,200=0.25,320=0.15,500=0.05"


def to_ns(ms: float) -> int:
    return round(ms * NS_PER_MS)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One offered request."""

    arrival_ns: int
    prompt_tokens: int
    output_tokens: int


@dataclass(slots=True)
class Attempt:
    """One sending of a job, and what the server did with it."""

    number: int
    """Its place in the order of sending."""
    request: int
    job: Prompt
    sent_ns: int
    deadline_ns: int | None
    slot: int | None = None
    start_ns: int = 0
    first_token_ns: int | None = None
    last_token_ns: int = 0
    end_ns: int = 0
    tokens: int = 0


def can_fit(job: Prompt, settings: ServerSettings) -> bool:
    budget = settings.max_num_batched_tokens
    return budget is None or settings.enable_chunked_prefill or job.prompt_tokens <= budget


def is_long(output_tokens: int, settings: ServerSettings) -> bool:
    return settings.long_above is not None and output_tokens > settings.long_above


class Clients:
    """Hands the server its attempts in order of time, and keeps each job's answer."""

    def __init__(self, jobs: Sequence[Prompt], settings: ServerSettings) -> None:
        """Take the `jobs` in order of arrival."""
        self.jobs = jobs
        self.attempts: list[Attempt] = []
        self.answers: dict[int, Attempt] = {}
        self._settings = settings
        self._timeout_ns = None if settings.timeout_ms is None else to_ns(settings.timeout_ms)
        self._fresh = (i for i, job in enumerate(jobs) if can_fit(job, settings))
        # (time, request, retries so far). It holds one fresh job at a time, so it stays small.
        self._sends: list[tuple[int, int, int]] = []
        self._plan_fresh()

    def next_ns(self) -> int | None:
        """When a client next may send. A planned retry is called off by an answer in time."""
        return self._sends[0][0] if self._sends else None

    def sent_by(self, now_ns: int) -> list[Attempt]:
        first = len(self.attempts)
        while self._sends and self._sends[0][0] <= now_ns:
            sent_ns, request, retried = heappop(self._sends)
            if retried == 0:
                self._plan_fresh()
            if request in self.answers:
                continue
            deadline_ns = None if self._timeout_ns is None else sent_ns + self._timeout_ns
            self.attempts.append(
                Attempt(len(self.attempts), request, self.jobs[request], sent_ns, deadline_ns)
            )
            if deadline_ns is not None and retried < self._settings.retries:
                pause_ns = to_ns(self._settings.backoff_ms) << retried
                heappush(self._sends, (deadline_ns + pause_ns, request, retried + 1))
        return self.attempts[first:]

    def answer(self, attempt: Attempt) -> None:
        """The server returns a whole output, which counts only if its client still listens."""
        if attempt.deadline_ns is None or attempt.end_ns <= attempt.deadline_ns:
            self.answers[attempt.request] = attempt

    def aborted(self, attempt: Attempt, now_ns: int) -> bool:
        """Whether the server knows by now that this client has hung up."""
        return (
            self._settings.abort_on_timeout
            and attempt.deadline_ns is not None
            and attempt.deadline_ns <= now_ns
        )

    def outcome(self, request: int) -> Outcome:
        if request in self.answers:
            return Outcome.COMPLETED
        fits = can_fit(self.jobs[request], self._settings)
        return Outcome.EXPIRED if fits else Outcome.REJECTED

    def _plan_fresh(self) -> None:
        if (request := next(self._fresh, None)) is not None:
            heappush(self._sends, (self.jobs[request].arrival_ns, request, 0))


@dataclass(frozen=True)
class OfferedTraffic:
    """The requests of one run, in order of arrival."""

    jobs: Sequence[Prompt]
    rate: float | None = None
    seed: int | None = None
    output_weights: dict[int, float] | None = None
    """The weight of each output length, where the distribution lists them one by one."""


@dataclass(frozen=True)
class DrawnTraffic:
    """Poisson arrivals. A seed gives the same requests at every rate, only closer or further."""

    workload: TrafficInfo
    rates: tuple[float | None, ...]
    seeds: tuple[int, ...]
    outputs: Lengths
    prompts: Lengths | None

    def offers(self, rate: float | None) -> list[OfferedTraffic]:
        assert rate is not None
        weights = _exact_weights(self.outputs)
        return [OfferedTraffic(self._draw(rate, seed), rate, seed, weights) for seed in self.seeds]

    def _draw(self, rate: float, seed: int) -> list[Prompt]:
        # The study draws a gap, then an output. Prompts have a stream of their own to keep that.
        rng, prompt_rng = Random(seed), random_stream(seed, "prompts")
        jobs, now_ms = [], 0.0
        for _ in range(self.workload.requests):
            now_ms += rng.expovariate(rate / 1000)
            prompt = self.prompts.draw(prompt_rng) if self.prompts else 0
            jobs.append(Prompt(to_ns(now_ms), prompt, self.outputs.draw(rng)))
        return jobs


@dataclass(frozen=True)
class TraceTraffic:
    """A trace. Another rate stretches its times and keeps its bursts."""

    workload: TrafficInfo
    rates: tuple[float | None, ...]
    own: OfferedTraffic
    seeds = (None,)

    def offers(self, rate: float | None) -> list[OfferedTraffic]:
        if rate is None or self.own.rate is None or rate == self.own.rate:
            return [self.own]
        stretch = self.own.rate / rate
        jobs = [replace(job, arrival_ns=round(job.arrival_ns * stretch)) for job in self.own.jobs]
        return [OfferedTraffic(jobs, rate)]


Traffic = DrawnTraffic | TraceTraffic


def plan_traffic(
    trace: str | None = None,
    rates: Sequence[float] = (),
    seeds: Sequence[int] = (),
    requests: int | None = None,
    outputs: str | None = None,
    prompts: str | None = None,
    remark: Callable[[str], None] = lambda sentence: None,
) -> Traffic:
    """Plan the traffic from the flags of the same names. With none, it is the study's."""
    for rate in rates:
        check_range("--rate", rate, 1e-6, 1e9)
    for seed in seeds:
        check_range("--seed", seed, 0, 2**32 - 1)
    check_range("--requests", requests, 1, MAX_DRAWN if trace is None else 1e9)
    distinct_rates = tuple(dict.fromkeys(rates))
    if trace is None:
        output_lengths = parse_lengths(STUDY_OUTPUTS if outputs is None else outputs, "--outputs")
        prompt_lengths = None if prompts is None else parse_lengths(prompts, "--prompts")
        return DrawnTraffic(
            TrafficInfo(
                requests=requests or STUDY_REQUESTS,
                outputs=str(output_lengths),
                prompts=None if prompt_lengths is None else str(prompt_lengths),
            ),
            distinct_rates or STUDY_RATES,
            tuple(dict.fromkeys(seeds)) or STUDY_SEEDS,
            output_lengths,
            prompt_lengths,
        )
    if outputs is not None or prompts is not None:
        raise InputError("--trace has its own lengths. Drop --outputs and --prompts, or --trace.")
    if seeds:
        remark("A trace is replayed as it is, so --seed changes nothing.")
    name, own = _read(trace, requests)
    if rates and own.rate is None:
        raise InputError(
            f"--rate cannot stretch {trace}: its requests all come at once. "
            "Drop --rate, or use a longer part of the trace."
        )
    played = [(job.arrival_ns, job.prompt_tokens, job.output_tokens) for job in own.jobs]
    digest = hashlib.sha256(repr(played).encode()).hexdigest()
    workload = TrafficInfo(requests=len(own.jobs), trace=name, digest=digest)
    return TraceTraffic(workload, distinct_rates or (own.rate,), own)


def _exact_weights(lengths: Lengths) -> dict[int, float] | None:
    if not isinstance(lengths, LengthHistogram) or any(
        each.least < each.most for each in lengths.bins
    ):
        return None
    weights: dict[int, float] = defaultdict(float)
    for each in lengths.bins:
        weights[each.least] += each.weight
    return weights


def _read(name_or_path: str, requests: int | None) -> tuple[str, OfferedTraffic]:
    trace = read_trace(name_or_path)
    arrivals, jobs = trace.requests[:requests], []
    for arrival in arrivals:
        if arrival.tokens is None or arrival.output_tokens is None:
            raise InputError(
                f"{name_or_path}: request {arrival.id} lacks a prompt length or an output length. "
                "Give every request both tokens and output_tokens, "
                "or use a trace in Azure's or Mooncake's format."
            )
        # An empty output still takes the step that makes its end-of-text token.
        output = max(1, arrival.output_tokens)
        jobs.append(Prompt(arrival.arrival_ns - arrivals[0].arrival_ns, arrival.tokens, output))
    return trace.name, OfferedTraffic(jobs, replace(trace, requests=arrivals).rate)
