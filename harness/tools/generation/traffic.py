"""What is offered to the server, and when its clients give up and ask again."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from random import Random
from typing import NamedTuple

from harness.scheduling.request import NS_PER_MS
from harness.system.checks import check_range
from harness.system.errors import InputError, warn
from harness.tools.generation.records import ServerSettings, TrafficInfo
from harness.traces.lengths import LengthHistogram, parse_lengths
from harness.traces.making import random_stream
from harness.traces.trace import open_trace, part

MAX_DRAWN = 1_000_000
NEVER_NS = 2**256
STUDY_RATES = (0.2, 0.8, 1.0, 1.5)
STUDY_SEEDS = (101, 202, 303)
STUDY_REQUESTS = 300
STUDY_OUTPUTS = "mixed:60=0.25,120=0.3,200=0.25,320=0.15,500=0.05"


def to_ns(ms: float) -> int:
    return round(ms * NS_PER_MS)


class Prompt(NamedTuple):
    """One offered request."""

    arrival_ns: int
    prompt_tokens: int
    output_tokens: int


@dataclass(slots=True)
class Attempt:
    """One sending of a job, and what the server did with it. A time is 0 until it has come."""

    number: int
    """Its place in the order of sending."""
    request: int
    job: Prompt
    sent_ns: int
    deadline_ns: int
    slot: int = -1
    start_ns: int = 0
    first_token_ns: int = 0
    last_token_ns: int = 0
    end_ns: int = 0
    tokens: int = 0


def can_fit(job: Prompt, settings: ServerSettings) -> bool:
    budget = settings.max_num_batched_tokens
    return budget is None or settings.enable_chunked_prefill or job.prompt_tokens <= budget


class Clients:
    """Hands the server its attempts in order of time, and keeps each job's answer."""

    def __init__(self, jobs: Sequence[Prompt], settings: ServerSettings) -> None:
        """Take the `jobs` in order of arrival."""
        self.attempts: list[Attempt] = []
        self.answers: dict[int, Attempt] = {}
        self._jobs, self._settings = jobs, settings
        self._timeout_ns = to_ns(settings.timeout_ms) if settings.timeout_ms else NEVER_NS
        # A heap of (time, request, retries so far).
        self._sends = [(j.arrival_ns, n, 0) for n, j in enumerate(jobs) if can_fit(j, settings)]
        self.rejected = len(jobs) - len(self._sends)

    def next_ns(self) -> int:
        """When a client next may send. A planned retry is called off by an answer in time."""
        return self._sends[0][0] if self._sends else NEVER_NS

    def sent_by(self, now_ns: int) -> Iterator[Attempt]:
        while self._sends and self._sends[0][0] <= now_ns:
            sent_ns, request, retried = heappop(self._sends)
            if request in self.answers:
                continue
            job, deadline_ns = self._jobs[request], sent_ns + self._timeout_ns
            self.attempts.append(Attempt(len(self.attempts), request, job, sent_ns, deadline_ns))
            if retried < self._settings.retries:
                pause_ns = to_ns(self._settings.backoff_ms) << retried
                heappush(self._sends, (deadline_ns + pause_ns, request, retried + 1))
            yield self.attempts[-1]

    def answer(self, attempt: Attempt) -> None:
        """The server returns a whole output, which counts only if its client still listens."""
        if attempt.end_ns <= attempt.deadline_ns:
            self.answers[attempt.request] = attempt

    def aborted(self, attempt: Attempt, now_ns: int) -> bool:
        """Whether the server knows by now that this client has hung up."""
        return self._settings.abort_on_timeout and attempt.deadline_ns <= now_ns


class Offer(NamedTuple):
    """The requests of one run, in order of arrival."""

    jobs: Sequence[Prompt]
    rate: float | None = None
    seed: int | None = None
    output_weights: dict[int, float] | None = None
    """The weight of each output length, where the distribution lists them one by one."""


@dataclass(frozen=True)
class Traffic:
    """A seed gives the same requests at every rate, only closer or further. A trace has none."""

    workload: TrafficInfo
    rates: tuple[float, ...]
    """0 for a trace whose requests all come at once."""
    seeds: tuple[int | None, ...]
    offers: Callable[[float], list[Offer]] = field(compare=False)
    """From a rate to an offer for each seed."""


