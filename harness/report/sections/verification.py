"""What was tried, what was not, and the smallest case that breaks a target."""

from collections.abc import Iterator, Sequence

from harness.analysis.coverage import coverage
from harness.analysis.summary import Summary
from harness.core.words import counted
from harness.records.verification import Call, Reproducer, Verification
from harness.report.blocks import Block, Grid, Sentence, warn
from harness.report.words import verification as words

_TEXTS_SHOWN, _CALLS_SHOWN, _CHARACTERS_SHOWN = 3, 8, 40


def topics(summary: Summary) -> Iterator[Block]:
    for found in summary.result.verifications:
        pace = f", timed from a lone call's {found.latency_ms:,.1f} ms" if found.latency_ms else ""
        sent = f"{counted(found.calls, 'call')} in {counted(found.cases, 'case')}"
        yield Sentence(
            f"{summary.labels[found.policy]} got {sent}{pace}. Seed {found.seed}.", "note"
        )
    if (covered := coverage(summary)) is not None:
        if covered.tested:
            yield Sentence(f"Tested: {words.listed(covered.tested)}.")
        yield from (Sentence(f"Not tested: {told}.") for told in words.gaps(covered.not_tested))


def faults(summary: Summary) -> Iterator[Block]:
    for found in summary.result.verifications:
        label = summary.labels[found.policy]
        if found.defects:
            yield Sentence(f"Faults of {label}, the worst first", "heading")
        for number, defect in enumerate(found.defects, 1):
            yield Sentence(f"{number}. {words.defect(defect)}", "failure")
        if found.reproducer is not None:
            yield from _smallest_case(found.reproducer, found)
        yield from map(warn, words.caveats(found))


def scripts(summary: Summary) -> Iterator[Block]:
    for found in summary.result.verifications:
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
    yield Sentence(words.case_in_words(case, found))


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
