"""What was found in a batcher: its faults, what set them off, and the smallest case."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from harness.measuring.display import vectors
from harness.measuring.display.document import with_specs
from harness.measuring.metrics.equality import excuses
from harness.measuring.metrics.runs import equalities
from harness.measuring.records.result import Result
from harness.measuring.records.store import REPRODUCER
from harness.measuring.verdict.coverage import Coverage, listed
from harness.measuring.verdict.ranking import Answer, Assessment
from harness.measuring.verdict.summary import Advice, Summary, Tool
from harness.report.chart import FAILURE, MUTED, PADDING, Chart, Key, Look, Panel
from harness.report.page import Block, Fields, Gallery, Grid, Place, Section, Sentence, warn
from harness.report.plot import axis, frame
from harness.report.text import joined
from harness.system.messages import counted
from harness.tools.blackbox import record as problems
from harness.tools.blackbox.record import Call, Defect, Reproducer, Verification, rank

_CACHE = " A cache is the likely cause: check what its key is made of."
_MOST_DRAWN = 40
_MISSED = ("turned_away", "out_of_time", "cannot_leave", "own_reference", "nothing_refused")
_TEXTS_SHOWN, _CALLS_SHOWN, _CHARACTERS_SHOWN = 3, 8, 40


def _meaning(found: Defect) -> str:
    """What went wrong, with its name in `--json` after it."""
    told = problems.meaning(found.problem, failed=found.error is not None)
    if found.waited_s is not None and found.problem == problems.TIMEOUT:
        told += f" in {found.waited_s:.1f} s"
    if found.norms is not None:
        told += f", {found.norms[0]:.3g} against {found.norms[1]:.3g}"
    return f"{told} ({found.problem.replace('_', ' ')})"


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _defect(found: Defect) -> str:
    told = f"{_meaning(found)}: {counted(found.count, 'text')}, first in `{found.id}`"
    if found.max_abs_diff is not None and found.problem not in (problems.MISPLACED, problems.SCALE):
        told += f", by {found.max_abs_diff:.2g}"
    if found.error is not None and found.error != found.problem:
        told += f", with {found.error}"
    return _sentence(told)


def _happened(case: Reproducer) -> str:
    def named(call: int, text: int) -> str:
        several = len(case.calls[call].texts) > 1
        return f"text {text + 1} of caller {call + 1}" if several else f"caller {call + 1}"

    if case.owner is None:
        return f"It shows at {named(*case.victim)}: {problems.meaning(case.problem)}."
    same = "the vector of" if case.problem == problems.MISPLACED else "the same vector as"
    return _sentence(f"{named(*case.victim)} got {same} {named(*case.owner)}")


def _cause(case: Reproducer) -> str:
    return f"set off by {problems.TRIGGERS.get(case.trigger, case.trigger)}"


def _cache_hint(case: Reproducer) -> str:
    """Blame a cache if a text got the vector that a like one had got, in a call that had ended."""
    like = ("repeated_text", "similar_texts", "other_function", "several_texts", "unusual_text")
    later = case.owner and case.calls[case.owner[0]].step < case.calls[case.victim[0]].step
    return _CACHE if later and case.problem == problems.MISPLACED and case.trigger in like else ""


def _case_in_words(case: Reproducer) -> str:
    return f"{_happened(case)} It is {_cause(case)}.{_cache_hint(case)} {_how_often(case)}"


def _how_often(case: Reproducer) -> str:
    if not case.tries:
        return "It left the target broken, so it was not tried again. Restart that for the script."
    ran = {
        True: " The reproducer script was run, and showed it.",
        False: " The reproducer script did not show it in one run, so the fault may be rare.",
    }
    told = f"It showed again in {case.repeats} of {counted(case.tries, 'repeat')}."
    return told if case.script_fails is None else told + ran[case.script_fails]


def faults(summary: Summary) -> Iterator[Block]:
    for found in _found(summary.result):
        if found.defects:
            yield Sentence(f"Faults of {summary.labels[found.policy]}, the worst first", "heading")
        for number, defect in enumerate(found.defects, 1):
            yield Sentence(f"{number}. {_defect(defect)}", "failure")
        if found.reproducer is not None:
            yield _smallest_case(found.reproducer)
            yield Sentence(_case_in_words(found.reproducer))
        if found.cuts_below_words is not None:
            yield warn(f"It does not read a text of {found.cuts_below_words:,} words to its end.")
        if found.accepted_rounding is not None:
            yield warn(
                f"Differences of up to {found.accepted_rounding:.2g} passed as rounding. "
                "To allow less, give --tolerance."
            )


def scripts(summary: Summary) -> Iterator[Block]:
    for found in _found(summary.result):
        if found.reproducer is not None:
            label = summary.labels[found.policy]
            yield Sentence(f"A script that shows the fault of {label}", "heading")
            if path := _script_path(summary, found):
                yield Sentence(f"It is stored as {path}.")
            yield Sentence(found.reproducer.script, "listing")


def _smallest_case(case: Reproducer) -> Grid:
    told = {case.victim[0], *(case.owner or ())[:1]}
    shown = [n for n in range(len(case.calls)) if n in told or n < _CALLS_SHOWN - len(told)]
    rows = [[str(n + 1), _when(case.calls, n), _texts(case.calls[n].texts)] for n in shown]
    size = counted(len(case.calls), "call")
    if case.shrunk_from > len(case.calls):
        size += f", shrunk from {case.shrunk_from}"
    if len(shown) < len(case.calls):
        size += f"; {len(shown)} are shown"
    return Grid(f"The smallest case ({size})", ("caller", "when", "texts"), rows, left=3)


def _when(calls: Sequence[Call], number: int) -> str:
    call = calls[number]
    told = f"at {call.after_ms:g} ms"
    if call.step:
        last = max(n for n, other in enumerate(calls) if other.step < call.step) + 1
        told = f"{call.after_ms:g} ms after {last}" if call.after_ms else f"after {last}"
    if any(other.function for other in calls):
        told += f", to function {call.function + 1}"
    if call.overwrites:
        told += ", changes its vectors"
    return told if call.leaves_ms is None else f"{told}, leaves {call.leaves_ms:g} ms later"


def _texts(texts: Sequence[str]) -> str:
    if len(texts) > _TEXTS_SHOWN:
        return f"{len(texts):,} texts"
    return ", ".join(map(_text, texts)) or "none"


def _text(text: str) -> str:
    if len(text) <= _CHARACTERS_SHOWN:
        return repr(text).replace(r"\\ud", r"\ud")  # A lone surrogate is stored as its escape.
    half = _CHARACTERS_SHOWN // 3
    return f"{f'{text[:half]}…{text[-half:]}'!r} ({len(text.split()):,} words)"


def _worst(result: Result) -> Verification | None:
    faulty = [found for found in _found(result) if found.defects]
    return min(faulty, key=lambda found: rank(found.defects[0].problem), default=None)


def _found(result: Result) -> list[Verification]:
    return problems.VERIFICATIONS.of(result) or []


def _coverage(result: Result) -> Coverage:
    first, *others = _found(result)
    untested = {gap.topic: gap for found in _found(result) for gap in found.not_tested}
    tested = [topic for topic in first.tested if all(topic in other.tested for other in others)]
    return Coverage(tested, list(untested.values()))


def _script_path(summary: Summary, found: Verification) -> str | None:
    folder = summary.folder
    stored = folder and not folder.is_file() and found is _worst(summary.result)
    return str(folder / REPRODUCER) if folder and stored else None


def _remedies(summary: Summary, found: Verification) -> dict[str, str]:
    """Return how to accept each problem that may be on purpose."""
    runs = summary.contenders[found.policy].runs
    ways = {problem: how for own in equalities(runs) for problem, how in excuses(own).items()}
    if problems.ROUNDING in ways:
        ways[problems.DEPENDS_ON_BATCH] = ways[problems.ROUNDING]
    for fault in found.defects:
        if fault.refusal:
            ways[fault.problem] = f"if it refuses calls on purpose, add --refusal {fault.refusal}"
        elif fault.problem == problems.TIMEOUT:
            ways[fault.problem] = "if it needs longer, raise --timeout-ms"
    return ways


def _next_steps(summary: Summary) -> list[Advice]:
    """For each target's worst fault, and for those that a flag or a manifest can settle."""
    steps = []
    for found in _found(summary.result):
        label, ways = summary.labels[found.policy], _remedies(summary, found)
        for fault in found.defects:
            step = partial(Advice, label, _meaning(fault))
            if fault.problem == problems.DIFFERENT:
                change = "check that the reference has its model, pooling and prompt"
                steps.append(step("its answers are not those of the reference", change))
            elif fault is found.defects[0] and rank(fault.problem) < rank(problems.DIFFERENT):
                why = "it needs your texts"
                change = "look at those requests of the trace, since made-up texts do not show it"
                if found.reproducer is not None:
                    path = _script_path(summary, found)
                    script = f"`python {shlex.quote(path)}`" if path else "the reproducer"
                    why = f"it is {_cause(found.reproducer)}"
                    change = f"run {script}, mend the batcher until that passes, and verify again"
                steps.append(step(why, change))
            if fault.problem in ways:
                steps.append(step("it may be doing this on purpose", ways[fault.problem]))
    return list(dict.fromkeys(steps))


