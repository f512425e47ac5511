from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from harness.cli.flags import with_options
from harness.cli.output import Force, Json, output, progress
from harness.cli.trace import Encoding
from harness.measuring.given_options import checked, complete
from harness.system.errors import InputError


@with_options("embed")
def command(
    typed: dict[str, Any],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="One text a line, or a table with --text-column; - is standard input.",
            readable=False,
        ),
    ],
    out: Annotated[Path, typer.Option(help="The .npy file to write.", readable=False)],
    text_column: Annotated[
        list[str] | None,
        typer.Option(
            help="Read this column of CSV, TSV, JSON Lines, JSON or Parquet. Repeat it to join "
            "several with a space."
        ),
    ] = None,
    missing_as_empty: Annotated[
        bool,
        typer.Option("--missing-as-empty", help="Take a missing text for the empty text."),
    ] = False,
    id_column: Annotated[
        str | None, typer.Option(help="Write this column beside the vectors, as OUT.ids.txt.")
    ] = None,
    no_header: Annotated[
        bool,
        typer.Option(
            "--no-header", help="The first row is data. Give the columns' positions, from 1."
        ),
    ] = False,
    quoting: Annotated[
        Literal["csv", "none"] | None,
        typer.Option(
            help="Whether quotation marks enclose cells, as in CSV, or are part of the texts.",
            show_default="what the file shows",
        ),
    ] = None,
    encoding: Encoding = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the rows that an unfinished run has kept.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Embed a file: a float32 row for each line or cell, in order. A blank is the empty text."""
    from dataclasses import asdict

    from harness.report.text import say
    from harness.scheduling.loading import load_policy
    from harness.serving.embedding.file import embed_file
    from harness.serving.embedding.source import Source
    from harness.serving.embedding.texts import chosen_manifest
    from harness.traces.tables.reading import TABLE_SUFFIXES

    options = complete("embed", checked("embed", typed, as_flags=True))
    policy = typed.get("policies")
    if out.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".parquet", ".npz"):
        raise InputError(f"--out {out}: embed writes NumPy's format. Name the file .npy.")
    path = Path("/dev/stdin") if str(file) == "-" else file
    columns = text_column and (text_column[0] if len(text_column) == 1 else tuple(text_column))
    source = Source(
        path, columns or None, id_column, encoding, no_header, quoting, missing_as_empty
    )
    with output(as_json) as printed:
        pinned = chosen_manifest(options)
        with progress("Embedding") as on_progress:
            embedded = embed_file(
                source,
                out,
                pinned,
                policy=None if policy is None else load_policy(policy),
                policy_name=policy,
                engine=str(options.first_engine),
                prompt_name=options.prompt_name,
                threads=options.threads,
                resume=resume,
                force=force,
                on_progress=on_progress,
            )
        printed.document(lambda: {"format": 1, **asdict(embedded)})
        for sentence in embedded.sentences(pinned):
            say(printed.console, sentence)
