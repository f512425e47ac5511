"""Servers behind URLs as a runner: each URL stands where a policy would."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from harness.measuring.options import Options
from harness.measuring.records.result import Basis, Plan, PolicyInfo, Provenance
from harness.measuring.trials.fresh_texts import PROBE, FreshTexts
from harness.measuring.trials.health import HealthMeter
from harness.measuring.trials.runner import Entrant
from harness.measuring.trials.vector_store import VectorStore
from harness.measuring.trials.workload import TokenisedTrace, Workload
from harness.scheduling.request import NS_PER_MS, NS_PER_S, QUEUE_FULL, Outcome
from harness.scheduling.trial import Equality, Mismatch, Trial
from harness.system.messages import Tick, unheard
from harness.tools.blackbox.client import TIMED_OUT, Deliver, Post, play_in_blocks
from harness.tools.blackbox.protocols import WRONG_RESULTS, TextResult
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.server import UrlTarget
from harness.tools.blackbox.subjects import (
    IN_FLIGHT,
    Subject,
    callers_trial,
    calls_of,
    hidden_swaps,
    servers,
)
from harness.tools.blackbox.target import FIRST_TEXT
from harness.traces.trace import Trace

_NEIGHBOURS = 1000
"""A stray vector's owner is sought among so many requests on each side."""


@dataclass(frozen=True)
class Exchange:
    """One trial against a server: what was sent, and what came back."""

    subject: Subject
    workload: Workload
    texts: Sequence[str]
    trial: Trial
    received: VectorStore


class ServerRunner:
    basis: Basis = "measured"
    interleave = False

    def __init__(self, options: Options, note: Callable[[str], None]) -> None:
        """Asks each server for one vector, so that a wrong address fails before any trial."""
        self._all = servers(options, note)
        self._subjects = {subject.info.label: subject for subject in self._all.each}
        self._fresh = FreshTexts(self._all.contract)

    def provenance(self) -> Provenance:
        return self._all.provenance()

    def describe(self, specs: Sequence[str]) -> tuple[PolicyInfo, ...]:
        return tuple(subject.info for subject in self._all.each)

    def admit(self, trace: Trace) -> TokenisedTrace:
        return self._all.admit(trace)

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return 0.5 + workload.scenario.duration_ns / NS_PER_S

    def trial(self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick) -> Trial:
        return self.together([(workload, policy)], seed, tick)[0]

    def room(self, plan: Plan) -> int:
        return len(self._subjects) if self.interleave else 1

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        ready = [self._prepare(self._subjects[policy.label], load) for load, policy in entries]
        machine = HealthMeter(None)
        replays = [
            (cast(UrlTarget, exchange.subject.target).route, posts, deliver)
            for exchange, posts, deliver in ready
        ]
        healths = [machine.health(lateness_ns) for lateness_ns in play_in_blocks(replays, tick)]
        for (exchange, *_), health in zip(ready, healths, strict=True):
            alone = exchange.subject.alone
            if exchange.subject.judge.reference is alone and not alone.suffix:
                alone.get_past_a_cache(*self._fresh.like([PROBE]))
            exchange.trial.health, exchange.trial.equality = health, _check(exchange, tick)
            exchange.trial.method = "alternated" if len(entries) > 1 else "real-time"
        return [exchange.trial for exchange, *_ in ready]

    def _prepare(
        self, subject: Subject, workload: Workload
    ) -> tuple[Exchange, list[Post], Deliver]:
        given, refusals = self._all.texts(workload.tokenised.trace), workload.tokenised.refusals
        texts = self._fresh.like(given)
        groups = sorted(calls_of(workload), key=max)
        if subject.target.traits.one_text:
            groups = [[index] for index in range(len(texts))]
        timeout_s = subject.timeouts.longest_s
        calls = [post_of(workload, members, texts, timeout_s * 1000) for members in groups]
        received = VectorStore()
        trial, deliver = recording(workload, groups, received)
        # This warms the server up, and waits out the backlog that the last trial left in it.
        longest = max((t for i, t in enumerate(given) if i not in refusals), key=len, default="")
        warming = [
            Call(tuple(self._fresh.like([text])), n)
            for n, text in enumerate((FIRST_TEXT, longest or FIRST_TEXT, FIRST_TEXT))
        ]
        subject.target.play(warming, timeout_s, unheard)
        return Exchange(subject, workload, texts, trial, received), calls, deliver


