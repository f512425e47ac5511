"""`verify` for somebody else's batcher: searches each target for a fault, and stores the result."""

import hashlib
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle, islice

from msgspec.structs import replace

from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.rounds import conclude
from harness.measuring.options import Options
from harness.measuring.records.result import Result, Scenario
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS, is_text
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.coverage import Obstacle, Topic, Untested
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
from harness.tools.blackbox.cases import CUTS, TOPICS, Case, CaseGenerator, closed, is_ordinary
from harness.tools.blackbox.checking import GRAVE, Breach, CaseRunner, PlayedCase
from harness.tools.blackbox.judge import Judge, Wrong
from harness.tools.blackbox.record import VERIFICATIONS, Call, Defect, Reach, Verification, rank
from harness.tools.blackbox.references import Contract, SoloReference, input_key
from harness.tools.blackbox.shrink import Shrinker
from harness.tools.blackbox.subjects import (
    IN_FLIGHT,
    Subject,
    Subjects,
    callers_trial,
    calls_of,
    hidden_swaps,
    verified,
)
from harness.tools.blackbox.target import FIRST_TEXT
from harness.traces.trace import Trace

OVERLOAD = (
    "This sends bursts, large calls and texts that have made servers hang. "
    "Use it only on a server that you may overload."
)
_CALL_SIZES = (1, 4, 1, 2, 1, 8)
_CALLS_A_CASE = 128
_LONGEST_GAP_MS = 1000
_BUDGET_S = 30
_TEXTS_A_SECOND = 2000
"""A result has a row for each text, so no search sends more for each second of its budget."""
_OWN_TEXTS_ONLY: tuple[Topic, ...] = ("text_lengths", "unusual_texts", "refused_texts")
_OUTSIDE: tuple[Topic, ...] = ("deadlines", "worker_death", "drain")


def verify_targets(experiment: Experiment, options: Options, trace: Trace | None) -> Summary:
    observer, budget_s = experiment.observer, options.budget_s or _BUDGET_S
    with ExitStack() as stack:
        subjects = verified(options, observer.note, observer.during("starting"), stack)
        if options.urls:
            observer.note(OVERLOAD)
        result = Result(
            kind="verify",
            basis="measured",
            command=experiment.command,
            provenance=subjects.provenance(),
            plan=replace(
                experiment.plan, policies=tuple(s.info for s in subjects.each), budget_s=budget_s
            ),
            scenarios=[],
        )
        own = None if trace is None else stage(subjects.admit(trace), result.plan.conditions)
        for number, subject in enumerate(subjects.each):

            def tick(doing: str, share: float, done: int = number) -> None:
                observer.advance(done + share, len(subjects.each), doing)

            search = Search(subject, subjects.contract, options, budget_s, tick)
            search.run([] if own is None else _own_cases(own, subjects))
            _check_reference(subject)
            search.store(result, number, own)
    return conclude(result, experiment.save)


