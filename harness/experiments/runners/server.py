"""Servers behind URLs as a runner: each URL stands where a policy would."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from harness.analysis.equality import cosine
from harness.core.errors import InputError
from harness.core.progress import Tick
from harness.core.request import NS_PER_MS, NS_PER_S, QUEUE_FULL, Outcome
from harness.execution.workload import TokenisedTrace, Workload, admit, text_of
from harness.experiments.runners.base import Entrant, labels
from harness.files.vectors import Vector, VectorStore
from harness.machine.health import HealthMeter
from harness.machine.provenance import provenance
from harness.model.load import load_manifest
from harness.model.manifest import Manifest
from harness.options.declared import Options
from harness.records.findings import Basis
from harness.records.plan import Plan, PolicyInfo
from harness.records.result import Provenance
from harness.records.trial import Equality, Trial
from harness.remote.checks import Contract, Exchange, check_vectors
from harness.remote.client import TIMED_OUT, Deliver, Post, play_in_blocks
from harness.remote.protocols import Answer, Route, check_url, key_from_environment, protocols_of
from harness.remote.server import GREETING, Server, reach
from harness.remote.texts import admit_unseen, plain_text_of
from harness.workloads.trace import Trace

NO_MANIFEST = "none"
IN_FLIGHT = "in_flight"
_TOLERANCE = 1e-5
_GUESS, _GUESS_SIZE = "minilm", 384
_SAME_MODEL_COSINE = 0.9
"""Quantisation leaves 0.98 or more. Another model of the same size gives far less."""


class ServerRunner:
    basis: Basis = "measured"
    interleave = False

    def __init__(self, options: Options, note: Callable[[str], None]) -> None:
        """Asks each server for one vector, so that a wrong address fails before any trial.

        With no manifest named, it tries the default one, and does without if that does not fit.
        """
        self.options = options
        named = NO_MANIFEST not in options.manifest
        manifest = _promised(options) if named else None
        self.servers = _reach_all(options, manifest)
        self.contract = Contract(manifest) if manifest else None
        if self.contract and (stranger := self._stranger(self.contract)):
            unlike = f"{stranger} does not answer as manifest {self.contract.manifest.name} would"
            if not options.manifest:
                self.contract = None
                for server in self.servers.values():
                    server.route = dataclasses.replace(server.route, manifest=None)
                note(f"{unlike}, so its own one-by-one answers are the reference. See --manifest.")
            else:
                note(f"{unlike}. If it runs another model, use --manifest {NO_MANIFEST}.")
        promised = self.contract.manifest.tolerance if self.contract else _TOLERANCE
        self.tolerance = promised if options.tolerance is None else options.tolerance

    def provenance(self) -> Provenance:
        return provenance(self.contract.manifest if self.contract else None)

    def describe(self, specs: Sequence[str]) -> tuple[PolicyInfo, ...]:
        return tuple(
            PolicyInfo(spec=url, label=label, settings=self._settings(self.servers[label]))
            for url, label in zip(specs, labels(specs), strict=True)
        )

    def admit(self, trace: Trace) -> TokenisedTrace:
        if self.contract is None:
            return admit_unseen(trace)
        return admit(trace, self.contract.manifest, self.contract.tokenizer, make_texts=True)

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return 0.5 + workload.scenario.duration_ns / NS_PER_S

    def trial(self, workload: Workload, policy: PolicyInfo, seed: int, tick: Tick) -> Trial:
        return self.together([(workload, policy)], seed, tick)[0]

    def room(self, plan: Plan) -> int:
        return len(self.servers)

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        ready = [self._prepare(self.servers[policy.label], load) for load, policy in entries]
        machine = HealthMeter(None)
        replays = [(exchange.server.route, posts, deliver) for exchange, posts, deliver in ready]
        healths = [machine.health(lateness_ns) for lateness_ns in play_in_blocks(replays, tick)]
        for (exchange, *_), health in zip(ready, healths, strict=True):
            exchange.trial.health, exchange.trial.equality = health, self.check(exchange, tick)
            exchange.trial.method = "alternated" if len(entries) > 1 else "real-time"
        return [exchange.trial for exchange, *_ in ready]

    def calls(self, workload: Workload) -> list[list[int]]:
        """The requests of each call. A call leaves when its last member arrives.

        One connection ends at one time, so requests share it only if they would end together.
        """
        calls = defaultdict(list)
        for request in workload.timetable.requests:
            cancel_ns = workload.tokenised.trace.requests[request.index].cancel_ns
            times = request.arrival_ns, request.deadline_ns, cancel_ns
            calls[request.call, times].append(request.index)
        return list(calls.values())

    def check(self, exchange: Exchange, tick: Tick) -> Equality:
        return check_vectors(exchange, self.contract, self.tolerance, tick)

    def _prepare(self, server: Server, workload: Workload) -> tuple[Exchange, list[Post], Deliver]:
        texts, refusals = self._texts(workload.tokenised.trace), workload.tokenised.refusals
        groups = sorted(self.calls(workload), key=max)
        calls = [_call(workload, members, texts, server.timeout_ms) for members in groups]
        size, received = len(texts), VectorStore()
        trial = Trial(
            outcome=[Outcome.UNFINISHED] * size,
            reason=[None] * size,
            dispatch_ns=[None] * size,
            end_ns=[0] * size,
            batch=[None] * size,
            batches=None,
        )

        def deliver(number: int, answers: list[Answer], end_ns: int) -> None:
            for index, answer in zip(groups[number], answers, strict=True):
                trial.outcome[index], trial.end_ns[index] = answer.outcome, end_ns
                # Where the server refuses what the manifest refuses, it is right, and not counted.
                agreed = answer.outcome is Outcome.REJECTED and answer.reason != QUEUE_FULL
                trial.reason[index] = (agreed and refusals.get(index)) or answer.reason
                if answer.vector is not None:
                    received.put(index, answer.vector)

        # This warms the server up, and waits out the backlog that the last trial left in it.
        longest = max((t for i, t in enumerate(texts) if i not in refusals), key=len, default="")
        server.ask(GREETING, longest or GREETING, GREETING)
        return Exchange(server, workload, texts, groups, trial, received), calls, deliver

    def _texts(self, trace: Trace) -> list[str]:
        if self.contract is None:
            return [plain_text_of(arrival, n) for n, arrival in enumerate(trace.requests)]
        tokenizer, limit = self.contract.tokenizer, self.contract.manifest.max_length
        return [text_of(arrival, n, tokenizer, limit) for n, arrival in enumerate(trace.requests)]

    def _settings(self, server: Server) -> dict[str, str]:
        """The client's, stored so that a resumed run cannot change them."""
        route = server.route
        return {
            "protocol": route.protocol,
            **({"model": route.model} if route.model and route.protocol != "tei" else {}),
            "timeout_ms": f"{server.timeout_ms:g}",
            "tolerance": f"{self.tolerance:g}",
        }

    def _stranger(self, contract: Contract) -> str | None:
        """The first server that plainly runs another model."""

        def fits(vector: Vector) -> bool:
            if not self.options.manifest and vector.size != _GUESS_SIZE:
                return False  # No need to download a model to see that.
            (tokens,) = contract.tokenizer.encode([GREETING])
            if tokens.refusal:
                return True
            want = contract.vector(tokens.ids.tobytes())
            if vector.shape != want.shape:
                return False
            # A zero or NaN vector is a fault for the check to name, not another model.
            broken = not (vector.any() and abs(vector).max() < float("inf"))
            return broken or cosine(vector, want) >= _SAME_MODEL_COSINE

        for label, server in self.servers.items():
            if (vector := server.greeting_vector) is not None and not fits(vector):
                return label
        return None


