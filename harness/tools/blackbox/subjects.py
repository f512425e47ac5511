"""Reaching the targets that the options name, and giving each its reference and its judge."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace

from harness.measuring.metrics.equality import Vector, cosine
from harness.measuring.options import Options
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import PolicyInfo, Provenance
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS, plain_text
from harness.measuring.trials.runner import labels
from harness.measuring.trials.workload import TokenisedTrace, Workload, admit, text_of
from harness.model.manifest import MAX_LENGTH_LIMIT, Manifest
from harness.model.model import load_manifest
from harness.scheduling.request import NOT_TEXT, Arrival, Outcome
from harness.scheduling.trial import Trial
from harness.system.errors import InputError
from harness.system.messages import unheard
from harness.tools.blackbox.alone import SoloReference
from harness.tools.blackbox.contract import Contract
from harness.tools.blackbox.function import Function, FunctionTarget, name_of
from harness.tools.blackbox.greeting import GREETING, greet
from harness.tools.blackbox.judge import BFLOAT16, FLOAT16, TOLERANCE, Judge, VectorSource, defect
from harness.tools.blackbox.pace import Timeouts
from harness.tools.blackbox.playing import callers_loop
from harness.tools.blackbox.process import ProcessTarget
from harness.tools.blackbox.protocols import (
    Api,
    Route,
    check_url,
    key_from_environment,
    protocols_of,
)
from harness.tools.blackbox.target import MALFORMED, Reply, Target
from harness.traces.trace import Trace

NO_MANIFEST = "none"
IN_FLIGHT = "in_flight"
_TIMEOUT_MS = 30_000
_GUESS, _GUESS_SIZE = "minilm", 384
_SAME_MODEL_COSINE = 0.9
"""Quantisation leaves 0.98 or more. Another model of the same size gives far less."""


def plain_text_of(arrival: Arrival, index: int) -> str:
    tokens = min(arrival.tokens or 0, MAX_LENGTH_LIMIT)
    return plain_text(tokens, index) if arrival.text is None else arrival.text


def admit_unseen(trace: Trace) -> TokenisedTrace:
    """Only the server can refuse a text for its length. A row is a text's digest."""
    lengths, rows, refusals = [], [], {}
    for index, arrival in enumerate(trace.requests):
        text = plain_text_of(arrival, index)
        lengths.append(len(text.split()) + SPECIAL_TOKENS)
        try:
            rows.append(hashlib.sha256(text.encode()).digest())
        except UnicodeEncodeError:
            rows.append(b"")
            lengths[index], refusals[index] = 0, NOT_TEXT
    digest = hashlib.sha256(b"".join(rows)).hexdigest()
    return TokenisedTrace(trace, max(lengths), False, lengths, rows, refusals, 0, digest)


@dataclass(frozen=True)
class Subject:
    info: PolicyInfo
    target: Target
    greeting: Reply
    pace: Timeouts
    alone: SoloReference
    judge: Judge


@dataclass(frozen=True)
class Subjects:
    each: list[Subject]
    contract: Contract | None

    def provenance(self) -> Provenance:
        return provenance(self.contract.manifest if self.contract else None)

    def admit(self, trace: Trace) -> TokenisedTrace:
        if self.contract is None:
            return admit_unseen(trace)
        return admit(trace, self.contract.manifest, self.contract.tokenizer, make_texts=True)

    def texts(self, trace: Trace) -> list[str]:
        if self.contract is None:
            return [plain_text_of(arrival, n) for n, arrival in enumerate(trace.requests)]
        tokenizer, limit = self.contract.tokenizer, self.contract.manifest.max_length
        return [text_of(arrival, n, tokenizer, limit) for n, arrival in enumerate(trace.requests)]


def calls_of(workload: Workload) -> list[list[int]]:
    """The requests of each call. A call ends at one time, so they must all end together."""
    calls = defaultdict(list)
    for request in workload.timetable.requests:
        cancel_ns = workload.tokenised.trace.requests[request.index].cancel_ns
        calls[request.call, request.arrival_ns, request.deadline_ns, cancel_ns].append(
            request.index
        )
    return list(calls.values())


def callers_trial(outcome: list[Outcome], reason: list[str | None], end_ns: list[int]) -> Trial:
    """A caller sees no batches, and no times of dispatch."""
    return Trial(
        outcome=outcome,
        reason=reason,
        dispatch_ns=[None] * len(outcome),
        end_ns=end_ns,
        batch=[None] * len(outcome),
        batches=None,
    )


