"""Which file `report` writes, and in which format."""

from pathlib import Path
from typing import Any

from harness.analysis.summary import Summary
from harness.core.errors import InputError
from harness.files.atomic import atomic_writer, write_atomically
from harness.records.store import EXPORTS, FILE_NAME
from harness.report.formats.chrome_trace import write_chrome_trace
from harness.report.formats.html import render
from harness.report.formats.markdown import markdown
from harness.report.formats.requests_csv import write_requests
from harness.report.page import Page

_BY_SUFFIX = {Path(name).suffix: format_ for format_, name in EXPORTS.items()}


def choose_target(source: Path, out: Path | None, format_: str | None) -> tuple[Path, str]:
    """The path and the format of an export."""
    if out is None:
        stored, format_ = source / FILE_NAME if source.is_dir() else source, format_ or "html"
        prefix = "" if stored.name == FILE_NAME else f"{stored.stem}-"
        return stored.with_name(prefix + EXPORTS[format_]), format_
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    format_ = format_ or _BY_SUFFIX.get(out.suffix.lower())
    if format_ is None:
        raise InputError(
            f"--out {out} does not say which format to write. End it in one of "
            f"{', '.join(_BY_SUFFIX)}, or give --format."
        )
    return out, format_


def page_format(out: Path) -> str:
    """For a comparison, which has a page and Markdown alone."""
    if out.is_dir() or out.suffix.lower() not in (".html", ".md"):
        raise InputError(f"--out {out} is not a page. Name a file that ends in .html or .md.")
    return _BY_SUFFIX[out.suffix.lower()]


def export(page: Page[Any], path: Path, format_: str = "html") -> None:
    if format_ in ("html", "markdown"):
        write_atomically(path, (render if format_ == "html" else markdown)(page).encode())
    elif not isinstance(page.subject, Summary) or not page.subject.result.trials:
        raise InputError(
            f"this result keeps no record of each request, which {format_} needs. "
            "Write html or markdown, or take its figures from --json."
        )
    else:
        with atomic_writer(path) as file:
            (write_requests if format_ == "csv" else write_chrome_trace)(page.subject, file)
