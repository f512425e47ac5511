"""What `compare` says: its tables, its chart and its `--json` document."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from harness.measuring.display.document import FORMAT
from harness.measuring.records.provenance import facts
from harness.measuring.records.result import Result
from harness.report.page import Block, Grid, Page, Place, Section, Sentence, grid, warn
from harness.report.text import NEVER, NOTHING, Bad, Good, number, percent, shorten
from harness.tools.compare.changes import Change, Changes

_STANDINGS = {"worse": "worse", "better": Good("better"), "same": "no worse", "open": "cannot tell"}
_MOST_DIFFERENCES = 40
_LONGEST_VALUE = 32


def provenance(found: Changes) -> Iterator[Block]:
    yield from (Sentence(told, "warning") for told in _unlike(found))
    # A cost model's date stands for all its numbers.
    listed = [d for d in found.differences if d.topic != "cost model" or d.name == "created"]
    if listed := listed or list(found.differences):
        rows = [[f"{d.topic}: {d.name}", *_cut(d.a, d.b)] for d in listed[:_MOST_DIFFERENCES]]
        yield Grid("What differs in their provenance", ("what", "A", "B"), rows, left=3)
        if more := len(listed) - len(rows):
            yield Sentence(f"And {more:,} more; --json has them all.")
    else:
        yield Sentence("They have the same machine, versions, model, trace and conditions.")
    if found.drift is not None:
        told = f"A fixed speed test took {found.drift:.2f} times as long in B."
        yield Sentence(f"{told} Times are corrected to the machine's speed in A.")


def _cut(a: str | None, b: str | None) -> list[str]:
    """Shorten two values, such as digests, unless that would hide how they differ."""
    cut = [shorten(value or NOTHING, _LONGEST_VALUE) for value in (a, b)]
    return [a or NOTHING, b or NOTHING] if cut[0] == cut[1] else cut


def _table(title: str, changes: list[Change]) -> Grid:
    several = len({change.scenario for change in changes} - {""}) > 1

    def figure(change: Change) -> str:
        where = f" on {change.scenario}" if several and change.scenario else ""
        return change.figure + where + (" *" if change.judged else "")

    def standing(change: Change) -> str:
        regressed = change.judged and change.standing == "worse"
        return Bad("REGRESSION") if regressed else _STANDINGS[change.standing]

    columns: dict[str, Callable[[Change], str]] = {
        "policy": lambda c: c.policy,
        "figure": figure,
        "standing": standing,
        "A": lambda c: _amount(c, c.a),
        "B": lambda c: _amount(c, c.b),
        "change": lambda c: _signed(c.ratio) if c.ratio is not None else NOTHING,
        "interval": lambda c: _signed(*c.interval) if c.interval else NOTHING,
    }
    return grid(title, changes, columns, left=3)


def figures(found: Changes) -> Iterator[Block]:
    for name in dict.fromkeys(change.scenario for change in found.changes):
        title = f"From A to B on {name}" if name else "From A to B, over the whole result"
        yield _table(title, [change for change in found.changes if change.scenario == name])
    yield Sentence("Only a figure marked * can be a regression.")


def deciding(found: Changes) -> Iterator[Block]:
    yield _table("The figures that decide (*)", [each for each in found.changes if each.judged])


def conclusion(found: Changes) -> str:
    return " ".join([*_unlike(found), _by_figures(found)])


def _unlike(found: Changes) -> Iterator[str]:
    if found.unlike:
        yield f"The {' and the '.join(found.unlike)} changed, so A and B did not do the same job."


def _by_figures(found: Changes) -> str:
    beyond = f"beyond {found.threshold * 100:g}%"
    if worse := found.judged("worse"):
        return f"Regression: {_describe(worse)}."
    if unsettled := found.judged("open"):
        remedy = "; more --repeats may settle it" if unsettled[0].ratio and not found.unlike else ""
        told = f"a regression {beyond} is neither shown nor ruled out: {_describe(unsettled)}"
        return f"Inconclusive: {told}{remedy}."
    better = found.judged("better")
    return f"No regression {beyond}" + (f", and a gain: {_describe(better)}." if better else ".")


def _describe(changes: list[Change]) -> str:
    change = changes[0]
    where = f" on {change.scenario}" if change.scenario else ""
    evidence = change.note
    if change.ratio and change.interval:
        evidence = f"{_signed(change.ratio)}, interval {_signed(*change.interval)}"
    return (
        f"under {change.policy}{where}, {change.figure} went from {_amount(change, change.a)} to "
        f"{_amount(change, change.b)}"
        + (f" ({evidence})" if evidence else "")
        + (f", and {len(changes) - 1:,} more in the table" if len(changes) > 1 else "")
    )


def _amount(change: Change, value: float | None) -> str:
    if value == math.inf:
        return NEVER
    if change.unit == "share":
        return percent(value)
    if change.unit in ("vectors", "positions"):
        return number(value, 0)
    return f"{number(value)} {change.unit}"


def _signed(*ratios: float) -> str:
    return " to ".join(f"{ratio - 1:+,.1%}" for ratio in ratios)


SECTIONS: list[Section[Changes]] = [
    Section(deciding, Place.SUMMARY),
    Section(provenance, Place.DETAIL),
    Section(figures, Place.DETAIL),
    Section(lambda found: map(warn, found.warnings), Place.FULL | Place.WARNINGS),
]


def page(found: Changes, a: Result, b: Result, names: str, command: list[str]) -> Page[Changes]:
    sides, doubtful = {"A": a, "B": b}, found.decision == "inconclusive" or found.unlike
    return Page(
        subject=found,
        sections=SECTIONS,
        title=f"Compare: {names}",
        subtitle=" · ".join(
            f"{side}: {result.kind}, {result.provenance.created[:10]}, {result.provenance.cpu}"
            for side, result in sides.items()
        ),
        basis="predicted" if "predicted" in (a.basis, b.basis) else "measured",
        verdict=conclusion(found),
        mood="failed" if found.decision == "regression" else "open" if doubtful else "settled",
        facts={
            (f"{side}: {topic}", name): value
            for side, result in sides.items()
            for (topic, name), value in facts(result).items()
        },
        words=command,
    )


def changes_document(found: Changes) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **vars(found),
        "verdict": {"decision": found.decision, "sentence": conclusion(found)},
    }
