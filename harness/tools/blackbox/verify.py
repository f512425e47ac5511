"""`verify` for somebody else's batcher: examines each target, and stores what was seen."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice

from msgspec.structs import replace

from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.rounds import conclude
from harness.measuring.options import Options
from harness.measuring.records.result import Result, Scenario
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS, is_text
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.coverage import Topic
from harness.measuring.verdict.summary import Summary
from harness.scheduling.request import (
    NOT_TEXT,
    NS_PER_MS,
    NS_PER_S,
    QUEUE_FULL,
    Outcome,
    length_band,
)
from harness.scheduling.trial import Mismatch, Trial
from harness.system.errors import InputError
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.alone import SoloReference
from harness.tools.blackbox.bench import Breach, PlayedCase
from harness.tools.blackbox.contract import Contract
from harness.tools.blackbox.examine import Examination
from harness.tools.blackbox.judge import Judge
from harness.tools.blackbox.record import VERIFICATIONS, Call, Defect, Verification, rank
from harness.tools.blackbox.subjects import (
    IN_FLIGHT,
    Subject,
    Subjects,
    callers_trial,
    calls_of,
    hidden_swaps,
    verified,
)
from harness.tools.blackbox.target import Case
from harness.traces.trace import Trace

OVERLOAD = (
    "This sends bursts, large calls and texts that have made servers hang. "
    "Use it only on a server that you may overload."
)
_CALL_SIZES = (1, 4, 1, 2, 1, 8)
_CALLS_A_CASE = 128
_LONGEST_GAP_MS = 1000

Log = Sequence[tuple[Topic, PlayedCase]]


def verify_targets(experiment: Experiment, options: Options, trace: Trace | None) -> Summary:
    observer = experiment.observer
    with ExitStack() as stack:
        subjects = verified(options, observer.note, observer.during("starting"), stack)
        if options.urls:
            observer.note(OVERLOAD)
        result = Result(
            kind="verify",
            basis="measured",
            command=experiment.command,
            provenance=subjects.provenance(),
            plan=replace(experiment.plan, policies=tuple(s.info for s in subjects.each)),
            scenarios=[],
        )
        own = None if trace is None else stage(subjects.admit(trace), result.plan.conditions)
        for number, subject in enumerate(subjects.each):

            def tick(doing: str, share: float, done: int = number) -> None:
                observer.advance(done + share, len(subjects.each), doing)

            examination = Examination(
                *(subject.target, subject.judge, subject.alone, subject.pace),
                *(options.seed, tick, subjects.contract, options.allow_truncation),
            )
            examination.run(subject.greeting, [] if own is None else _own_cases(own, subjects))
            _check_reference(subject)
            _store(result, number, examination, own)
    return conclude(result, experiment.save)


def _check_reference(subject: Subject) -> None:
    reference = subject.judge.reference
    if isinstance(reference, SoloReference) and reference is not subject.alone and reference.lost:
        raise InputError(
            f"--reference: {reference.name} stopped answering, so the vectors were not all "
            "compared. Give one that has no batcher in front of it."
        )


def _own_cases(workload: Workload, subjects: Subjects) -> list[Case]:
    texts, requests = subjects.texts(workload.tokenised.trace), workload.timetable.requests
    groups, cases = sorted(_mixed_calls(workload), key=max), []
    for start in range(0, len(groups), _CALLS_A_CASE):
        part, calls, after_ms = groups[start : start + _CALLS_A_CASE], [], 0.0
        for before, members in zip([part[0], *part], part, strict=False):
            last = requests[max(members)]
            gap_ms = (last.arrival_ns - requests[max(before)].arrival_ns) / NS_PER_MS
            after_ms += min(gap_ms, _LONGEST_GAP_MS)
            ends_ns = [workload.tokenised.trace.requests[last.index].cancel_ns]
            ends_ns.append(last.deadline_ns and last.deadline_ns - last.arrival_ns)
            leaves_ms = min((ns / NS_PER_MS for ns in ends_ns if ns is not None), default=None)
            calls.append(Call(tuple(texts[index] for index in members), 0, after_ms, leaves_ms))
        ids = tuple(requests[index].id for members in part for index in members)
        cases.append(Case(workload.scenario.name, tuple(calls), exact=True, ids=ids))
    return cases


def _mixed_calls(workload: Workload) -> Iterator[list[int]]:
    """The trace's own calls of several stay, and neighbouring single calls are put together.

    A request that may end by itself stays alone, since it would take its call with it.
    """
    sharing = []
    for index, *others in calls_of(workload):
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


def _store(result: Result, policy: int, seen: Examination, own: Workload | None) -> None:
    """The user's texts and the made-up ones are a scenario and a trial each."""
    defects: dict[str, Defect] = {}
    for is_own in (True, False):
        log = [entry for entry in seen.log if (entry[0] == "own_texts") == is_own]
        if log:
            ledger = _Ledger(log, seen.contract, defects)
            judge = seen.own_judge if is_own and seen.own_judge else seen.judge
            scenario, trial = ledger.records(judge, own if is_own else None)
            trial.scenario, trial.policy = len(result.scenarios), policy
            result.scenarios.append(replace(scenario, policies=[policy]))
            result.trials.append(trial)
    result.parts.setdefault(VERIFICATIONS.key, []).append(
        Verification(
            policy=policy,
            seed=seen.seed,
            latency_ms=seen.pace.latency_s * 1000 or None,
            cases=len(seen.log),
            calls=sum(reply.ending != "unsent" for _, case in seen.log for reply in case.replies),
            tested=seen.tested,
            not_tested=seen.not_tested,
            defects=sorted(defects.values(), key=lambda defect: rank(defect.problem)),
            reproducer=seen.reproducer,
            accepted_rounding=seen.judge.accepted_rounding or None,
            cuts_below_words=seen.cuts_below_words,
        )
    )