def _unproven(found: Verification) -> str | None:
    """Say why a target with no fault has not passed, if it has not."""
    if found.reach is None or found.defects:
        return None
    if found.reach.turned_away > found.reach.good_texts / 2:
        return f"it refused {found.reach.turned_away:,} of {found.reach.good_texts:,} good texts"
    together = found.reach.most_callers > 1
    return None if together else "it never answered two callers who came together"


def _decide(result: Result, contenders: Sequence[Assessment]) -> Answer:
    assert vectors.TOOL.decide is not None
    answer = vectors.TOOL.decide(result, contenders)
    if answer.chosen and _unproven(_found(result)[answer.chosen.number]):
        return Answer("inconclusive", answer.ranking, None)
    return answer


def _how_far(found: Verification) -> str:
    if (reach := found.reach) is None:
        return f"It got {counted(found.calls, 'call')} in {counted(found.cases, 'case')}."
    told = (
        f"In {max(reach.seconds, 1):.0f} s, {counted(found.cases, 'case')} sent "
        f"{counted(reach.texts, 'text')}, and {counted(reach.callers_who_left, 'caller')} gave up. "
        f"It answered up to {counted(reach.most_callers, 'caller')} together, "
        f"{counted(reach.most_texts, 'text')} in a call and {counted(reach.most_words, 'word')} "
        "in a text. Of a large case, a sample was compared."
    )
    if reach.turned_away:
        told += f" Under load, it refused {reach.turned_away:,} good texts, which is no fault."
    return f"{told} A lone call took {found.latency_ms:,.1f} ms." if found.latency_ms else told


