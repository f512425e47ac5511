import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import Force, Json, output
from harness.measuring.options import OPTIONS
from harness.system.checks import SHARE, accepted


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="The earlier result: its folder or file.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The result to judge against it.")],
    threshold: Annotated[
        str,
        typer.Option(metavar="SHARE", help="How much worse B may be: 0.05, or 5%."),
    ] = "0.05",
    objective: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{OPTIONS['objective'].help} Repeat it.",
            show_default="A's own",
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Exit 0 only if a regression is ruled out, on the same manifest and inputs.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write it as a page (.html) or as Markdown (.md)."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Set two stored results side by side, and exit 1 on a regression."""
    from harness.measuring.display.exports import export, page_format
    from harness.measuring.records.store import read_result
    from harness.report.page import Place
    from harness.report.terminal import show, show_verdict
    from harness.report.text import say
    from harness.system.outputs import own
    from harness.tools.compare.changes import compare_results
    from harness.tools.compare.report import changes_document, page

    format_ = out and page_format(out)
    with own(out, force) if out else nullcontext():
        before, after = read_result(a), read_result(b)
        found = compare_results(
            before, after, accepted("--threshold", SHARE, threshold), objective or ()
        )
        report = page(found, before, after, f"{a} → {b}", sys.argv[1:])
        if out and format_:
            export(report, out, format_)
    proven = report.mood == "settled" and before.finished and after.finished
    failed = found.decision == "regression" or (strict and not proven)
    with output(as_json) as shown:
        console = shown.console
        for name, path, result in (("A", a, before), ("B", b, after)):
            say(console, f"{name}: {path} ({result.kind}, {result.provenance.created})")
        console.print()
        show(console, report.at(Place.FULL))
        console.print()
        if out is not None:
            say(console, f"Report: {out}", "dim")
        show_verdict(console, report.verdict, failed, None)
        shown.document(lambda: changes_document(found) | {"a": str(a), "b": str(b)})
    raise typer.Exit(1 if failed else 0)
