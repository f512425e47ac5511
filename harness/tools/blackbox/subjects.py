"""Reaching the targets that the options name, and giving each its reference and its judge."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace

from harness.measuring.metrics.equality import Vector, cosine, defect
from harness.measuring.options import Options
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import PolicyInfo, Provenance
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS, is_text, plain_text
from harness.measuring.trials.runner import labels
from harness.measuring.trials.workload import TokenisedTrace, Workload, admit, text_of
from harness.model.manifest import MAX_LENGTH_LIMIT, Manifest
from harness.model.model import load_manifest
from harness.scheduling.request import NOT_TEXT, Outcome
from harness.scheduling.trial import Trial
from harness.system.errors import InputError
from harness.tools.blackbox import function, protocols
from harness.tools.blackbox.judge import TOLERANCE, Contract, Judge, SoloReference
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import FIRST_TEXT, LOADING_S, MALFORMED, Reply, Target, Timeouts
from harness.traces.trace import Trace

NO_MANIFEST = "none"
_TIMEOUT_MS = 30_000
_FLOAT16, _BFLOAT16 = 2**-10, 2**-8
"""The length of their rounding errors, as a share of the vector's."""
_WANTED = "It must take a list of texts, and return a vector for each."
_GUESS, _GUESS_SIZE = "minilm", 384
_SAME_MODEL_COSINE = 0.9
"""Quantisation leaves 0.98 or more. Another model of the same size gives far less."""


@dataclass(frozen=True)
class Subject:
    info: PolicyInfo
    target: Target
    first_reply: Reply
    judge: Judge


@dataclass
class Subjects:
    each: list[Subject]
    contract: Contract | None

    def provenance(self) -> Provenance:
        return provenance(self.contract.manifest if self.contract else None)

    def texts(self, trace: Trace) -> list[str]:
        if self.contract is not None:
            tokenizer, limit = self.contract.tokenizer, self.contract.manifest.max_length
            return [text_of(each, n, tokenizer, limit) for n, each in enumerate(trace.requests)]
        return [
            plain_text(min(one.tokens or 0, MAX_LENGTH_LIMIT), n) if one.text is None else one.text
            for n, one in enumerate(trace.requests)
        ]

    def admitted(self, text: str) -> tuple[int, str | None]:
        """Return a text's length, and why it is refused. With no manifest, a word is a token."""
        if self.contract is not None:
            return self.contract.tokens(text).length, self.contract.tokens(text).refusal
        return (len(text.split()) + SPECIAL_TOKENS, None) if is_text(text) else (0, NOT_TEXT)

    def admit(self, trace: Trace) -> TokenisedTrace:
        if self.contract is not None:
            return admit(trace, self.contract.manifest, self.contract.tokenizer, make_texts=True)
        texts = self.texts(trace)  # A row is then a text's digest.
        rows = [hashlib.sha256(text.encode()).digest() if is_text(text) else b"" for text in texts]
        lengths = [self.admitted(text)[0] for text in texts]
        refusals = {index: NOT_TEXT for index, row in enumerate(rows) if not row}
        digest = hashlib.sha256(b"".join(rows)).hexdigest()
        return TokenisedTrace(trace, max(lengths), False, lengths, rows, refusals, 0, digest)


def calls_of(workload: Workload) -> list[list[int]]:
    """The requests of each call. A call ends at one time, so they must all end together."""
    calls = defaultdict(list)
    for each in workload.timetable.requests:
        cancel_ns = workload.tokenised.trace.requests[each.index].cancel_ns
        calls[each.call, each.arrival_ns, each.deadline_ns, cancel_ns].append(each.index)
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


def servers(
    options: Options, note: Callable[[str], None], *, verifying: bool
) -> tuple[list[Subject], Contract | None]:
    """With no manifest named, it tries the default one, and does without if that does not fit."""
    from harness.tools.blackbox.server import reach

    urls, models, key = options.urls, options.models, protocols.key_from_environment()
    for url in urls:
        protocols.check_url(url)
    if len(models) not in (0, 1, len(urls)):
        raise InputError(
            f"--model is given {len(models)} times, and --url {len(urls)}. "
            "Give one model for all, or one for each URL."
        )
    api = None
    if options.request is not None:
        api = protocols.parse_api(options.request, options.response)
    guessing = not (options.manifest or api or options.reference)
    manifest = _promised(options, _GUESS if guessing else NO_MANIFEST)
    timeout_ms, reached = options.timeout_ms or _TIMEOUT_MS, []
    for n, url in enumerate(urls):
        names = [models[n % len(models)]] if models else [manifest.name, None] if manifest else []
        routes = [
            protocols.Route(url, name, key, protocol, manifest, api)
            for protocol in (("own",) if api else protocols.protocols_of(url))
            for name in (names if names and protocol in ("openai", "ollama") else [None])
        ]
        reached.append(reach(routes, timeout_ms / 1000, verifying=verifying))
    contract = Contract(manifest) if manifest else None
    for label, (_, _, answer) in zip(labels(urls), reached, strict=True):
        if contract and not _fits(answer.vector, contract, guessing=guessing):
            unlike = f"{label} does not answer as {contract.name} would"
            if guessing:
                contract = manifest = None
                note(f"{unlike}, so its own one-by-one answers are the reference. See --manifest.")
            else:
                note(f"{unlike}. If it runs another model, use --manifest {NO_MANIFEST}.")
            break
    subjects = []
    for label, (target, first_reply, _) in zip(labels(urls), reached, strict=True):
        route = target.route = dataclasses.replace(target.route, manifest=manifest)
        judge = _judge(options, contract, SoloReference(target, "the server's own answers"))
        # The client's settings are stored, so that a resumed run cannot change them.
        settings = {
            "protocol": route.protocol,
            **({"model": route.model} if route.model else {}),
            "timeout_ms": f"{timeout_ms:g}",
            "tolerance": f"{judge.tolerance:g}",
        }
        info = PolicyInfo(spec=route.url, label=label, settings=settings)
        subjects.append(Subject(info, target, first_reply, judge))
    return subjects, contract


