"""Reaching the targets that the options name, and giving each its reference and its judge."""

import dataclasses
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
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
from harness.tools.blackbox.function import Function, FunctionTarget, name_of
from harness.tools.blackbox.judge import BFLOAT16, FLOAT16, TOLERANCE, Judge, VectorSource, defect
from harness.tools.blackbox.process import ProcessTarget
from harness.tools.blackbox.protocols import (
    Api,
    Route,
    check_url,
    key_from_environment,
    protocols_of,
)
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.references import Contract, SoloReference
from harness.tools.blackbox.target import (
    FIRST_TEXT,
    LOADING_S,
    MALFORMED,
    Reply,
    Target,
    Timeouts,
    callers_loop,
)
from harness.traces.trace import Trace

NO_MANIFEST = "none"
IN_FLIGHT = "in_flight"
_TIMEOUT_MS = 30_000
_WANTED = "It must take a list of texts, and return a vector for each."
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
    first_reply: Reply
    timeouts: Timeouts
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
        route, timeouts = server.target.route, Timeouts(timeout_ms / 1000)
        alone = SoloReference(server.target, "the server's own answers", timeouts, unheard)
        judge = _judge(options, contract or alone, alone, FLOAT16)
        # The client's settings are stored, so that a resumed run cannot change them.
        settings = {
            "protocol": "own" if api else route.protocol,
            **({"model": route.model} if route.model and route.protocol != "tei" else {}),
            "timeout_ms": f"{timeout_ms:g}",
            "tolerance": f"{judge.tolerance:g}",
        }
        info = PolicyInfo(spec=url, label=label, settings=settings)
        subjects.append(Subject(info, server.target, server.first_reply, timeouts, alone, judge))
    return Subjects(subjects, contract)


def verified(
    options: Options, note: Callable[[str], None], tick: Callable[[], None], stack: ExitStack
) -> Subjects:
    """For `verify`. What is started for them ends with `stack`."""
    given = [*options.function, *filter(None, [options.reference])]
    loop = stack.enter_context(callers_loop()) if any(map(callable, given)) else None
    given_s = options.timeout_ms and options.timeout_ms / 1000

    def opened(
        functions: Sequence[Function | str], flag: str
    ) -> tuple[str, Target, Timeouts, Reply]:
        names = [each if isinstance(each, str) else name_of(each) for each in functions]
        objects = [each for each in functions if not isinstance(each, str)]
        if 0 < len(objects) < len(functions):
            raise InputError(f"{flag} mixes functions and FILE.py:NAME. Give all in one way.")
        target = (
            FunctionTarget(objects, options.refusal, loop)
            if objects
            else ProcessTarget(names, flag, tick, options.refusal)
        )
        stack.callback(target.close)
        replies = [
            _first_reply(f"{flag} {name}", target, number, given_s or LOADING_S, tick)
            for number, name in enumerate(names)
        ]
        loading_s = sum(reply.seconds for reply in replies if not reply.is_lost)
        return " + ".join(names), target, Timeouts(given_s, loading_s=loading_s), replies[0]

    if not options.function:
        subjects = servers(options, note, verifying=True)
    else:
        manifest = _promised(options, NO_MANIFEST)
        if options.function[1:] and (manifest or options.reference):
            raise InputError(
                "--manifest and --reference give a text one right vector, and each --function "
                "may give it another. Leave that out, or verify each function by itself."
            )
        contract = Contract(manifest) if manifest else None
        name, target, timeouts, first_reply = opened(options.function, "--function")
        if contract and not _fits(first_reply.vector, contract, guessing=False):
            note(f"{name} does not answer as {contract.name} would. Is that its model?")
        alone = SoloReference(target, "the function's own answers", timeouts, tick)
        stack.callback(lambda: alone.target.close())
        judge = _judge(options, contract or alone, alone, BFLOAT16)
        info = PolicyInfo(spec=name, label=name, settings={"tolerance": f"{judge.tolerance:g}"})
        subjects = Subjects([Subject(info, target, first_reply, timeouts, alone, judge)], contract)
    if options.reference is not None:
        name, target, timeouts, first_reply = opened([options.reference], "--reference")
        if first_reply.vector is None:
            raise InputError(f"--reference {name}: it gave no vector for one sentence. {_WANTED}")
        reference = SoloReference(target, f"the function {name}", timeouts, tick)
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
    """False if the answer to the first text is plainly another model's."""
    if vector is None:
        return True
    if guessing and vector.size != _GUESS_SIZE:
        return False  # No need to download a model to see that.
    if (want := contract.vector(FIRST_TEXT)) is None:
        return True
    # A zero or NaN vector is a fault for the judge to name, and not another model.
    broken = defect(vector, want.size)
    return broken != "wrong_size" and (bool(broken) or cosine(vector, want) >= _SAME_MODEL_COSINE)


def _first_reply(
    who: str, target: Target, function: int, patience_s: float, tick: Callable[[], None]
) -> Reply:
    """Send one sentence. A function of another kind is bad input, and any other fault a finding."""

    def is_of_another_kind(reply: Reply) -> bool:
        malformed = any(isinstance(row, str) and row == MALFORMED for row in reply.rows)
        return malformed or reply.ending in ("refused", "failed")

    calls, until_s = [Call((FIRST_TEXT,), function=function)], time.monotonic() + patience_s
    while (reply := target.play(calls, patience_s, tick)[0]).ending == "busy":
        if time.monotonic() > until_s:
            break
        time.sleep(0.2)  # It may turn callers away while it loads.
    cause = "what it returned for one text is no list of vectors"
    if reply.is_error:
        cause = f"one plain sentence raised {target.last_error}"
    if is_of_another_kind(reply):
        pair = Call((FIRST_TEXT, "It is."), function=function)
        if is_of_another_kind(target.play([pair], patience_s, tick)[0]):
            raise InputError(f"{who}: {cause}. {_WANTED}")
    return reply
