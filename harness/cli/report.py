from pathlib import Path
from typing import Annotated, Literal

import typer

from harness.cli.output import Force, Full, Json, output, remark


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
    force: Force = False,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Show a stored result, and write it as a page, Markdown, CSV or a Chrome trace."""
    from harness.analysis.summary import summarise
    from harness.experiments.result import ExperimentResult, show_result
    from harness.generation import report as generation
    from harness.generation.records import GenerationResult
    from harness.records.store import read_record
    from harness.report.formats.export import choose_target, export
    from harness.report.outline import page

    record = read_record(result, GenerationResult)
    path, chosen = choose_target(result, out, format_, force)
    with output(as_json) as shown:
        if isinstance(record, GenerationResult):
            export(generation.page(record), path, chosen)
            remark(f"Report: {path}")
            generation.show_generation(shown.console, record, full=full)
            shown.document(lambda: record)
        else:
            summary = summarise(record)
            export(page(summary), path, chosen)
            found = ExperimentResult(summary, {"result": result, "report": path})
            show_result(shown.console, found, full=full, logged=as_json)
            shown.document(found.to_dict)
