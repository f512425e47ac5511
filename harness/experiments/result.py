"""A result as Python callers get it."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from harness.analysis.summary import Summary, summarise
from harness.records.findings import Verdict
from harness.records.store import read_result
from harness.report.formats.document import document
from harness.report.formats.html import first_screen
from harness.report.formats.terminal import MORE, narrow, show
from harness.report.outline import page
from harness.report.page import Place
from harness.report.text import say
from harness.report.words.verdict import verdict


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
        plain: dict[str, Any] = json.loads(msgspec.json.encode(document(self._summary) | paths))
        return plain

    def __repr__(self) -> str:
        return f"<{self._paths['result']}: {self.verdict.sentence}>"

    def _repr_html_(self) -> str:
        return first_screen(page(self._summary))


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
        say(console, MORE, "dim")
    for name, path in result._paths.items():
        say(console, f"{name.capitalize()}: {path}", "dim", wrap=False)
    tuning, chosen = result._summary.result.tuning, result.verdict.policy
    if tuning and chosen and chosen not in tuning.server_flags:
        folder = shlex.quote(str(result._paths["result"]))
        say(console, f"To serve it: batch-budget serve --from {folder}", "bold", wrap=False)
    say(console, shown.verdict, "bold red" if result.failed else "bold", wrap=wrap)
