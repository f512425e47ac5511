"""A result as Python callers get it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from harness.analysis.metrics import Metrics
from harness.analysis.runs import Run
from harness.analysis.summary import Summary, summarise
from harness.analysis.sweep import sweep_values
from harness.analysis.verdict import worst_verification
from harness.core.percentiles import STATISTICS
from harness.core.request import NS_PER_MS
from harness.files.atomic import write_atomically
from harness.records.findings import Verdict
from harness.records.store import REPRODUCER, read_result
from harness.report.formats.document import document
from harness.report.formats.html import first_screen
from harness.report.formats.requests_csv import COLUMNS, request_rows
from harness.report.formats.terminal import MORE, narrow, show
from harness.report.outline import page
from harness.report.page import Place
from harness.report.text import say
from harness.report.words.verdict import verdict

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
        return [shared | row for run, shared in self._runs() for row in _batch_rows(run)]

    def runs(self) -> list[Row]:
        """A row for each trial, with its figures."""
        return [shared | _figures(run.metrics) for run, shared in self._runs()]

    def _runs(self) -> Iterator[tuple[Run, Row]]:
        """Each with the columns that say which trial it is, a sweep's values among them."""
        sweep = self._summary.result.sweep
        for contender in self._summary.contenders:
            for run in contender.runs:
                which = {"basis": self._summary.result.basis, "policy": contender.info.label}
                which |= {"scenario": run.scenario.name}
                values = dict.fromkeys(sweep.varied) | sweep_values(sweep, run) if sweep else {}
                yield run, {**values, **which, "round": run.trial.round, "valid": int(run.valid)}

    def __repr__(self) -> str:
        return f"<{self._paths['result']}: {self.verdict.sentence}>"

    def _repr_html_(self) -> str:
        return first_screen(page(self._summary))


def _batch_rows(run: Run) -> Iterator[Row]:
    for number, batch in enumerate(run.trial.batches or ()):
        size, used = len(batch.members), sum(run.scenario.length[i] for i in batch.members)
        yield {
            "batch": number,
            "worker": batch.worker,
            "size": size,
            "layout": batch.layout,
            "width": batch.width,
            "used_positions": used,
            "occupied_positions": size * batch.width if batch.width else used,
            "start_ms": batch.dispatch_ns / NS_PER_MS,
            "end_ms": None if batch.end_ns is None else batch.end_ns / NS_PER_MS,
            "busy_ms": batch.busy_ns / NS_PER_MS,
            "pauses": len(batch.pauses),
            "failure": batch.failure,
            "note": batch.note,
        }


def _figures(metrics: Metrics) -> Row:
    """Flat, so that every cell is a number. A latency that never ended is infinite."""
    latency = {f"{name}_ms": getattr(metrics.latency_ms, name) for name in STATISTICS}
    plain = {k: v for k, v in vars(metrics).items() if k in _FLAT}
    return latency | metrics.outcomes | plain


def write_reproducer(summary: Summary, folder: Path) -> dict[str, Path]:
    """Its path by its name, if there is one."""
    path, worst = folder / REPRODUCER, worst_verification(summary.result)
    if worst is None or worst.reproducer is None:
        return {}
    write_atomically(path, worst.reproducer.script.encode())
    return {"reproducer": path}


def load_result(folder: str | Path) -> ExperimentResult:
    """Open a stored result, by its folder or its result.json."""
    path = Path(folder)
    report = {"report": path / "report.html"} if (path / "report.html").is_file() else {}
    return ExperimentResult(summarise(read_result(path)), {"result": path} | report)


def show_result(console: Console, result: ExperimentResult, *, full: bool, logged: bool) -> None:
    """Where the text is `logged` by a script, each sentence stays on one line, to be searched."""
    shown, wrap = page(result._summary), None if full or logged else narrow(console)
    show(console, shown.at(Place.FULL if full else Place.BRIEF), wrap=wrap)
    console.print()
    if not full:
        say(console, MORE if "report" in result._paths else "--full prints the rest.", "dim")
    for name, path in result._paths.items():
        say(console, f"{name.capitalize()}: {path}", "dim", wrap=False)
    tuning, chosen = result._summary.result.tuning, result.verdict.policy
    if tuning and chosen and chosen not in tuning.server_flags:
        folder = shlex.quote(str(result._paths["result"]))
        say(console, f"To serve it: batch-budget serve --from {folder}", "bold", wrap=False)
    say(console, shown.verdict, "bold red" if result.failed else "bold", wrap=wrap)