class Search:
    """Tries cases on one target, until its budget is spent or it finds a grave fault."""

    def __init__(
        self,
        subject: Subject,
        contract: Contract | None,
        options: Options,
        budget_s: float,
        tick: Callable[[str, float], None],
    ) -> None:
        self._subject, self._seed, self._budget_s, self._show = (
            subject,
            options.seed,
            budget_s,
            tick,
        )
        self._doing, self._started_s = "starting", time.monotonic()
        target, edges = subject.target, []
        self._cuts: tuple[int, ...] = CUTS[:1] if options.allow_truncation else CUTS
        # A server outlives a command, and so does its cache.
        draw = random.Random(None if target.traits.is_url else self._seed)
        self._runner = runner = CaseRunner(
            target, subject.alone, subject.judge, subject.timeouts, self._tick, draw
        )
        if contract is not None:
            most, self._cuts = contract.manifest.max_length, ()
            edges = [contract.tokenizer.text_of_length(n, self._seed) for n in (most, most + 1)]
            runner.profile.promised_words = max(most - SPECIAL_TOKENS, 1)
        self._generator = CaseGenerator(
            self._seed, target.traits, runner.profile, budget_s, edges, unusual=not options.trace
        )
        self._defects: dict[str, Defect] = {}
        self._probes = _Ledger(subject.judge, contract, self._defects, target.traits.is_url)
        self._own = _Ledger(subject.judge.apart(), contract, self._defects, target.traits.is_url)
        self._history: list[Case] = []
        self._lone_s: list[float] = []
        self._worst: tuple[PlayedCase, int] | None = None
        """With the number of cases before it."""
        self._reproducer: problems.Reproducer | None = None
        self._reach, self._has_own = Reach(), bool(options.trace)
        self._sent, self._answered = Counter[Topic](), Counter[Topic]()

    def run(self, own: list[Case]) -> None:
        """`own` cases hold the user's texts, and take the place of the unusual ones."""
        runner, first = self._runner, self._subject.first_reply
        if first.vector is None and first.ending != "busy":
            failure = first.error if runner.target.traits.is_url else problems.RAISED
            problem = first.loss if first.is_lost else str(first.rows[0]) if first.rows else failure
            case = Case("lone_calls", (Call((FIRST_TEXT,)),), cold=True)
            self._note(PlayedCase(case, [first], [Breach(Wrong(problem), 0)]))
        else:
            self._prepare_the_reference()
            self._search(own)
        if self._worst is not None:
            self._doing, (found, before) = "shrinking a fault", self._worst
            shrinker = Shrinker(runner, self._generator.text)
            self._reproducer = shrinker.reproducer(found, self._history[:before])

    def _tick(self) -> None:
        self._show(self._doing, min((time.monotonic() - self._started_s) / self._budget_s, 0.99))

    def _prepare_the_reference(self) -> None:
        """Keep it from the target's cache, in which a swap would agree with itself for ever."""
        runner, alone, first = self._runner, self._subject.alone, self._subject.first_reply.vector
        if runner.judge.reference is not alone or first is None:
            return
        if (another := runner.target.another()) is not None:
            alone.target = another
            if (theirs := alone.vector(FIRST_TEXT)) is not None and runner.judge.agree(
                first, theirs
            ):
                alone.is_a_copy = True
                return
            another.close()
            alone.target, alone.lost, alone.errors = runner.target, None, {}
            alone.keep_only(())
        alone.takes_suffix = lambda text: is_ordinary(text) and not text.endswith(" ")
        alone.get_past_a_cache(*Case("lone_calls", closed(())).renewed(runner.draw).texts)

    def _search(self, own: list[Case]) -> None:
        runner, generator = self._runner, self._generator
        loading_s, self._started_s = time.monotonic() - self._started_s, time.monotonic()
        runner.until_s = self._started_s + self._budget_s
        going = self._note(runner.time_lone_calls())
        for case in own:  # A trace is played whole, outside the budget.
            started_s = time.monotonic()
            going = going and self._try(case)
            runner.until_s += time.monotonic() - started_s
        if going and runner.alone.is_a_copy and loading_s < self._budget_s / 6:
            going = self._try(generator.first_callers().renewed(runner.draw))
        cases = generator.cases([t for t in TOPICS if self._obstacle(t) is None], self._cuts)
        while going and (drawn := runner.doubted.pop() if runner.doubted else next(cases, None)):
            started_s, most_texts = time.monotonic(), _TEXTS_A_SECOND * self._budget_s
            if started_s > runner.until_s - self._budget_s / 25 or self._reach.texts > most_texts:
                break
            if started_s + max(call.after_ms for call in drawn.calls) / 1000 < runner.until_s:
                going = self._try(drawn.renewed(runner.draw))
            spent_s = max(time.monotonic() - started_s, len(drawn.texts) / _TEXTS_A_SECOND / 2)
            generator.spent_s[drawn.topic] += spent_s
        self._reach.seconds = time.monotonic() - self._started_s

    def _try(self, case: Case) -> bool:
        self._doing = case.topic.replace("_", " ")
        return self._note(
            self._runner.attempt(case, (self._own if case.ids else self._probes).judge)
        )

    def _note(self, played: PlayedCase) -> bool:
        """Count a case, learn from it, and say whether the search goes on."""
        case, reach, profile = played.case, self._reach, self._runner.profile
        (self._own if case.ids else self._probes).add(played)
        calls = list(zip(case.calls, played.replies, strict=True))
        answered = [call for call, reply in calls if reply.rows]
        good = [
            (len(call.texts), reply.is_error)
            for number, (call, reply) in enumerate(calls[:-1])
            if reply.ending != "left" and number not in played.refused
        ]
        sent, refused = sum(n for n, _ in good), sum(n for n, is_error in good if is_error)
        self._sent[case.topic] += sent
        self._answered[case.topic] += sent - refused
        reach.texts += len(case.texts)
        reach.callers_who_left += sum(reply.ending == "left" for reply in played.replies)
        reach.most_callers = max([reach.most_callers, *Counter(c.step for c in answered).values()])
        reach.most_texts = max([reach.most_texts, *(len(call.texts) for call in answered)])
        words = (text.count(" ") + 1 for call in answered for text in call.texts)
        reach.most_words = max([reach.most_words, *words])
        if not played.breaches:
            reach.good_texts += sent
            reach.turned_away += refused
        if all(case.tag in text for text in case.texts) or not profile.cached:
            profile.note_speed(answered, played.seconds)
        if played.replies[-1].rows:  # A busy machine or a backlog only ever adds to a time.
            self._lone_s = [*self._lone_s[-15:], played.replies[-1].seconds]
            if len(self._lone_s) > 4:
                profile.latency_s = max(sorted(self._lone_s)[len(self._lone_s) // 4], 0.001)
        if refused > sent / 3:
            profile.room[case.topic] = max(sent * 2 // 3, 4)
        elif not refused and sent > profile.room.get(case.topic, sent):
            profile.room[case.topic] = sent
        worst = rank(played.breaches[0].problem) if played.breaches else None
        if worst is not None and (
            not self._worst or worst < rank(self._worst[0].breaches[0].problem)
        ):
            self._worst = played, len(self._history)
        self._history += [] if case.ids else [case]
        return worst is None or worst > GRAVE

    def _obstacle(self, topic: Topic) -> Obstacle | None:
        traits = self._runner.target.traits
        if topic == "cancellation" and traits.kind == "plain":
            return "cannot_leave"
        if topic == "call_sizes" and traits.one_text:
            return "one_text_a_call"
        if topic == "reused_buffers" and traits.is_url:
            return "outside"
        return "own_texts" if topic in _OWN_TEXTS_ONLY and self._has_own else None

    def _gap(self, topic: Topic) -> Obstacle | None:
        """Say why a topic has not passed: it needs answers to most of its good texts."""
        if obstacle := self._obstacle(topic):
            return obstacle
        if self._worst and rank(self._worst[0].breaches[0].problem) <= GRAVE:
            return None if topic == self._worst[0].case.topic else "stopped"
        if sent := self._sent[topic]:
            return "turned_away" if self._answered[topic] < sent / 2 else None
        tried = self._sent["unusual_texts"] and not self._runner.profile.refused
        return "nothing_refused" if topic == "refused_texts" and tried else "out_of_time"

    def store(self, result: Result, policy: int, own: Workload | None) -> None:
        """Add its trials: one of the user's texts, and one of the made-up ones."""
        runner, reach = self._runner, self._reach
        for ledger, workload in ((self._own, own), (self._probes, None)):
            if ledger.cases:
                scenario, trial = ledger.records(workload)
                trial.scenario, trial.policy = len(result.scenarios), policy
                result.scenarios.append(replace(scenario, policies=[policy]))
                result.trials.append(trial)
        topics: list[Topic] = ["own_texts", *TOPICS] if own else [*TOPICS]
        gaps = {topic: self._gap(topic) for topic in topics}
        untested = [Untested(topic, why) for topic, why in gaps.items() if why]
        if "call_sizes" in runner.profile.room and not gaps["call_sizes"]:
            untested.append(Untested("call_sizes", "large_calls_refused", reach.most_texts))
        if runner.trusts_its_cache:
            untested.append(Untested("cached_vectors", "own_reference"))
        if runner.judge.reference is runner.alone:
            untested.append(Untested("right_model", "own_reference"))
        untested += [Untested(topic, "outside") for topic in _OUTSIDE]
        result.parts.setdefault(VERIFICATIONS.key, []).append(
            Verification(
                policy=policy,
                seed=self._seed,
                latency_ms=runner.profile.latency_s * 1000 if self._lone_s else None,
                cases=self._own.cases + self._probes.cases,
                calls=self._own.calls + self._probes.calls,
                tested=[topic for topic, why in gaps.items() if not why],
                not_tested=[*untested, Untested("task_quality", "no_labels")],
                defects=sorted(self._defects.values(), key=lambda defect: rank(defect.problem)),
                reproducer=self._reproducer,
                accepted_rounding=runner.judge.accepted_rounding or None,
                cuts_below_words=runner.cuts_below_words,
                reach=reach,
            )
        )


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
        cases.append(Case("own_texts", closed(calls), ids=ids))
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


class _Ledger:
    """Gives each text that was sent an ID, and keeps its length and outcome in place of it."""

    def __init__(
        self, judge: Judge, contract: Contract | None, defects: dict[str, Defect], is_url: bool
    ) -> None:
        self.judge, self._contract, self._defects, self._is_url = judge, contract, defects, is_url
        self.cases = self.calls = 0
        self._named: Counter[str] = Counter()
        self._rows: list[tuple[int, str, int, Outcome, str | None, int]] = []
        self._mismatches: list[Mismatch] = []
        self._ids: dict[str, str] = {}

    def records(self, own: Workload | None) -> tuple[Scenario, Trial]:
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
        trial.equality = self.judge.equality(self._mismatches, swaps)
        return scenario, trial

    def add(self, played: PlayedCase) -> None:
        case, given, names = played.case, iter(played.case.ids), dict[int, list[str]]()
        faulty, stem = {each.call for each in played.breaches}, case.topic.replace("_", "-")
        self.cases += 1
        for number, (call, reply) in enumerate(zip(case.calls, played.replies, strict=True)):
            closing = case.ids and 0 < number == len(case.calls) - 1
            if reply.ending == "unsent" or (closing and number not in faulty):
                continue
            self.calls += 1
            names[number] = [next(given, None) or self._name(stem) for _ in call.texts]
            for place, (text, name) in enumerate(zip(call.texts, names[number], strict=True)):
                self._ids[input_key(text, call.function)] = name
                length, refusal = self._admitted(text)
                ending = _outcome(played, number, place, refusal, is_fault=number in faulty)
                self._rows.append((reply.start_ns, name, length, *ending, reply.end_ns))
        for breach in played.breaches:
            own = names[breach.call] or ["empty-call"]
            for name in [own[breach.text]] if played.replies[breach.call].rows else own:
                self._blame(played, breach, name)

    def _name(self, stem: str) -> str:
        self._named[stem] += 1
        return stem if self._named[stem] == 1 else f"{stem}.{self._named[stem]}"

    def _admitted(self, text: str) -> tuple[int, str | None]:
        if self._contract is not None:
            return self._contract.tokens(text).length, self._contract.refusal(text)
        return (len(text.split()) + SPECIAL_TOKENS, None) if is_text(text) else (0, NOT_TEXT)

    def _blame(self, played: PlayedCase, breach: Breach, name: str) -> None:
        wrong, reply = breach.wrong, played.replies[breach.call]
        owner = None
        if wrong.problem == problems.MISPLACED:
            owner = self._ids.get(wrong.owner or "", "an earlier call")
        self._mismatches.append(Mismatch(name, wrong.problem, wrong.difference, owner))
        excusable = reply.ending == "failed" and not (self._is_url or played.refused)
        first = self._defects.get(wrong.problem) or Defect(
            problem=wrong.problem,
            topic=played.case.topic,
            id=name,
            count=0,
            belongs_to=owner,
            max_abs_diff=wrong.difference,
            norms=wrong.norms,
            error=reply.error + reply.place or None,
            waited_s=reply.seconds if reply.is_lost else None,
            refusal=reply.error if excusable else None,
        )
        self._defects[wrong.problem] = replace(first, count=first.count + 1)


def _outcome(
    played: PlayedCase, call: int, place: int, refusal: str | None, *, is_fault: bool
) -> tuple[Outcome, str | None]:
    """An error that is no fault is a refusal."""
    reply = played.replies[call]
    if reply.rows:
        row = reply.rows[place]
        unusable = Outcome.FAILED if is_fault else Outcome.REJECTED
        return (unusable, row) if isinstance(row, str) else (Outcome.COMPLETED, None)
    if reply.ending == "left":
        return Outcome.CANCELLED, IN_FLIGHT
    if reply.is_lost:
        return Outcome.FAILED, reply.loss
    if reply.ending == "failed" and is_fault:
        return Outcome.FAILED, reply.error
    return Outcome.REJECTED, QUEUE_FULL if reply.ending == "busy" else refusal or reply.error
