"""What was found in a batcher: its faults, what set them off, and the smallest case."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from harness.measuring.display.document import with_specs
from harness.measuring.display.vectors import explain_vectors
from harness.measuring.metrics.equality import (
    OVERLONG_ACCEPTED,
    ROUNDING,
    SCALE,
    TRUNCATED,
    excuse,
    excuses,
)
from harness.measuring.metrics.runs import equalities
from harness.measuring.records.result import Result
from harness.measuring.verdict.coverage import Coverage
from harness.measuring.verdict.summary import Advice, Summary, Tool
from harness.report.page import Block, Fields, Grid, Place, Section, Sentence, warn
from harness.report.text import joined
from harness.system.messages import counted
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.record import (
    VERIFICATIONS,
    Call,
    Defect,
    Reproducer,
    Trigger,
    Verification,
    rank,
)

_MEANINGS = {
    problems.CHANGED: "a vector changed after it was returned",
    problems.MISPLACED: "a caller holds the vector of another text",
    problems.TIMEOUT: "a call that was not cancelled got no answer",
    problems.DIED: "a call ended the whole process",
    problems.STOPPED: "it went on refusing ordinary calls when it had nothing else to do",
    problems.RAISED: "a call of good texts raised",
    problems.FOR_A_NEIGHBOUR: "a call of good texts failed because of another caller",
    problems.NO_ANSWER_ALONE: "a text that is answered in company gets no vector alone",
    problems.DEPENDS_ON_BATCH: "a text gets another vector than it does alone",
    problems.DIFFERENT: "a vector is not the reference's, even alone",
    TRUNCATED: "the end of a long text is cut off",
    OVERLONG_ACCEPTED: "a text that the manifest refuses got a vector",
    SCALE: "the vectors differ from the reference's in length alone",
    ROUNDING: "a vector is beyond the tolerance, but only slightly",
    "missing_result": "a call got fewer vectors than it had texts",
    "extra_result": "a call got more vectors than it had texts",
}
_TRIGGERS: dict[Trigger, str] = {
    "leaving": "a caller who leaves",
    "refused_text": "a text that is refused",
    "silence": "a silence before the call",
    "unusual_text": "an empty, long or unusual text",
    "repeated_text": "a repeated text",
    "similar_texts": "texts that are nearly the same",
    "company": "callers who come at the same time",
    "large_call": "a large call",
    "several_texts": "a call of several texts",
    "other_call": "one call after another",
    "lone_call": "a lone call",
}
_TEXTS_SHOWN, _CALLS_SHOWN, _CHARACTERS_SHOWN = 3, 8, 40


def meaning(found: Defect) -> str:
    """What went wrong, with its name in `--json` after it."""
    failed = found.problem.startswith("http_") or found.error is not None
    told = _MEANINGS.get(
        found.problem, "a call failed" if failed else "a text got no usable vector"
    )
    if found.waited_s is not None and found.problem == problems.TIMEOUT:
        told += f" in {found.waited_s:.1f} s"
    if found.norms is not None:
        told += f", {found.norms[0]:.3g} against {found.norms[1]:.3g}"
    return f"{told} ({found.problem.replace('_', ' ')})"


def describe_defect(found: Defect) -> str:
    told = meaning(found)
    told = f"{told[0].upper()}{told[1:]}: {counted(found.count, 'text')}, first in `{found.id}`"
    if found.max_abs_diff is not None and found.problem not in (problems.MISPLACED, SCALE):
        told += f", by {found.max_abs_diff:.2g}"
    if found.error is not None and found.error != found.problem:
        told += f", with {found.error}"
    return f"{told}."


def _happened(case: Reproducer) -> str:
    def named(call: int, text: int) -> str:
        several = len(case.calls[call].texts) > 1
        return f"text {text + 1} of caller {call + 1}" if several else f"caller {call + 1}"

    victim, caller = named(*case.victim), f"Caller {case.victim[0] + 1}"
    victim = victim[0].upper() + victim[1:]
    if case.owner is not None:
        same = "the vector of" if case.problem == problems.MISPLACED else "the same vector as"
        return f"{victim} got {same} {named(*case.owner)}."
    others = [f"caller {call + 1}" for call in case.refused if call != case.victim[0]]
    error = f"the error of {others[0]}" if others else "an error"
    return {
        problems.CHANGED: f"The vector of {named(*case.victim)} changed after it was returned.",
        problems.MISPLACED: f"{victim} got the vector of a text from an earlier call.",
        problems.TIMEOUT: f"{caller} got no answer.",
        problems.DIED: "The process ended.",
        problems.STOPPED: f"{caller} was refused, as was every call after it.",
        problems.RAISED: f"{caller} got an error.",
        problems.FOR_A_NEIGHBOUR: f"{caller} got {error}.",
    }.get(case.problem, f"{victim} did not get its vector ({case.problem.replace('_', ' ')}).")


def cause(case: Reproducer) -> str:
    return _TRIGGERS[case.trigger]


def case_in_words(case: Reproducer, found: Verification) -> str:
    return f"{_happened(case)} {_trigger(case, found)} {_how_often(case)}"


def _trigger(case: Reproducer, found: Verification) -> str:
    left = [call.leaves_ms for call in case.calls if call.leaves_ms is not None]
    moment = ""
    if len(left) == 1 and found.latency_ms:
        moment = f" after {left[0]:g} ms, where a lone call takes {found.latency_ms:.1f}"
    return f"It is set off by {cause(case)}{moment}."


def _how_often(case: Reproducer) -> str:
    if not case.tries:
        return "It left the target broken, so it was not tried again. Restart that for the script."
    return f"It showed again in {case.repeats} of {counted(case.tries, 'repeat')}."


def _allowances(found: Verification) -> Iterator[str]:
    if found.cuts_below_words is not None:
        yield f"It does not read a text of {found.cuts_below_words:,} words to its end."
    if found.accepted_rounding is not None:
        yield (
            f"Differences of up to {found.accepted_rounding:.2g} passed as rounding. "
            "To allow less, give --tolerance."
        )


def topics(summary: Summary) -> Iterator[Block]:
    for found in _found(summary.result):
        pace = f", timed from a lone call's {found.latency_ms:,.1f} ms" if found.latency_ms else ""
        sent = f"{counted(found.calls, 'call')} in {counted(found.cases, 'case')}"
        yield Sentence(
            f"{summary.labels[found.policy]} got {sent}{pace}. Seed {found.seed}.", "note"
        )
    yield from _coverage(summary.result).blocks()


def faults(summary: Summary) -> Iterator[Block]:
    for found in _found(summary.result):
        label = summary.labels[found.policy]
        if found.defects:
            yield Sentence(f"Faults of {label}, the worst first", "heading")
        for number, defect in enumerate(found.defects, 1):
            yield Sentence(f"{number}. {describe_defect(defect)}", "failure")
        if found.reproducer is not None:
            yield from _smallest_case(found.reproducer, found)
        yield from map(warn, _allowances(found))


def scripts(summary: Summary) -> Iterator[Block]:
    for found in _found(summary.result):
        if found.reproducer is not None:
            yield Sentence(
                f"A script that shows the fault of {summary.labels[found.policy]}", "heading"
            )
            yield Sentence(found.reproducer.script, "listing")


def _smallest_case(case: Reproducer, found: Verification) -> Iterator[Block]:
    told = {case.victim[0], *(case.owner or ())[:1]}
    shown = [n for n in range(len(case.calls)) if n in told or n < _CALLS_SHOWN - len(told)]
    rows = [[str(n + 1), _when(case.calls, n), _texts(case.calls[n].texts)] for n in shown]
    size = counted(len(case.calls), "call")
    if case.shrunk_from > len(case.calls):
        size += f", shrunk from {case.shrunk_from}"
    if len(shown) < len(case.calls):
        size += f"; {len(shown)} are shown"
    yield Grid(f"The smallest case ({size})", ("caller", "when", "texts"), rows, left=3)
    yield Sentence(case_in_words(case, found))


def _when(calls: Sequence[Call], number: int) -> str:
    call = calls[number]
    told = f"at {call.after_ms:g} ms"
    if call.step:
        last = max(n for n, other in enumerate(calls) if other.step < call.step) + 1
        told = f"{call.after_ms:g} ms after {last}" if call.after_ms else f"after {last}"
    return told if call.leaves_ms is None else f"{told}, leaves {call.leaves_ms:g} ms later"


def _texts(texts: Sequence[str]) -> str:
    if len(texts) > _TEXTS_SHOWN:
        return f"{len(texts):,} texts"
    return ", ".join(map(_text, texts))


def _text(text: str) -> str:
    if len(text) <= _CHARACTERS_SHOWN:
        return repr(text)
    half = _CHARACTERS_SHOWN // 3
    return f"{f'{text[:half]}…{text[-half:]}'!r} ({len(text.split()):,} words)"


def worst_verification(result: Result) -> Verification | None:
    faulty = [found for found in _found(result) if found.defects]
    return min(faulty, key=lambda found: rank(found.defects[0].problem), default=None)


def _found(result: Result) -> list[Verification]:
    return VERIFICATIONS.of(result) or []


def _coverage(result: Result) -> Coverage:
    first, *others = _found(result)
    untested = {gap.topic: gap for found in _found(result) for gap in found.not_tested}
    tested = [topic for topic in first.tested if all(topic in other.tested for other in others)]
    return Coverage(tested, list(untested.values()))


def _next_steps(summary: Summary) -> list[Advice]:
    """For each target's worst fault, and for those that a flag or a manifest can settle."""
    steps = []
    for found in _found(summary.result):
        each, case = summary.contenders[found.policy], found.reproducer
        ways = {way.problem: excuse(way) for own in equalities(each.runs) for way in excuses(own)}
        if ROUNDING in ways:
            ways[problems.DEPENDS_ON_BATCH] = ways[ROUNDING]
        for fault in found.defects:
            step = partial(Advice, each.label, meaning(fault))
            if fault.problem in ways:
                steps.append(step("it may be doing this on purpose", ways[fault.problem]))
            elif fault is not found.defects[0]:
                continue
            elif fault.problem == problems.DIFFERENT:
                change = "check that the reference has its model, pooling and prompt"
                steps.append(step("its answers are not those of the reference", change))
            elif case is None:
                change = "look at those requests of the trace, since made-up texts do not show it"
                steps.append(step("it needs your texts", change))
            else:
                change = "run the reproducer, mend the batcher until that passes, and verify again"
                steps.append(step(f"it is set off by {cause(case)}", change))
    return list({(step.policy, step.change): step for step in steps[::-1]}.values())[::-1]


