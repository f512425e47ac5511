"""`trace`: generate, convert and describe workloads."""

from typing import Annotated

import typer

from harness.cli import trace_import, trace_make
from harness.cli.options.traces import Encoding, ManifestName, Ruler
from harness.cli.output import Json, output
from harness.options.declared import OPTIONS

app = typer.Typer(help="Generate, convert and describe workloads.")
app.command("make")(trace_make.command)
app.command("import")(trace_import.command)


@app.command()
def show(
    trace: Annotated[str, typer.Argument(help=OPTIONS["trace"].help, show_default=False)],
    manifest: ManifestName = "minilm",
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Describe a trace: its count, duration, rate, burstiness and lengths."""
    from harness.report.sections.trace import show_trace
    from harness.workloads.layouts import Columns
    from harness.workloads.reading import read_trace
    from harness.workloads.summary import summarise

    with output(as_json) as out:
        ruler, found = Ruler(manifest), read_trace(trace, Columns(encoding=encoding))
        summary = summarise(found, ruler, ruler.max_length)
        show_trace(out.console, found.name, summary)
        out.document(lambda: summary)
