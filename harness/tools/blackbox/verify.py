"""`verify` for somebody else's batcher: searches each target for a fault, and stores the result."""

import hashlib
import math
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
from harness.measuring.trials.fresh_texts import SPECIAL_TOKENS
from harness.measuring.trials.workload import Workload, stage
from harness.measuring.verdict.coverage import Obstacle, Topic, Untested
from harness.measuring.verdict.summary import Summary
from harness.scheduling.request import NS_PER_MS, NS_PER_S, QUEUE_FULL, Outcome, length_band
from harness.scheduling.trial import Mismatch, Trial
from harness.system.errors import InputError
from harness.tools.blackbox import record
from harness.tools.blackbox.cases import CUTS, TOPICS, Case, CaseGenerator, closed
from harness.tools.blackbox.checking import GRAVE, CaseRunner, PlayedCase
from harness.tools.blackbox.judge import Breach, Judge, SoloReference
from harness.tools.blackbox.record import Call, Defect, Reach, Reproducer, Verification, rank
from harness.tools.blackbox.shrink import Shrinker
from harness.tools.blackbox.subjects import Subject, Subjects, callers_trial, calls_of, verified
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
        policies = tuple(subject.info for subject in subjects.each)
        plan = replace(experiment.plan, policies=policies, budget_s=budget_s)
        result = Result(
            kind="verify",
            basis="measured",
            command=experiment.command,
            provenance=subjects.provenance(),
            plan=plan,
            scenarios=[],
        )
        own = None if trace is None else stage(subjects.admit(trace), plan.conditions)
        for number, subject in enumerate(subjects.each):

            def tick(doing: str, share: float, done: int = number) -> None:
                observer.advance(done + share, len(subjects.each), doing)

            search = Search(subject, subjects, own, options, tick)
            search.run()
            _check_reference(subject.judge)
            search.store(result, number)
    return conclude(result, experiment.save)


