"""The commands that read stored results: `report` and `compare`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from harness.cli.output import Force, Full, Output, Shown, remark
from harness.measuring.options import OPTIONS
from harness.measuring.records.store import read_record, read_result
from harness.report.text import say
from harness.system.checks import SHARE, accepted
from harness.system.errors import InputError
from harness.system.outputs import own


def report(
    result: Annotated[Path, "A result's folder, or its result.json."],
    /,
    shown: Shown,
    out: Annotated[
        Path | None,
        "Its suffix picks the format: .html, .md, .csv, or .json for a Chrome trace. Default: "
        "report.html, beside the result.",
    ] = None,
    format: Annotated[
        Literal["html", "markdown", "csv", "chrome-trace"] | None, "Whatever the suffix."
    ] = None,
    request: Annotated[str | None, "Tell why this request waited, under each policy.", "ID"] = None,
    force: Force = False,
    full: Full = False,
) -> None:
    """Show a stored result, and write it as a page, Markdown, CSV or a Chrome trace."""
    from harness.measuring.commands.result import ExperimentResult, show_result
    from harness.measuring.display.exports import choose_target, export
    from harness.measuring.display.outline import page
    from harness.measuring.verdict.summary import summarise
    from harness.report.html import is_report
    from harness.tools.generation import report as generation
    from harness.tools.generation.records import GenerationResult

    if request is not None:
        if out or format:
            raise InputError("--request writes no file. Leave out --out and --format.")
        _explain(result, request, full, shown)
        return
    path, chosen = choose_target(result, out, format)
    renews = out is None and path.is_file() and is_report(path)  # It derives from the result.
    with own(path, force or renews):
        record = read_record(result, GenerationResult)
        if isinstance(record, GenerationResult):
            export(generation.page(record), path, chosen)
            remark(f"Report: {path}")
            generation.show_generation(shown.console, record, full=full)
            shown.document(lambda: record)
        else:
            summary = summarise(record, folder=result)
            export(page(summary), path, chosen)
            found = ExperimentResult(summary, {"result": result, "report": path})
            show_result(shown.console, found, full=full, logged=shown.json)
            shown.document(found.to_dict)


def _explain(result: Path, request: str, full: bool, shown: Output) -> None:
    from harness.measuring.display.story import stories, story_blocks, story_document
    from harness.measuring.verdict.summary import summarise
    from harness.report.terminal import narrow, show

    found = stories(summarise(read_result(result)), request)
    wrap = None if full or shown.json else narrow(shown.console)
    show(shown.console, story_blocks(found, full), wrap=wrap)
    shown.document(lambda: story_document(found))


def compare(
    a: Annotated[Path, "The earlier result: its folder or file."],
    b: Annotated[Path, "The result to judge against it."],
    /,
    shown: Shown,
    threshold: Annotated[str, "How much worse B may be: 0.05, or 5%.", "SHARE"] = "0.05",
    objective: Annotated[
        list[str] | None, f"{OPTIONS['objective'].help} Repeat it. Default: A's own."
    ] = None,
    strict: Annotated[
        bool, "Exit 0 only if a regression is ruled out, on the same manifest and inputs."
    ] = False,
    out: Annotated[Path | None, "Also write it as a page (.html) or as Markdown (.md)."] = None,
    force: Force = False,
) -> int:
    """Compare two stored results, and exit with 1 on a regression."""
    from harness.measuring.display.exports import export, page_format
    from harness.report.page import Place
    from harness.report.terminal import show, show_verdict
    from harness.tools.compare.changes import compare_results
    from harness.tools.compare.report import changes_document, page

    format_ = out and page_format(out)
    with own(out, force) if out else nullcontext():
        before, after = read_result(a), read_result(b)
        found = compare_results(
            before, after, accepted("--threshold", SHARE, threshold), objective or ()
        )
        compared = page(found, before, after, f"{a} → {b}", sys.argv[1:])
        if out and format_:
            export(compared, out, format_)
    proven = compared.mood == "settled" and before.finished and after.finished
    failed = found.decision == "regression" or (strict and not proven)
    console = shown.console
    for name, path, result in (("A", a, before), ("B", b, after)):
        say(console, f"{name}: {path} ({result.kind}, {result.provenance.created})")
    console.print()
    show(console, compared.at(Place.FULL))
    console.print()
    if out is not None:
        say(console, f"Report: {out}", "dim")
    show_verdict(console, compared.verdict, failed, None)
    shown.document(lambda: changes_document(found) | {"a": str(a), "b": str(b)})
    return int(failed)