def verified(
    options: Options, note: Callable[[str], None], tick: Callable[[], None], stack: ExitStack
) -> Subjects:
    """For `verify`. What is started for them ends with `stack`."""
    every = [*options.function, *filter(None, [options.reference])]
    loop = stack.enter_context(function.callers_loop()) if any(map(callable, every)) else None
    given_s = options.timeout_ms and options.timeout_ms / 1000

    def opened(given: Sequence[function.Function | str], flag: str) -> tuple[str, Target, Reply]:
        names = [each if isinstance(each, str) else function.name_of(each) for each in given]
        objects = [each for each in given if not isinstance(each, str)]
        if 0 < len(objects) < len(given):
            raise InputError(f"{flag} mixes functions and FILE.py:NAME. Give all in one way.")
        target = (
            function.FunctionTarget(objects, options.refusal, loop, tick)
            if objects
            else function.ProcessTarget(names, options.refusal, flag, tick)
        )
        stack.callback(target.close)
        replies = [
            _first_reply(f"{flag} {name}", target, number, given_s or LOADING_S)
            for number, name in enumerate(names)
        ]
        loading_s = sum(reply.seconds for reply in replies if reply.ending != "lost")
        target.timeouts = Timeouts(given_s, loading_s=loading_s)
        return " + ".join(names), target, replies[0]

    if not options.function:
        subjects, contract = servers(options, note, verifying=True)
    else:
        manifest = _promised(options, NO_MANIFEST)
        if options.function[1:] and (manifest or options.reference):
            raise InputError(
                "--manifest and --reference give a text one right vector, and each --function "
                "may give it another. Leave that out, or verify each function by itself."
            )
        contract = Contract(manifest) if manifest else None
        name, target, first_reply = opened(options.function, "--function")
        if contract and not _fits(first_reply.vector, contract, guessing=False):
            note(f"{name} does not answer as {contract.name} would. Is that its model?")
        judge = _judge(options, contract, SoloReference(target, "the function's own answers"))
        stack.callback(lambda: judge.alone.target.close())
        info = PolicyInfo(spec=name, label=name, settings={"tolerance": f"{judge.tolerance:g}"})
        subjects = [Subject(info, target, first_reply, judge)]
    if options.reference is not None:
        name, target, first_reply = opened([options.reference], "--reference")
        if first_reply.vector is None:
            raise InputError(f"--reference {name}: it gave no vector for one sentence. {_WANTED}")
        reference = SoloReference(target, f"the function {name}")
        for subject in subjects:
            subject.judge.reference = reference
    return Subjects(subjects, contract)


def _judge(options: Options, contract: Contract | None, alone: SoloReference) -> Judge:
    """Rounding passes unless somebody has said how much may: the user, or a manifest."""
    if options.tolerance is not None:
        return Judge(contract or alone, alone, options.tolerance)
    if contract is not None:
        return Judge(contract, alone, contract.manifest.tolerance)
    return Judge(alone, alone, TOLERANCE, _FLOAT16 if options.urls else _BFLOAT16)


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


def _first_reply(who: str, target: Target, number: int, patience_s: float) -> Reply:
    """Send one sentence. A function of another kind is bad input, and any other fault a finding."""

    def is_of_another_kind(reply: Reply) -> bool:
        return reply.outcome()[1] == MALFORMED or reply.ending in ("refused", "failed")

    reply = target.first_reply(patience_s, number)
    pair = Call((FIRST_TEXT, "It is."), function=number)
    if is_of_another_kind(reply) and is_of_another_kind(*target.play_within([pair], patience_s)):
        cause = "what it returned for one text is no list of vectors"
        if reply.is_error:
            cause = f"one plain sentence raised {reply.error}: {reply.words}{reply.place}"
        raise InputError(f"{who}: {cause}. {_WANTED}")
    return reply