def _check(exchange: Exchange, tick: Tick) -> Equality:
    subject, texts, trial = exchange.subject, exchange.texts, exchange.trial
    ids, inputs = exchange.workload.scenario.id, exchange.workload.tokenised
    judge, alone = subject.judge.apart(), subject.alone
    completed = [i for i, outcome in enumerate(trial.outcome) if outcome is Outcome.COMPLETED]
    alone.tick, alone.lost, alone.errors = tick, None, {}
    if judge.reference is alone:
        alone.keep_only(texts)
        for index in completed:
            if index not in inputs.refusals:
                alone.vector(texts[index])

    def mismatches() -> Iterator[Mismatch]:
        for start in range(0, len(completed), _NEIGHBOURS):
            near = completed[max(start - _NEIGHBOURS, 0) : start + 2 * _NEIGHBOURS]
            wrong_in = judge.among(lambda: [texts[index] for index in near])  # noqa: B023
            for index in completed[start : start + _NEIGHBOURS]:
                tick()
                got = exchange.received.get(index)
                if got is not None and (wrong := wrong_in(texts[index], got)):
                    owners = [i for i in near if texts[i] == wrong.owner] if wrong.owner else []
                    # Among equal texts, the nearest in the order of arrival is the likeliest.
                    owner = min(((abs(i - index), ids[i]) for i in owners), default=(0, None))[1]
                    yield Mismatch(ids[index], wrong.problem, wrong.difference, owner)

    unusable = zip(ids, trial.reason, strict=True)
    found = [Mismatch(name, str(reason)) for name, reason in unusable if reason in WRONG_RESULTS]
    return judge.equality([*found, *mismatches()], hidden_swaps(inputs, completed))


def recording(
    workload: Workload, groups: Sequence[Sequence[int]], received: VectorStore | None = None
) -> tuple[Trial, Deliver]:
    """A trial, and what fills it in as each group's call ends. A request in none was refused."""
    refusals, arrival_ns = workload.tokenised.refusals, workload.scenario.arrival_ns
    reasons = [refusals.get(index) for index in range(len(arrival_ns))]
    trial = callers_trial([Outcome.REJECTED] * len(reasons), reasons, list(arrival_ns))

    def deliver(number: int, answers: list[TextResult], end_ns: int) -> None:
        for index, answer in zip(groups[number], answers, strict=True):
            trial.outcome[index], trial.end_ns[index] = answer.outcome, end_ns
            # Where the server refuses what the manifest refuses, it is right, and not counted.
            agreed = answer.outcome is Outcome.REJECTED and answer.reason != QUEUE_FULL
            trial.reason[index] = (agreed and refusals.get(index)) or answer.reason
            if received is not None and answer.vector is not None:
                received.put(index, answer.vector)

    return trial, deliver


def post_of(
    workload: Workload, members: Sequence[int], texts: Sequence[str], timeout_ms: float
) -> Post:
    request = workload.timetable.requests[max(members)]
    at_ns, cancel_ns = (
        request.arrival_ns,
        workload.tokenised.trace.requests[request.index].cancel_ns,
    )
    drained_ns = workload.scenario.arrival_ns[-1] + round(workload.conditions.drain_ms * NS_PER_MS)
    ends = [
        (
            None if cancel_ns is None else at_ns + cancel_ns,
            TextResult(Outcome.CANCELLED, IN_FLIGHT),
        ),
        (request.deadline_ns, TextResult(Outcome.EXPIRED, IN_FLIGHT)),
        (at_ns + round(timeout_ms * NS_PER_MS), TIMED_OUT),
        (drained_ns, TextResult(Outcome.UNFINISHED, IN_FLIGHT)),
    ]
    first = min(((ns, answer) for ns, answer in ends if ns is not None), key=lambda end: end[0])
    return Post([texts[index] for index in members], at_ns, *first)
