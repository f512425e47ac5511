from pathlib import Path
from typing import Annotated, Literal

import typer

from harness.cli.output import Force, Full, Json, output, remark
from harness.system.errors import InputError


def command(
    result: Annotated[
        Path, typer.Argument(metavar="RESULT", help="A result's folder, or its result.json.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Its suffix picks the format: .html, .md, .csv, or .json for a Chrome trace.",
            show_default="report.html, beside the result",
        ),
    ] = None,
    format_: Annotated[
        Literal["html", "markdown", "csv", "chrome-trace"] | None,
        typer.Option("--format", help="The format, whatever the suffix."),
    ] = None,
    request: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Tell why this request waited, under each policy."),
    ] = None,
    force: Force = False,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Show a stored result, and write it as a page, Markdown, CSV or a Chrome trace."""
    from harness.measuring.commands.result import ExperimentResult, show_result
    from harness.measuring.display.exports import choose_target, export
    from harness.measuring.display.outline import page
    from harness.measuring.records.store import read_record
    from harness.measuring.verdict.summary import summarise
    from harness.report.html import is_report
    from harness.system.outputs import own
    from harness.tools.generation import report as generation
    from harness.tools.generation.records import GenerationResult

    if request is not None:
        if out or format_:
            raise InputError("--request writes no file. Leave out --out and --format.")
        _explain(result, request, full, as_json)
        return
    path, chosen = choose_target(result, out, format_)
    renews = out is None and path.is_file() and is_report(path)  # It derives from the result.
    with own(path, force or renews), output(as_json) as shown:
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
            show_result(shown.console, found, full=full, logged=as_json)
            shown.document(found.to_dict)


def _explain(result: Path, request: str, full: bool, as_json: bool) -> None:
    from harness.measuring.display.story import stories, story_blocks, story_document
    from harness.measuring.records.store import read_result
    from harness.measuring.verdict.summary import summarise
    from harness.report.terminal import narrow, show

    found = stories(summarise(read_result(result)), request)
    with output(as_json) as shown:
        wrap = None if full or as_json else narrow(shown.console)
        show(shown.console, story_blocks(found, full), wrap=wrap)
        shown.document(lambda: story_document(found))