class Search:
    """Tries cases on one target, until its budget is spent or it finds a grave fault."""

    def __init__(
        self,
        subject: Subject,
        subjects: Subjects,
        own: Workload | None,
        options: Options,
        show: Callable[[str, float], None],
    ) -> None:
        """`own` has the user's texts, which take the place of the unusual ones."""
        self._first, self._seed = subject.first_reply, options.seed
        self._budget_s, self._show = options.budget_s or _BUDGET_S, show
        self._doing, self._started_s = "starting", time.monotonic()
        target, edges = subject.target, []
        traits, target.tick = target.traits, self._tick
        # A server outlives a command, and so does its cache.
        draw = random.Random(None if traits.is_url else self._seed)
        self._runner = runner = CaseRunner(target, subject.judge, draw)
        self._cuts: tuple[int, ...] = CUTS[:1] if options.allow_truncation else CUTS
        if (contract := subjects.contract) is not None:
            most, self._cuts = contract.manifest.max_length, ()
            edges = [contract.tokenizer.text_of_length(n, self._seed) for n in (most, most + 1)]
            runner.profile.promised_words = max(most - SPECIAL_TOKENS, 1)
        self._obstacles: dict[Topic, Obstacle | None] = {
            "cancellation": "cannot_leave" if traits.kind == "plain" else None,
            "call_sizes": "one_text_a_call" if traits.one_text else None,
            "reused_buffers": "outside" if traits.is_url else None,
            **{topic: "own_texts" for topic in _OWN_TEXTS_ONLY if own},
        }
        self._topics = [topic for topic in TOPICS if not self._obstacles.get(topic)]
        self._generator = CaseGenerator(
            self._seed, traits, runner.profile, self._budget_s, edges, unusual=own is None
        )
        self._own_cases = _own_cases(own, subjects) if own else []
        self._defects: dict[str, Defect] = {}
        self._probes = _Ledger(subject.judge, subjects, None)
        self._own = _Ledger(subject.judge.apart(), subjects, own)
        self._history: list[Case] = []
        self._worst: PlayedCase | None = None
        self._before_worst: list[Case] = []
        self._reproducer: Reproducer | None = None
        self._reach, self._sent, self._answered = Reach(), Counter[Topic](), Counter[Topic]()

    def run(self) -> None:
        runner, first = self._runner, self._first
        if first.vector is None and first.ending != "busy":
            case = Case("lone_calls", (Call((FIRST_TEXT,)),), cold=True)
            self._note(PlayedCase(case, [first], [Breach(runner.problem_of(first))]))
        else:
            if runner.judge.reference is runner.alone and first.vector is not None:
                runner.avoid_its_cache(first.vector)
            self._search()
        if self._worst is not None:
            self._doing, shrinker = "shrinking a fault", Shrinker(runner, self._generator.text)
            self._reproducer = shrinker.reproducer(self._worst, self._before_worst)

    def _tick(self) -> None:
        self._show(self._doing, min((time.monotonic() - self._started_s) / self._budget_s, 0.99))

    def _search(self) -> None:
        runner, generator = self._runner, self._generator
        loading_s, self._started_s = time.monotonic() - self._started_s, time.monotonic()
        runner.until_s = self._started_s + self._budget_s
        going = self._note(runner.time_lone_calls())
        for case in self._own_cases:  # A trace is played whole, outside the budget.
            started_s = time.monotonic()
            going = going and self._try(case)
            runner.until_s += time.monotonic() - started_s
        if going and runner.has_a_copy and loading_s < self._budget_s / 6:
            going = self._try(generator.first_callers().renewed(runner.draw))
        cases = generator.cases(self._topics, self._cuts)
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
        self._doing, ledger = case.topic.replace("_", " "), self._own if case.ids else self._probes
        return self._note(self._runner.attempt(case, ledger.judge))

    def _note(self, played: PlayedCase) -> bool:
        """Count a case, learn from it, and say whether the search goes on."""
        case, reach, profile = played.case, self._reach, self._runner.profile
        for breach, mismatch in (self._own if case.ids else self._probes).add(played):
            self._blame(played, breach, mismatch)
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
        if played.replies[-1].rows:
            profile.note_latency(played.replies[-1].seconds)
        if refused > sent / 3:
            profile.room[case.topic] = max(sent * 2 // 3, 4)
        elif not refused and sent > profile.room.get(case.topic, sent):
            profile.room[case.topic] = sent
        if played.rank < (self._worst.rank if self._worst else math.inf):
            self._worst, self._before_worst = played, list(self._history)
        self._history += [] if case.ids else [case]
        return played.rank > GRAVE

    def _blame(self, played: PlayedCase, breach: Breach, mismatch: Mismatch) -> None:
        reply, is_url = played.replies[breach.call], self._runner.target.traits.is_url
        excusable = reply.ending == "failed" and not (is_url or played.refused)
        first = self._defects.get(breach.problem) or Defect(
            problem=breach.problem,
            topic=played.case.topic,
            id=mismatch.id,
            count=0,
            belongs_to=mismatch.belongs_to,
            max_abs_diff=breach.difference,
            norms=breach.norms,
            error=reply.error + reply.place if reply.is_error else None,
            waited_s=reply.seconds if reply.ending == "lost" else None,
            refusal=reply.error if excusable else None,
        )
        self._defects[breach.problem] = replace(first, count=first.count + 1)

    def _gap(self, topic: Topic) -> Obstacle | None:
        """Say why a topic has not passed: it needs answers to most of its good texts."""
        if obstacle := self._obstacles.get(topic):
            return obstacle
        if self._worst and self._worst.rank <= GRAVE:
            return None if topic == self._worst.case.topic else "stopped"
        if sent := self._sent[topic]:
            return "turned_away" if self._answered[topic] < sent / 2 else None
        tried = self._sent["unusual_texts"] and not self._runner.profile.refused
        return "nothing_refused" if topic == "refused_texts" and tried else "out_of_time"

    def store(self, result: Result, policy: int) -> None:
        """Add its trials: one of the user's texts, and one of the made-up ones."""
        runner, reach = self._runner, self._reach
        for ledger in (self._own, self._probes):
            if ledger.cases:
                scenario, trial = ledger.records()
                trial.scenario, trial.policy = len(result.scenarios), policy
                result.scenarios.append(replace(scenario, policies=[policy]))
                result.trials.append(trial)
        topics: list[Topic] = ["own_texts", *TOPICS] if self._own_cases else [*TOPICS]
        gaps = {topic: self._gap(topic) for topic in topics}
        untested = [Untested(topic, why) for topic, why in gaps.items() if why]
        if "call_sizes" in runner.profile.room and not gaps["call_sizes"]:
            untested.append(Untested("call_sizes", "large_calls_refused", reach.most_texts))
        if runner.trusts_its_cache:
            untested.append(Untested("cached_vectors", "own_reference"))
        if runner.judge.reference is runner.alone:
            untested.append(Untested("right_model", "own_reference"))
        untested += [Untested(topic, "outside") for topic in _OUTSIDE]
        result.parts.setdefault(record.VERIFICATIONS.key, []).append(
            Verification(
                policy=policy,
                seed=self._seed,
                latency_ms=runner.profile.latency_s * 1000 if runner.profile.lone_s else None,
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


def _check_reference(judge: Judge) -> None:
    reference = judge.reference
    if isinstance(reference, SoloReference) and reference is not judge.alone and reference.lost:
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

    def __init__(self, judge: Judge, subjects: Subjects, own: Workload | None) -> None:
        self.judge, self._subjects, self._own = judge, subjects, own
        self.cases = self.calls = 0
        self._named: Counter[str] = Counter()
        self._rows: list[tuple[int, str, int, Outcome, str | None, int]] = []
        self._mismatches: list[Mismatch] = []
        self._ids: dict[str, str] = {}

    def records(self) -> tuple[Scenario, Trial]:
        own, rows = self._own, sorted(self._rows, key=lambda row: row[0])
        starts, ids, lengths, outcomes, reasons, ends = map(list, zip(*rows, strict=True))
        digest = hashlib.sha256(repr((ids, lengths)).encode()).hexdigest()
        base = Scenario(
            name="probes", trace="probes", trace_digest=digest, inputs_digest=digest,
            id=[], class_name=[], length=[], arrival_ns=[],
        )  # fmt: skip
        base = replace(own.scenario, bulk=[]) if own else base
        classes = dict(zip(base.id, base.class_name, strict=True))
        names = [classes.get(i) or length_band(n) for i, n in zip(ids, lengths, strict=True)]
        arrival_ns = [start_ns - starts[0] for start_ns in starts]
        scenario = replace(base, id=ids, class_name=names, length=lengths, arrival_ns=arrival_ns)
        trial = callers_trial(outcomes, reasons, [end_ns - starts[0] for end_ns in ends])
        trial.wall_s = (max(ends) - starts[0]) / NS_PER_S
        trial.equality = self.judge.equality(self._mismatches, own.tokenised.rows if own else ())
        return scenario, trial

    def add(self, played: PlayedCase) -> list[tuple[Breach, Mismatch]]:
        """Enter a case, and return each text that went wrong in it."""
        case, given, names = played.case, iter(played.case.ids), dict[int, list[str]]()
        faulty, stem = {each.call for each in played.breaches}, case.topic.replace("_", "-")
        self.cases += 1
        for number, (call, reply) in enumerate(zip(case.calls, played.replies, strict=True)):
            closing = case.ids and 0 < number == len(case.calls) - 1
            if reply.ending == "unsent" or (closing and number not in faulty):
                continue
            self.calls += 1
            names[number] = [next(given, None) or self._name(stem) for _ in call.texts]
            self._ids |= zip(call.keys, names[number], strict=True)
            for place, (text, name) in enumerate(zip(call.texts, names[number], strict=True)):
                length, refusal = self._subjects.admitted(text)
                outcome, reason = reply.outcome(place)
                if outcome is Outcome.FAILED and number not in faulty:  # It is then a refusal.
                    outcome = Outcome.REJECTED
                if outcome is Outcome.REJECTED and reply.is_error:
                    reason = QUEUE_FULL if reply.ending == "busy" else refusal or reason
                self._rows.append((reply.start_ns, name, length, outcome, reason, reply.end_ns))
        blamed = []
        for breach in played.breaches:
            own, owner = names[breach.call] or ["empty-call"], None
            if breach.problem == record.MISPLACED:
                owner = self._ids.get(breach.owner or "", "an earlier call")
            for name in [own[breach.text]] if played.replies[breach.call].rows else own:
                blamed.append((breach, Mismatch(name, breach.problem, breach.difference, owner)))
        self._mismatches += [mismatch for _, mismatch in blamed]
        return blamed

    def _name(self, stem: str) -> str:
        self._named[stem] += 1
        return stem if self._named[stem] == 1 else f"{stem}.{self._named[stem]}"
