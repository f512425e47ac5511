"""A result's provenance, a topic to a row."""

from harness.analysis.provenance import facts
from harness.records.result import Result
from harness.report.tables import Grid

_LONGEST_VALUE = 200


def provenance_table(result: Result) -> Grid:
    topics: dict[str, list[str]] = {}
    for (topic, name), value in facts(result).items():
        cut = value if len(value) <= _LONGEST_VALUE else f"{value[:_LONGEST_VALUE]}…"
        topics.setdefault(topic, []).append(f"{name} = {cut}")
    rows = [[topic, "; ".join(told)] for topic, told in topics.items()]
    return Grid("", ("topic", "as recorded"), rows, left=2)
