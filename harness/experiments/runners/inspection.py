"""Does a server give each request its own vector, with single and multi-input calls at once?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

from harness.analysis.equality import TRUNCATED
from harness.core.progress import Tick
from harness.core.request import NOT_TEXT, NS_PER_MS, QUEUE_FULL, Outcome
from harness.execution.workload import Workload
from harness.experiments.probes import probe_trace
from harness.experiments.runners.server import ServerRunner
from harness.records.trial import Equality, Mismatch
from harness.remote.checks import Exchange, agree, check_vectors, with_faults
from harness.remote.client import SILENCES
from harness.remote.texts import SPECIAL_TOKENS, plain_text
from harness.workloads.trace import Arrival, Trace

_CALL_SIZES = (1, 4, 1, 2, 1, 8)
_ASSUMED_LENGTH = 256
_TWIN_WORDS = (8, 150, 600, 9000)
"""The first is within any model's limit, and the last is beyond the usual longest, 8,192."""
_BEYOND_USUAL_LIMITS = (600, 9000)
"""A server's own limit may be higher than the manifest's, and is mostly 512 or 8,192 tokens."""
_STAGE_NS = 300 * NS_PER_MS

Together = list[Arrival]
"""The requests of one call."""


class Inspection(ServerRunner):
    """Stricter than a measurement: a call that fails is a fault. A clear refusal is not."""

    _probes: list[Together] | None = None

    def probes(self) -> Trace:
        if self.contract is None:
            sizes = _TWIN_WORDS[:1] if self.options.allow_truncation else _TWIN_WORDS
            self._probes = _probes(SPECIAL_TOKENS, _ASSUMED_LENGTH, sizes)
        else:
            span = self.contract.tokenizer.min_length, self.contract.manifest.max_length
            self._probes = _probes(*span, ())
        return Trace("probes", tuple(arrival for probe in self._probes for arrival in probe))

    def calls(self, workload: Workload) -> list[list[int]]:
        if self._probes is None:
            return list(_mixed_calls(workload, super().calls(workload)))
        place = {request.id: request.index for request in workload.timetable.requests}
        return [[place[arrival.id] for arrival in probe] for probe in self._probes]

    def check(self, exchange: Exchange, tick: Tick) -> Equality:
        equality = check_vectors(exchange, self.contract, self.tolerance, tick)
        faults = [*_failures(exchange), *_refused_for_others(exchange, tick)]
        if self._probes is not None:
            faults += _blind_to_endings(exchange, self.tolerance)
        if self.contract is None:
            faults += _without_reference(exchange)
        if not (equality.compared or equality.failed or faults):
            faults = _refused_everything(exchange)
        return with_faults(equality, faults)


