"""`trace import`: a request log as a trace."""

from dataclasses import fields
from typing import Annotated, Literal

import typer

from harness.cli.options import traces as shared
from harness.cli.options.flags import panel
from harness.cli.output import Force, Json
from harness.core.errors import InputError

Unit = Literal["s", "ms", "us", "ns"]
_reading, _pace = panel("Reading the log"), panel("Window and pace")


def command(
    context: typer.Context,
    file: Annotated[
        str,
        typer.Argument(
            help="A table in JSON Lines, JSON, CSV, TSV or Parquet; a log of serve, nginx, Apache, "
            "Envoy, Traefik, an AWS load balancer, Ollama or TEI; OpenTelemetry spans; an OpenAI "
            "batch file; or a built-in trace.",
            show_default=False,
        ),
    ],
    out: shared.Out,
    pattern: Annotated[
        str | None,
        _reading("Read any log of lines. The named groups are the columns.", metavar="REGEX"),
    ] = None,
    time_column: Annotated[str | None, _reading("The column of arrival times.")] = None,
    time_unit: Annotated[Unit | None, _reading("The unit of times that are numbers.")] = None,
    duration_column: Annotated[
        str | None, _reading("How long each request took. The time column then marks its end.")
    ] = None,
    duration_unit: Annotated[Unit | None, _reading("The unit of those durations.")] = None,
    spread: Annotated[
        bool, _reading("Spread whole-second times at random within their second.", "--spread")
    ] = False,
    where: Annotated[
        list[str] | None,
        _reading(
            "Keep only such rows; != leaves them out. Repeat it for more columns or values.",
            metavar="COLUMN=VALUE",
        ),
    ] = None,
    length_column: Annotated[
        str | None, _reading("The column of lengths in tokens; usage.tokens reaches into JSON.")
    ] = None,
    text_column: Annotated[str | None, _reading("The column of texts.")] = None,
    class_column: Annotated[str | None, _reading("The column of classes.")] = None,
    id_column: Annotated[str | None, _reading("The column of request IDs.")] = None,
    call_column: Annotated[str | None, _reading("The column that a call's rows share.")] = None,
    output_column: Annotated[str | None, _reading("The column of generated tokens.")] = None,
    renumber: Annotated[
        bool, _reading("Drop the log's IDs for row numbers.", "--renumber")
    ] = False,
    decimal: Annotated[
        Literal["point", "comma"] | None, _reading("The decimal mark, where 1,234 is ambiguous.")
    ] = None,
    date_order: Annotated[
        Literal["day-first", "month-first"] | None, _reading("Where 01/02/2024 is ambiguous.")
    ] = None,
    start_s: Annotated[float | None, _pace("Skip this many seconds of the log.")] = None,
    duration_s: Annotated[float | None, _pace("Keep this many seconds of the log.")] = None,
    limit: Annotated[int | None, _pace("Keep at most this many requests, the earliest.")] = None,
    rate: Annotated[float | None, _pace("Scale the times to this many requests a second.")] = None,
    load: Annotated[float | None, _pace("Scale the times to run this many times as fast.")] = None,
    lengths: Annotated[
        str | None,
        shared.contents(
            "keep (the default), clip:256, scale:0.1,max=256, or a distribution of "
            "trace make, such as histogram:FILE."
        ),
    ] = None,
    texts: shared.TextsPaths = None,
    texts_column: shared.TextsColumn = None,
    texts_encoding: Annotated[
        str | None,
        shared.contents(
            "The encoding of --texts, where it differs from --encoding.", metavar="NAME"
        ),
    ] = None,
    mix: shared.Mix = None,
    skip_overlong: shared.SkipOverlong = False,
    strip_texts: Annotated[
        bool,
        shared.contents(
            "Write each text's length instead of the text, so that the trace can be shared.",
            "--strip-texts",
        ),
    ] = False,
    encoding: shared.Encoding = None,
    seed: shared.Seed = 0,
    manifest: shared.ManifestName = "minilm",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Convert a request log to a trace: cut it, change its pace, map its lengths."""
    from harness.workloads.importing import Window, import_trace
    from harness.workloads.layouts import Columns
    from harness.workloads.lengths import parse_rule
    from harness.workloads.trace import Trace

    if texts_encoding and not texts:
        raise InputError("--texts-encoding is that of the files of --texts. Add --texts.")
    given = {each.name: context.params[each.name] for each in fields(Columns)}
    given["decimal"] = {"point": ".", "comma": ",", None: None}[decimal]
    given["where"] = tuple(where or ())

    def build(ruler: shared.Ruler) -> Trace:
        corpus = shared.chosen_texts(
            texts, texts_column, texts_encoding or encoding, mix, skip_overlong, lengths, ruler
        )
        return import_trace(
            file,
            Columns(**given),
            Window(start_s, duration_s, limit),
            contents=corpus or parse_rule(lengths or "keep"),
            rate=rate,
            load=load,
            strip_with=ruler if strip_texts else None,
            seed=seed,
        )

    shared.save(build, out, manifest, force, as_json)
