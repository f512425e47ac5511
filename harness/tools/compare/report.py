"""What `compare` says: its tables, its chart and its `--json` document."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from harness.measuring.display.document import FORMAT
from harness.measuring.display.outline import describe_source
from harness.measuring.records.provenance import facts
from harness.measuring.records.result import Result
from harness.report.chart import FAILURE, Chart, Key, Look, Panel, drawn
from harness.report.page import Block, Gallery, Grid, Page, Place, Section, Sentence, warn
from harness.report.plot import frame, log_axis, marks, point, ratio_rules, row_axis, whiskers
from harness.report.text import NEVER, NOTHING, Bad, Good, number, percent
from harness.tools.compare.changes import Change, Changes, Difference

_STANDINGS = {"worse": "worse", "better": Good("better"), "same": "no worse", "open": "cannot tell"}
_MOST_DIFFERENCES = 40
_LONGEST_VALUE = 32
_REGRESSION = Key("regression", "x-thin", FAILURE)


def provenance(found: Changes) -> Iterator[Block]:
    if found.unlike:
        yield Sentence(_unlike(found), "warning")
    # A cost model's date stands for all its numbers.
    listed = [d for d in found.differences if d.topic != "cost model" or d.name == "created"]
    if listed := listed or list(found.differences):
        rows = [_difference(each) for each in listed[:_MOST_DIFFERENCES]]
        yield Grid("What differs in their provenance", ("what", "A", "B"), rows, left=3)
        if more := len(listed) - len(rows):
            yield Sentence(f"And {more:,} more; --json has them all.")
    else:
        yield Sentence("Their provenance is the same.")
    if found.drift is not None:
        told = f"A fixed speed test took {found.drift:.2f} times as long in B."
        yield Sentence(f"{told} Times are corrected to the machine's speed in A.")


def figures(found: Changes) -> Iterator[Block]:
    groups: dict[str, list[Change]] = {}
    for change in sorted(found.changes, key=lambda change: not change.scenario):
        groups.setdefault(change.scenario, []).append(change)
    for scenario, changes in groups.items():
        rows = [
            _row(change, first=not n or change.policy != changes[n - 1].policy)
            for n, change in enumerate(changes)
        ]
        title = f"From A to B on {scenario}" if scenario else "From A to B, over the whole result"
        headers = ("policy", "figure", "A", "B", "change", "interval", "standing")
        yield Grid(title, headers, rows, left=2)
    yield Sentence("Only a figure marked * can be a regression.")


def deciding(found: Changes) -> Iterator[Block]:
    judged = [change for change in found.changes if change.judged]
    # A row of no wrong vectors is left out, unless there is nothing else to show.
    judged = [c for c in judged if c.unit != "vectors" or c.a or c.b] or judged
    several = len({change.scenario for change in judged if change.scenario}) > 1
    rows = []
    for change in judged:
        policy, _, *amounts, standing = _row(change, first=True)
        where = f" on {change.scenario}" if several and change.scenario else ""
        rows.append([policy, change.figure + where, standing, *amounts])
    headers = ("policy", "figure", "standing", "A", "B", "change", "interval")
    yield Grid("The figures that decide", headers, rows, left=3)


def conclusion(found: Changes) -> str:
    return f"{_unlike(found)} {_by_figures(found)}" if found.unlike else _by_figures(found)


def _unlike(found: Changes) -> str:
    return f"The {' and the '.join(found.unlike)} changed, so A and B did not do the same job."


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


def _difference(difference: Difference) -> list[str]:
    """Make a difference's row. Long values, such as digests, are cut to where they differ."""
    values = [difference.a or NOTHING, difference.b or NOTHING]
    if max(map(len, values)) > _LONGEST_VALUE:
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(*values, strict=False))
        start = max(0, len(list(alike)) - _LONGEST_VALUE // 2)
        end = start + _LONGEST_VALUE
        values = [f"{'…' if start else ''}{v[start:end]}{'…' if v[end:] else ''}" for v in values]
    return [f"{difference.topic}: {difference.name}", *values]


def _row(change: Change, *, first: bool) -> list[str]:
    standing = _STANDINGS[change.standing]
    return [
        change.policy if first else "",
        _starred(change),
        _amount(change, change.a),
        _amount(change, change.b),
        NOTHING if change.ratio is None else _signed(change.ratio),
        NOTHING if change.interval is None else " to ".join(map(_signed, change.interval)),
        Bad("REGRESSION") if change.judged and change.standing == "worse" else standing,
    ]


def _describe(changes: list[Change]) -> str:
    change = changes[0]
    where = f" on {change.scenario}" if change.scenario else ""
    evidence = change.note
    if change.ratio and change.interval:
        evidence = f"{_signed(change.ratio)}, interval {' to '.join(map(_signed, change.interval))}"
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


def _starred(change: Change) -> str:
    return f"{change.figure} *" if change.judged else change.figure


def _signed(ratio: float) -> str:
    return f"{ratio - 1:+,.1%}"


def changes_gallery(found: Changes) -> Gallery:
    labels = dict.fromkeys(change.policy for change in found.changes)
    looks = {label: Look(label, number) for number, label in enumerate(labels)}
    groups: dict[tuple[str, str], list[Change]] = {}
    for change in found.changes:
        if change.ratio:
            groups.setdefault((change.policy, change.scenario), []).append(change)
    ends = [1 / (1 + found.threshold), 1 + found.threshold]
    ends += [end for each in found.changes for end in (each.ratio or 1, *(each.interval or ()))]
    panels = []
    for (policy, scenario), changes in groups.items():
        look, traces = looks[policy], []
        for row, change in enumerate(changes):
            ratio, marker = change.ratio or 1, look.key.marker(9 if change.judged else 5)
            mark = point(look, ratio, row, "B is %{x:,.3f} times A", marker=marker)
            if change.interval:
                mark["error_x"] = whiskers(look, [(ratio, *change.interval)])
            traces.append(mark)
            if change.judged and change.standing == "worse":
                traces.append(marks(_REGRESSION, [(ratio, row, "")], 16))
        # A rate regresses by falling, and every other figure by rising.
        edges = {
            1 - found.threshold if c.unit == "a second" else 1 + found.threshold for c in changes
        }
        layout = frame(
            log_axis("B ÷ A", ends),
            row_axis([Look(_starred(change), 0) for change in changes]),
            24 * len(changes) + 60,
            shapes=ratio_rules(*sorted(edges)),
        )
        panels.append(Panel(policy, traces, layout, scenario, look.colour))
    caption = (
        "Each figure in B divided by the same figure in A, with its 95% confidence interval. A "
        "figure marked * has regressed if it is past the dotted line, and its interval excludes 1."
    )
    chart = Chart("changes", "What changed from A to B", caption, panels)
    return Gallery(drawn([chart]), [], {label: look.colour for label, look in looks.items()})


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
        charts=changes_gallery,
        title=f"Compare: {names}",
        subtitle=" · ".join(
            f"{side}: {result.kind}, {result.provenance.created[:10]}, {result.provenance.cpu}"
            for side, result in sides.items()
        ),
        basis="predicted" if "predicted" in (a.basis, b.basis) else "measured",
        source=" ".join(f"{side}: {describe_source(result)}" for side, result in sides.items()),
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