def hidden_swaps(inputs: TokenisedTrace, compared: Iterable[int]) -> int:
    """The pairs of these requests that have equal inputs."""
    copies = Counter(inputs.rows[index] for index in compared if index not in inputs.refusals)
    return sum(count * (count - 1) // 2 for count in copies.values())


def servers(options: Options, note: Callable[[str], None], *, verifying: bool = False) -> Subjects:
    """With no manifest named, it tries the default one, and does without if that does not fit."""
    from harness.tools.blackbox.server import reach

    urls, models, key = options.urls, options.models, key_from_environment()
    for url in urls:
        check_url(url)
    if len(models) not in (0, 1, len(urls)):
        raise InputError(
            f"--model is given {len(models)} times, and --url {len(urls)}. "
            "Give one model for all, or one for each URL."
        )
    api = None if options.request is None else Api.parse(options.request, options.response)
    guessing = not (options.manifest or api or options.reference)
    manifest = _promised(options, _GUESS if guessing else NO_MANIFEST)
    timeout_ms, reached = options.timeout_ms or _TIMEOUT_MS, []
    for n, url in enumerate(urls):
        names = [models[n % len(models)]] if models else [manifest.name, None] if manifest else []
        routes = [
            Route(url, name, key, protocol, manifest)
            for protocol in protocols_of(url)
            for name in ([None] if protocol == "tei" else names or [None])
        ]
        routes = routes if api is None else [Route(url, key=key, api=api)]
        reached.append(reach(routes, timeout_ms / 1000, verifying=verifying))
    contract = Contract(manifest) if manifest else None
    for label, server in zip(labels(urls), reached, strict=True):
        if contract and not _fits(server.first_answer.vector, contract, guessing=guessing):
            unlike = f"{label} does not answer as {contract.name} would"
            if guessing:
                contract = None
                for each in reached:
                    each.target.route = dataclasses.replace(each.target.route, manifest=None)
                note(f"{unlike}, so its own one-by-one answers are the reference. See --manifest.")
            else:
                note(f"{unlike}. If it runs another model, use --manifest {NO_MANIFEST}.")
            break
    subjects = []
    for url, label, server in zip(urls, labels(urls), reached, strict=True):
        route, pace = server.target.route, Timeouts(timeout_ms / 1000)
        alone = SoloReference(server.target, "the server's own answers", pace.patience_s, unheard)
        judge = _judge(options, contract or alone, alone, FLOAT16)
        # The client's settings are stored, so that a resumed run cannot change them.
        settings = {
            "protocol": "own" if api else route.protocol,
            **({"model": route.model} if route.model and route.protocol != "tei" else {}),
            "timeout_ms": f"{timeout_ms:g}",
            "tolerance": f"{judge.tolerance:g}",
        }
        info = PolicyInfo(spec=url, label=label, settings=settings)
        subjects.append(Subject(info, server.target, server.greeting, pace, alone, judge))
    return Subjects(subjects, contract)


def verified(
    options: Options, note: Callable[[str], None], tick: Callable[[], None], stack: ExitStack
) -> Subjects:
    """For `verify`. What is started for them ends with `stack`."""
    given = [each for each in (options.function, options.reference) if each is not None]
    loop = stack.enter_context(callers_loop()) if any(map(callable, given)) else None

    def opened(function: Function | str, flag: str) -> tuple[str, Target, Timeouts, Reply]:
        target: Target
        if isinstance(function, str):
            name, target = function, ProcessTarget(function, flag, tick)
        else:
            name, target = name_of(function), FunctionTarget(function, loop)
        stack.callback(target.close)
        pace = Timeouts(options.timeout_ms and options.timeout_ms / 1000)
        greeting = greet(target, pace, tick)
        _check_greeting(f"{flag} {name}", target, greeting, needed=flag == "--reference")
        return name, target, pace, greeting

    if options.function is None:
        subjects = servers(options, note, verifying=True)
    else:
        manifest = _promised(options, NO_MANIFEST)
        contract = Contract(manifest) if manifest else None
        name, target, pace, greeting = opened(options.function, "--function")
        if contract and not _fits(greeting.vector, contract, guessing=False):
            note(f"{name} does not answer as {contract.name} would. Is that its model?")
        alone = SoloReference(target, "the function's own answers", pace.patience_s, tick)
        stack.callback(lambda: alone.target.close())
        judge = _judge(options, contract or alone, alone, BFLOAT16)
        info = PolicyInfo(spec=name, label=name, settings={"tolerance": f"{judge.tolerance:g}"})
        subjects = Subjects([Subject(info, target, greeting, pace, alone, judge)], contract)
    if options.reference is not None:
        name, target, pace, _ = opened(options.reference, "--reference")
        reference = SoloReference(target, f"the function {name}", lambda _: pace.longest_s, tick)
        for subject in subjects.each:
            subject.judge.reference = reference
    return subjects


def _judge(
    options: Options, reference: VectorSource, alone: SoloReference, rounding: float
) -> Judge:
    """Rounding passes unless somebody has said how much may: the user, or a manifest."""
    if options.tolerance is not None:
        return Judge(reference, alone, options.tolerance)
    if isinstance(reference, Contract):
        return Judge(reference, alone, reference.manifest.tolerance)
    return Judge(reference, alone, TOLERANCE, rounding)


def _promised(options: Options, default: str) -> Manifest | None:
    if (name := options.manifest[0] if options.manifest else default) == NO_MANIFEST:
        return None
    manifest = load_manifest(name)
    return replace(manifest, overlong="truncate") if options.allow_truncation else manifest


def _fits(vector: Vector | None, contract: Contract, *, guessing: bool) -> bool:
    """False if the answer to the greeting is plainly another model's."""
    if vector is None:
        return True
    if guessing and vector.size != _GUESS_SIZE:
        return False  # No need to download a model to see that.
    if (want := contract.vector(GREETING)) is None:
        return True
    # A zero or NaN vector is a fault for the judge to name, and not another model.
    broken = defect(vector, want.size)
    return broken != "wrong_size" and (bool(broken) or cosine(vector, want) >= _SAME_MODEL_COSINE)


def _check_greeting(who: str, target: Target, reply: Reply, *, needed: bool) -> None:
    """A function that is of another kind is bad input. One that hangs is a finding."""
    wanted = "It must take a list of texts, and return a vector for each."
    if reply.ending in ("refused", "failed"):
        raise InputError(f"{who}: one plain sentence raised {target.last_error}. {wanted}")
    if any(isinstance(row, str) and row == MALFORMED for row in reply.rows):
        raise InputError(f"{who}: what it returned for one text is no list of vectors. {wanted}")
    if needed and reply.vector is None:
        raise InputError(f"{who}: it gave no vector for one plain sentence. {wanted}")