def _explain(summary: Summary) -> Fields:
    told, every = vectors.explain_vectors(summary), _found(summary.result)
    worst, labels = _worst(summary.result), summary.labels
    sure = " ".join(
        f"{labels[each.policy]}: {_how_far(each)}" if every[1:] else _how_far(each)
        for each in every
    )
    if worst is not None:
        fault, case = worst.defects[0], worst.reproducer
        names = joined([each.label for each in summary.contenders if each.failures])
        why = f"Verification failed for {names}: {_meaning(fault)}, first seen in {fault.id}."
        if case and fault.problem != problems.DIFFERENT:
            why += f" That fault is {_cause(case)}.{_cache_hint(case)}"
        for way in dict.fromkeys(_remedies(summary, worst).values()):
            why += f" {_sentence(way)}"
        sure = f"{_how_often(case)} {sure}" if case else sure
        if any(gap.because == "stopped" for gap in worst.not_tested):
            sure += " The search stopped at this fault, so there may be others."
        return told._replace(why=why, how_sure=sure)
    missed = [gap.topic for gap in _coverage(summary.result).not_tested if gap.because in _MISSED]
    told = told._replace(how_sure=f"{sure} Not shown: {listed(missed)}." if missed else sure)
    if summary.failed:
        return told
    for each in every:
        if reason := _unproven(each):
            why = f"No fault was found in {labels[each.policy]}, but it has not passed: {reason}."
            return told._replace(why=why, next="Lift its limits for the test, or raise --budget-s.")
    return told._replace(next="To look for rarer faults, raise --budget-s or give another --seed.")


