"""What is offered to the server: drawn as the published study draws it, or read from a trace."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from harness.core.errors import InputError
from harness.generation.clients import Prompt, to_ns
from harness.generation.records import TrafficInfo
from harness.workloads.generate import Histogram, Lengths, check_range, stream
from harness.workloads.lengths import parse_lengths
from harness.workloads.reading import read_trace

MAX_DRAWN = 1_000_000
STUDY_RATES = (0.2, 0.8, 1.0, 1.5)
STUDY_SEEDS = (101, 202, 303)
STUDY_REQUESTS = 300
STUDY_OUTPUTS = "mixed:60=0.25,120=0.3,200=0.25,320=0.15,500=0.05"


@dataclass(frozen=True)
class Offer:
    """The requests of one run, in order of arrival."""

    jobs: Sequence[Prompt]
    rate: float | None = None
    seed: int | None = None
    output_weights: dict[int, float] | None = None
    """The weight of each output length, where the distribution lists them one by one."""


@dataclass(frozen=True)
class Drawn:
    """Poisson arrivals. A seed gives the same requests at every rate, only closer or further."""

    workload: TrafficInfo
    rates: tuple[float | None, ...]
    seeds: tuple[int, ...]
    outputs: Lengths
    prompts: Lengths | None

    def offers(self, rate: float | None) -> list[Offer]:
        assert rate is not None
        weights = _exact_weights(self.outputs)
        return [Offer(self._draw(rate, seed), rate, seed, weights) for seed in self.seeds]

    def _draw(self, rate: float, seed: int) -> list[Prompt]:
        # The study draws a gap, then an output. Prompts have a stream of their own to keep that.
        rng, prompt_rng = Random(seed), stream(seed, "prompts")
        jobs, now_ms = [], 0.0
        for _ in range(self.workload.requests):
            now_ms += rng.expovariate(rate / 1000)
            prompt = self.prompts.draw(prompt_rng) if self.prompts else 0
            jobs.append(Prompt(to_ns(now_ms), prompt, self.outputs.draw(rng)))
        return jobs


@dataclass(frozen=True)
class FromTrace:
    """A trace. Another rate stretches its times and keeps its bursts."""

    workload: TrafficInfo
    rates: tuple[float | None, ...]
    own: Offer
    seeds = (None,)

    def offers(self, rate: float | None) -> list[Offer]:
        if rate is None or self.own.rate is None or rate == self.own.rate:
            return [self.own]
        stretch = self.own.rate / rate
        jobs = [replace(job, arrival_ns=round(job.arrival_ns * stretch)) for job in self.own.jobs]
        return [Offer(jobs, rate)]


Traffic = Drawn | FromTrace


def plan_traffic(
    trace: str | None = None,
    rates: Sequence[float] = (),
    seeds: Sequence[int] = (),
    requests: int | None = None,
    outputs: str | None = None,
    prompts: str | None = None,
    remark: Callable[[str], None] = lambda sentence: None,
) -> Traffic:
    """From the flags of the same names. With none, it is the study's traffic."""
    for rate in rates:
        check_range("--rate", rate, 1e-6, 1e9)
    for seed in seeds:
        check_range("--seed", seed, 0, 2**32 - 1)
    check_range("--requests", requests, 1, MAX_DRAWN if trace is None else 1e9)
    distinct_rates = tuple(dict.fromkeys(rates))
    if trace is None:
        output_lengths = parse_lengths(STUDY_OUTPUTS if outputs is None else outputs, "--outputs")
        prompt_lengths = None if prompts is None else parse_lengths(prompts, "--prompts")
        return Drawn(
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
    return FromTrace(workload, distinct_rates or (own.rate,), own)


def _exact_weights(lengths: Lengths) -> dict[int, float] | None:
    if not isinstance(lengths, Histogram) or any(each.least < each.most for each in lengths.bins):
        return None
    weights: dict[int, float] = defaultdict(float)
    for each in lengths.bins:
        weights[each.least] += each.weight
    return weights


def _read(name_or_path: str, requests: int | None) -> tuple[str, Offer]:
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
    return trace.name, Offer(jobs, replace(trace, requests=arrivals).rate)