def plan_traffic(
    trace: str | None = None,
    rates: Sequence[float] = (),
    seeds: Sequence[int] = (),
    requests: int | None = None,
    outputs: str | None = None,
    prompts: str | None = None,
) -> Traffic:
    """Plan the traffic from the flags of the same names. With none, it is the study's."""
    for rate in (rates := tuple(dict.fromkeys(rates))):
        check_range("--rate", rate, 1e-6, 1e9)
    for seed in (seeds := tuple(dict.fromkeys(seeds))):
        check_range("--seed", seed, 0, 2**32 - 1)
    check_range("--requests", requests, 1, MAX_DRAWN if trace is None else 1e9)
    if trace is None:
        count = requests or STUDY_REQUESTS
        return _poisson(rates or STUDY_RATES, seeds or STUDY_SEEDS, count, outputs, prompts)
    if outputs is not None or prompts is not None:
        raise InputError("--trace has its own lengths. Drop --outputs and --prompts, or --trace.")
    if seeds:
        warn("A trace is replayed as it is, so --seed changes nothing.")
    return _replayed(trace, rates, requests)


def _poisson(
    rates: tuple[float, ...],
    seeds: tuple[int, ...],
    requests: int,
    output_spec: str | None,
    prompt_spec: str | None,
) -> Traffic:
    outputs = parse_lengths(STUDY_OUTPUTS if output_spec is None else output_spec, "--outputs")
    prompts = None if prompt_spec is None else parse_lengths(prompt_spec, "--prompts")
    weights: dict[int, float] = defaultdict(float)
    if isinstance(outputs, LengthHistogram) and all(b.least == b.most for b in outputs.bins):
        for each in outputs.bins:
            weights[each.least] += each.weight

    def draw(rate: float, seed: int) -> Offer:
        # The study draws a gap, then an output. Prompts have a stream of their own to keep that.
        rng, prompt_rng = Random(seed), random_stream(seed, "prompts")
        jobs, now_ms = [], 0.0
        for _ in range(requests):
            now_ms += rng.expovariate(rate / 1000)
            prompt = prompts.draw(prompt_rng) if prompts else 0
            jobs.append(Prompt(to_ns(now_ms), prompt, outputs.draw(rng)))
        return Offer(jobs, rate, seed, weights)

    spelt = str(prompts) if prompts else None
    workload = TrafficInfo(requests=requests, outputs=str(outputs), prompts=spelt)
    return Traffic(workload, rates, seeds, lambda rate: [draw(rate, seed) for seed in seeds])


def _replayed(path: str, rates: tuple[float, ...], requests: int | None) -> Traffic:
    """Play a trace. Another rate stretches its times and keeps its bursts."""
    trace = open_trace(path)
    trace, jobs = part(trace, 0, requests or len(trace.requests)), []
    for each in trace.requests:
        if each.tokens is None or each.output_tokens is None:
            raise InputError(
                f"{path}: request {each.id} lacks a prompt length or an output length. "
                "Give every request both tokens and output_tokens, "
                "or use a trace in Azure's or Mooncake's format."
            )
        # An empty output still takes the step that makes its end-of-text token.
        output = max(1, each.output_tokens)
        jobs.append(Prompt(each.arrival_ns - trace.requests[0].arrival_ns, each.tokens, output))
    own = trace.rate or 0
    if rates and not own:
        raise InputError(
            f"--rate cannot stretch {path}: its requests all come at once. "
            "Drop --rate, or use a longer part of the trace."
        )

    def offers(rate: float) -> list[Offer]:
        stretch = 1 if rate == own else own / rate
        return [Offer([Prompt(round(ns * stretch), *rest) for ns, *rest in jobs], rate or None)]

    digest = hashlib.sha256(repr([*map(tuple, jobs)]).encode()).hexdigest()
    workload = TrafficInfo(requests=len(jobs), trace=trace.name, digest=digest)
    return Traffic(workload, rates or (own,), (None,), offers)