class _Ledger:
    """Gives each text that was sent an ID, and keeps its length and outcome in place of it."""

    def __init__(self, log: Log, contract: Contract | None, defects: dict[str, Defect]) -> None:
        self._contract, self._defects = contract, defects
        self._named: Counter[str] = Counter()
        self._rows: list[tuple[int, str, int, Outcome, str | None, int]] = []
        self._mismatches: list[Mismatch] = []
        self._ids: dict[str, str] = {}
        for topic, played in log:
            self._add(topic, played)

    def records(self, judge: Judge, own: Workload | None) -> tuple[Scenario, Trial]:
        rows = sorted(self._rows, key=lambda row: row[0])
        starts, ids, lengths, outcomes, reasons, ends = map(list, zip(*rows, strict=True))
        digest = hashlib.sha256(repr((ids, lengths)).encode()).hexdigest()
        base = Scenario(
            name="probes", trace="probes", trace_digest=digest, inputs_digest=digest,
            id=[], class_name=[], length=[], arrival_ns=[],
        )  # fmt: skip
        base = replace(own.scenario, bulk=[]) if own else base
        classes = dict(zip(base.id, base.class_name, strict=True))
        scenario = replace(
            base,
            id=ids,
            class_name=[
                classes.get(i) or length_band(n) for i, n in zip(ids, lengths, strict=True)
            ],
            length=lengths,
            arrival_ns=[start_ns - starts[0] for start_ns in starts],
        )
        trial = callers_trial(outcomes, reasons, [end_ns - starts[0] for end_ns in ends])
        trial.wall_s = (max(ends) - starts[0]) / NS_PER_S
        swaps = hidden_swaps(own.tokenised, range(len(own.tokenised.rows))) if own else 0
        trial.equality = judge.equality(self._mismatches, swaps)
        return scenario, trial

    def _add(self, topic: Topic, played: PlayedCase) -> None:
        case, given, names = played.case, iter(played.case.ids), {}
        faulty = {breach.call for breach in played.breaches}
        for number, (call, reply) in enumerate(zip(played.sent, played.replies, strict=True)):
            closing = number >= len(case.calls)
            if reply.ending == "unsent" or (closing and case.ids and number not in faulty):
                continue
            for place, text in enumerate(call.texts):
                name = next(given, None) or self._name(
                    f"after-{case.name}" if closing else case.name
                )
                names[number, place] = self._ids[text] = name
                length, refusal = self._admitted(text)
                ending = _outcome(played, number, place, refusal, is_fault=number in faulty)
                self._rows.append((reply.start_ns, name, length, *ending, reply.end_ns))
        for breach in played.breaches:
            whole = not played.replies[breach.call].rows
            for (number, place), name in names.items():
                if number == breach.call and (whole or place == breach.text):
                    self._blame(topic, played, breach, name)

    def _name(self, stem: str) -> str:
        self._named[stem] += 1
        return stem if self._named[stem] == 1 else f"{stem}.{self._named[stem]}"

    def _admitted(self, text: str) -> tuple[int, str | None]:
        if self._contract is not None:
            return self._contract.tokens(text).length, self._contract.refusal(text)
        return (len(text.split()) + SPECIAL_TOKENS, None) if is_text(text) else (0, NOT_TEXT)

    def _blame(self, topic: Topic, played: PlayedCase, breach: Breach, name: str) -> None:
        wrong, reply = breach.wrong, played.replies[breach.call]
        owner = None
        if wrong.problem == problems.MISPLACED:
            owner = self._ids.get(wrong.owner or "", "an earlier call")
        self._mismatches.append(Mismatch(name, wrong.problem, wrong.difference, owner))
        first = self._defects.get(wrong.problem) or Defect(
            problem=wrong.problem,
            topic=topic,
            id=name,
            count=0,
            belongs_to=owner,
            max_abs_diff=wrong.difference,
            norms=wrong.norms,
            error=reply.error + reply.place or None,
            waited_s=(reply.end_ns - reply.start_ns) / NS_PER_S if reply.is_lost else None,
        )
        self._defects[wrong.problem] = replace(first, count=first.count + 1)


def _outcome(
    played: PlayedCase, call: int, place: int, refusal: str | None, *, is_fault: bool
) -> tuple[Outcome, str | None]:
    """What fails is a fault, unless it is no text. An error that is no fault is a refusal."""
    reply = played.replies[call]
    if reply.rows:
        row = reply.rows[place]
        return (Outcome.FAILED, row) if isinstance(row, str) else (Outcome.COMPLETED, None)
    if reply.ending == "left":
        return Outcome.CANCELLED, IN_FLIGHT
    if reply.is_lost:
        return Outcome.FAILED, reply.loss
    if reply.ending == "failed" and (is_fault or refusal == NOT_TEXT):
        return Outcome.FAILED, reply.error
    return Outcome.REJECTED, QUEUE_FULL if reply.ending == "busy" else refusal or reply.error