def _gallery(summary: Summary) -> Gallery:
    """Draw each failing case in place of the usual charts, since no speed is measured."""
    looks = [Look(label, number) for number, label in enumerate(summary.labels)]
    charts = [
        _case_chart(found.reproducer, looks[found.policy])
        for found in _found(summary.result)
        if found.reproducer and found.reproducer.spans
    ]
    return Gallery(charts, [], {look.label: look.colour for look in looks})


def _case_chart(case: Reproducer, look: Look) -> Chart:
    looks = {"answered": ("was answered", look.colour), "left": ("left", MUTED)}
    sent = [number for number, span in enumerate(case.spans) if span[2] != "unsent"]
    shown = sorted({*sent[-_MOST_DRAWN:], case.victim[0], *(case.owner or ())[:1]})
    kinds = {n: looks.get(case.spans[n][2], ("got no vector", PADDING)) for n in shown}
    kinds[case.victim[0]] = "went wrong", FAILURE
    least_ms = max(case.spans[number][1] for number in shown) / 200
    names = [f"caller {number + 1}" for number in shown]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "base": [case.spans[number][0] for number in shown],
        "x": [max(case.spans[n][1] - case.spans[n][0], least_ms) for n in shown],
        "marker": {"color": [colour for _, colour in kinds.values()]},
        "width": 0.6,
        "hoverinfo": "text",
        "hovertext": [counted(len(case.calls[n].texts), "text") for n in shown],
    }
    callers = axis(autorange="reversed", showgrid=False, ticktext=names, tickvals=names)
    layout = frame(axis("time, ms", rangemode="tozero"), callers, 80 + 26 * len(shown))
    legend = [Key(kind, "block", colour) for kind, colour in dict(kinds.values()).items()]
    title, panel = f"The failing case of {look.label}", Panel("", [bars], layout)
    return Chart("failing-case", title, f"A bar is a call. {_happened(case)}", [panel], legend)


def _document(summary: Summary) -> dict[str, Any]:
    result = summary.result
    keys = _coverage(result).document() | {"verifications": with_specs(_found(result), result.plan)}
    if (worst := _worst(result)) and (case := worst.reproducer):
        keys["reproducer"] = msgspec.to_builtins(case) | {"sentence": _case_in_words(case)}
    return keys


def _script(result: Result) -> str | None:
    worst = _worst(result)
    return worst.reproducer.script if worst and worst.reproducer else None


TOOL = Tool(
    parts=[problems.VERIFICATIONS],
    compares=False,
    decide=_decide,
    explain=_explain,
    next_steps=_next_steps,
    sections=[
        Section(lambda summary: _coverage(summary.result).blocks(), Place.TERMINAL | Place.SUMMARY),
        Section(faults, Place.TERMINAL | Place.VERDICT),
        Section(scripts, Place.FIGURES),
    ],
    gallery=_gallery,
    document=_document,
    reproducer=_script,
)
