"""A result as Python callers get it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from harness.measuring.display.document import document
from harness.measuring.display.exports import COLUMNS, batch_rows, request_rows
from harness.measuring.display.outline import page
from harness.measuring.metrics.metrics import Metrics
from harness.measuring.metrics.runs import Run
from harness.measuring.records.result import Verdict
from harness.measuring.records.store import read_result
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.summary import Summary, summarise
from harness.report.html import first_screen
from harness.report.page import Place
from harness.report.terminal import MORE, narrow, show, show_verdict
from harness.report.text import say
from harness.system.percentiles import STATISTICS

Row = dict[str, Any]
_FLAT = {f.name for f in fields(Metrics) if f.type in (int, float, int | None, float | None)}


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    _summary: Summary
    _paths: dict[str, Path]

    @property
    def verdict(self) -> Verdict:
        """It has `decision`, `policy` and `sentence`."""
        return verdict(self._summary)

    @property
    def failed(self) -> bool:
        """Whether the command would exit with status 1."""
        return self._summary.failed

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        paths = {name: str(path) for name, path in self._paths.items()}
        found = document(self._summary)
        if "reproducer" in paths:
            found["reproducer"]["path"] = paths.pop("reproducer")
        plain: dict[str, Any] = json.loads(msgspec.json.encode(found | paths))
        return plain

    def requests(self) -> list[Row]:
        """A row for each request of each trial, with the columns of the CSV export."""
        return [
            shared | dict(zip(COLUMNS, cells, strict=True))
            for run, shared in self._runs()
            for cells in request_rows(self._summary, run)
        ]

    def batches(self) -> list[Row]:
        """A row for each batch of each trial. A server's client sees none."""
        return [shared | row for run, shared in self._runs() for row in batch_rows(run)]

    def runs(self) -> list[Row]:
        """A row for each trial, with its figures."""
        return [shared | _figures(run) for run, shared in self._runs()]

    def _runs(self) -> Iterator[tuple[Run, Row]]:
        """Each with the columns that say which trial it is, a sweep's values among them."""
        result, tools = self._summary.result, self._summary.tools
        for contender in self._summary.contenders:
            for run in contender.runs:
                added = {k: v for tool in tools for k, v in tool.columns(result, run).items()}
                which = {
                    "basis": result.basis,
                    "policy": contender.label,
                    "scenario": run.scenario.name,
                }
                yield run, {**added, **which, "round": run.trial.round, "valid": int(run.valid)}

    def __repr__(self) -> str:
        return f"<{self._paths['result']}: {self.verdict.sentence}>"

    def _repr_html_(self) -> str:
        return first_screen(page(self._summary))


def _figures(run: Run) -> Row:
    """Flat, so that every cell is a number. A latency that never ended is infinite."""
    metrics, equality = run.metrics, run.trial.equality
    return {
        **{f"{name}_ms": getattr(metrics.latency_ms, name) for name in STATISTICS},
        **metrics.outcomes,
        **{name: value for name, value in vars(metrics).items() if name in _FLAT},
        "queue_age_p95_ms": metrics.queue_age_ms and metrics.queue_age_ms.p95,
        "queue_age_max_ms": metrics.queue_age_max_ms,
        "vectors_compared": equality.compared if equality else 0,
        "vectors_wrong": equality.failed if equality else 0,
        "rate_per_s": run.scenario.rate_per_s,
    }


def load_result(folder: str | Path) -> ExperimentResult:
    """Open a stored result, by its folder or its result.json."""
    path = Path(folder)
    report = {"report": path / "report.html"} if (path / "report.html").is_file() else {}
    return ExperimentResult(summarise(read_result(path), folder=path), {"result": path} | report)


def show_result(console: Console, result: ExperimentResult, *, full: bool, logged: bool) -> None:
    """Where the text is `logged` by a script, each sentence stays on one line, to be searched."""
    shown, wrap = page(result._summary), None if full or logged else narrow(console)
    show(console, shown.at(Place.FULL if full else Place.BRIEF), wrap=wrap)
    console.print()
    if not full:
        say(console, MORE if "report" in result._paths else "--full prints the rest.", "dim")
    for name, path in result._paths.items():
        say(console, f"{name.capitalize()}: {path}", "dim", wrap=False)
    console.print()
    show_verdict(console, shown.verdict, result.failed, wrap)