def _explain(summary: Summary) -> Fields:
    told = explain_vectors(summary)
    if worst := worst_verification(summary.result):
        fault, case = worst.defects[0], worst.reproducer
        names = joined([each.label for each in summary.contenders if each.failures])
        why = f"Verification failed for {names}: {meaning(fault)}, first seen in {fault.id}."
        if case and fault.problem != problems.DIFFERENT:
            why += f" That fault is set off by {cause(case)}."
        return told._replace(why=why)
    return told


def _document(summary: Summary) -> dict[str, Any]:
    result = summary.result
    keys = _coverage(result).document() | {"verifications": with_specs(_found(result), result.plan)}
    if (worst := worst_verification(result)) and (case := worst.reproducer):
        keys["reproducer"] = msgspec.to_builtins(case) | {"sentence": case_in_words(case, worst)}
    return keys


def _script(result: Result) -> str | None:
    worst = worst_verification(result)
    return worst.reproducer.script if worst and worst.reproducer else None


TOOL = Tool(
    parts=[VERIFICATIONS],
    compares=False,
    explain=_explain,
    next_steps=_next_steps,
    sections=[
        Section(topics, Place.TERMINAL | Place.SUMMARY),
        Section(faults, Place.TERMINAL | Place.VERDICT),
        Section(scripts, Place.FIGURES),
    ],
    document=_document,
    reproducer=_script,
)