def _reach_all(options: Options, manifest: Manifest | None) -> dict[str, Server]:
    urls, models, key = options.urls, options.models, key_from_environment()
    for url in urls:
        check_url(url)
    if len(models) not in (0, 1, len(urls)):
        raise InputError(
            f"--model is given {len(models)} times, and --url {len(urls)}. "
            "Give one model for all, or one for each URL."
        )
    guesses = [manifest.name, None] if manifest else [None]
    servers = {}
    for n, (url, label) in enumerate(zip(urls, labels(urls), strict=True)):
        names = [models[n % len(models)]] if models else guesses
        routes = [
            Route(url, name, key, protocol, manifest)
            for protocol in protocols_of(url)
            for name in ([None] if protocol == "tei" else names)
        ]
        servers[label] = reach(routes, options.timeout_ms)
    return servers


def _promised(options: Options) -> Manifest:
    manifest = load_manifest(*options.manifest or [_GUESS])
    return replace(manifest, overlong="truncate") if options.allow_truncation else manifest


def _call(
    workload: Workload, members: Sequence[int], texts: Sequence[str], timeout_ms: float
) -> Post:
    request = workload.timetable.requests[max(members)]
    at_ns, cancel_ns = (
        request.arrival_ns,
        workload.tokenised.trace.requests[request.index].cancel_ns,
    )
    drained_ns = workload.scenario.arrival_ns[-1] + round(workload.conditions.drain_ms * NS_PER_MS)
    ends = [
        (None if cancel_ns is None else at_ns + cancel_ns, Answer(Outcome.CANCELLED, IN_FLIGHT)),
        (request.deadline_ns, Answer(Outcome.EXPIRED, IN_FLIGHT)),
        (at_ns + round(timeout_ms * NS_PER_MS), TIMED_OUT),
        (drained_ns, Answer(Outcome.UNFINISHED, IN_FLIGHT)),
    ]
    first = min(((ns, answer) for ns, answer in ends if ns is not None), key=lambda end: end[0])
    return Post([texts[index] for index in members], at_ns, *first)
