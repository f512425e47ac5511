"""The report of `compare`."""

from harness.analysis.changes import Changes
from harness.analysis.provenance import facts
from harness.records.result import Result
from harness.report.charts.changes import changes_gallery
from harness.report.page import Page, Place, Section
from harness.report.sections import changes

SECTIONS: list[Section[Changes]] = [
    Section(changes.deciding, Place.SUMMARY),
    Section(changes.provenance, Place.DETAIL),
    Section(changes.figures, Place.DETAIL),
    Section(changes.warnings, Place.FULL | Place.WARNINGS),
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
        verdict=changes.conclusion(found),
        mood="failed" if found.decision == "regression" else "open" if doubtful else "settled",
        facts={
            (f"{side}: {topic}", name): value
            for side, result in sides.items()
            for (topic, name), value in facts(result).items()
        },
        words=command,
    )