def _probes(min_length: int, max_length: int, twin_words: tuple[int, ...]) -> list[Together]:
    """The local probes as single calls, and others like them in calls of several, at once.

    What has hung servers comes last, so that it cannot hide the other faults.
    """
    local = probe_trace(min_length, max_length).requests
    risky = [a for a in local if a.id == "lone-surrogate" or (a.tokens or 0) > max_length]
    plain = [arrival for arrival in local if arrival not in risky]
    probes = [[arrival] for arrival in plain]
    mixed_ns = plain[-1].arrival_ns

    def call(name: str, at_ns: int, lengths: list[int]) -> Together:
        return [
            Arrival(f"{name}-{n}", at_ns, tokens=min_length + extra)
            for n, extra in enumerate(lengths, 1)
        ]

    room = max_length - min_length
    short, medium = min(10, room), min(80, room)
    probes += [
        call("equal-call", mixed_ns // 2, [short] * 8),
        call("falling-call", mixed_ns, [room, medium, short, min(3, room)]),
        call("mixed-call", mixed_ns, [short, medium, min(5, room), room, min(30, room)]),
        call("pair-call", mixed_ns, [min(4, room), min(160, room)]),
    ]
    overlong_ns = mixed_ns + _STAGE_NS
    probes += [[single] for single in call("beside-overlong", overlong_ns, [short, medium])]
    probes.append(call("call-with-overlong", overlong_ns, [short, room + 1, min(6, room)]))
    for tokens in (n for n in _BEYOND_USUAL_LIMITS if n > max_length + 1):
        before, after = call(f"call-with-{tokens}", overlong_ns, [short, min(6, room)])
        # A request that gives only its length would get a text just over the manifest's limit.
        huge = Arrival(f"call-with-{tokens}-long", overlong_ns, plain_text(tokens, -tokens))
        probes.append([before, huge, after])
    for arrival in risky:
        at_ns = overlong_ns + (0 if arrival.text is None else _STAGE_NS)
        probes.append([replace(arrival, arrival_ns=at_ns)])
    last_ns = overlong_ns + _STAGE_NS
    probes += [[single] for single in call("beside-surrogate", last_ns, [short, medium])]
    for words in twin_words:
        start, end, middle = (
            plain_text(SPECIAL_TOKENS + size, words + salt)
            for salt, size in enumerate((words // 4, words // 4, words))
        )
        twins = (f"{start} {middle} {end}", f"{start} {middle} {start}", f"{end} {middle} {end}")
        probes += [
            [Arrival(name, overlong_ns, text)]
            for name, text in zip(_twin_ids(words), twins, strict=True)
        ]
    return probes


def _twin_ids(words: int) -> tuple[str, str, str]:
    return f"words-{words}", f"words-{words}-other-end", f"words-{words}-other-start"


def _mixed_calls(workload: Workload, own: list[list[int]]) -> Iterator[list[int]]:
    """The trace's `own` calls of several stay, and neighbouring single calls are put together.

    A request that may end by itself stays alone, since it would take its call with it.
    """
    sharing = []
    for index, *others in own:
        arrival = workload.tokenised.trace.requests[index]
        timed = arrival.deadline_ns is not None or arrival.cancel_ns is not None
        if others or timed or arrival.text == "" or index in workload.tokenised.refusals:
            yield [index, *others]
        else:
            sharing.append(index)
    left = iter(sharing)
    for size in cycle(_CALL_SIZES):
        if not (members := list(islice(left, size))):
            return
        yield members


def _failures(exchange: Exchange) -> Iterator[Mismatch]:
    """An error for what is not text costs no vector. The gate on failed requests counts it."""
    trial, workload = exchange.trial, exchange.workload
    for index, (outcome, reason) in enumerate(zip(trial.outcome, trial.reason, strict=True)):
        excused = workload.tokenised.refusals.get(index) == NOT_TEXT and reason not in SILENCES
        if outcome is Outcome.FAILED and not excused:
            yield Mismatch(workload.scenario.id[index], reason or "")


def _refused_for_others(exchange: Exchange, tick: Tick) -> list[Mismatch]:
    """Single calls that were refused among others, though the server takes their text alone."""
    trial, refusals = exchange.trial, exchange.workload.tokenised.refusals
    refused = [
        index
        for index, *others in exchange.calls
        if not others and index not in refusals
        if trial.outcome[index] is Outcome.REJECTED and trial.reason[index] != QUEUE_FULL
    ]
    exchange.server.learn((exchange.texts[index] for index in refused), tick)
    return [
        Mismatch(exchange.workload.scenario.id[index], "refused_for_a_neighbour")
        for index in refused
        if exchange.server.alone(exchange.texts[index]) is not None
    ]


def _blind_to_endings(exchange: Exchange, tolerance: float) -> Iterator[Mismatch]:
    """With no manifest: two texts that differ at one end alone get one vector if it is cut off."""
    texts = dict(zip(exchange.workload.scenario.id, exchange.texts, strict=True))
    for words in _TWIN_WORDS:
        whole, *twins = _twin_ids(words)
        if whole in texts:
            vector = exchange.server.alone(texts[whole])
            # A wide tolerance would take a small true difference for none.
            if any(
                agree(vector, exchange.server.alone(texts[twin]), min(tolerance, 1e-5))
                for twin in twins
            ):
                yield Mismatch(whole, TRUNCATED)


def _without_reference(exchange: Exchange) -> list[Mismatch]:
    """A vector that could not be compared has not passed."""
    return [
        Mismatch(exchange.workload.scenario.id[index], "no_answer_alone")
        for index in exchange.completed
        if index not in exchange.workload.tokenised.refusals
        and exchange.server.alone(exchange.texts[index]) is None
    ]


def _refused_everything(exchange: Exchange) -> list[Mismatch]:
    trial, workload = exchange.trial, exchange.workload
    return [
        Mismatch(workload.scenario.id[index], trial.reason[index] or "")
        for index, outcome in enumerate(trial.outcome)
        if outcome is Outcome.REJECTED and index not in workload.tokenised.refusals
    ]
