"""The `trace` commands: `make`, `import` and `show`."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from harness.cli.flags import flag, panel
from harness.cli.output import Force, Json, output
from harness.measuring.options import OPTIONS
from harness.system.errors import InputError, warn
from harness.system.inputs import COUNTED_CHARACTERS

if TYPE_CHECKING:
    from harness.traces.making import Texts
    from harness.traces.trace import Trace
_contents = panel("Lengths and texts")
Out = Annotated[Path, flag("The trace to write, as JSON Lines; gzipped if it ends in .gz.")]
ManifestName = Annotated[
    str, flag("The manifest that counts tokens and sets max_length.", "--manifest")
]
Seed = Annotated[int, flag("The same seed gives the same trace.")]
TextsPaths = Annotated[
    list[Path] | None,
    _contents(
        "Draw real texts from plain text, JSON Lines, CSV, SQuAD's layout, a BEIR folder "
        "or a folder of documents. Repeat it to join several.",
        "--texts",
    ),
]
Encoding = Annotated[str | None, flag(OPTIONS["encoding"].help, metavar="NAME")]
TextsColumn = Annotated[str | None, _contents("The column of --texts that holds them.")]
Mix = Annotated[
    str | None, _contents("The share of each class of --texts, as in question=0.8,passage=0.2.")
]
SkipOverlong = Annotated[
    bool, _contents("Draw no text that exceeds the manifest's max_length.", "--skip-overlong")
]
_times = panel("Arrivals")
Unit = Literal["s", "ms", "us", "ns"]
_reading, _pace = panel("Reading the log"), panel("Window and pace")
app = typer.Typer(help="Make a trace of requests, import one from a log, or describe one.")


@app.command()
def make(
    out: Out,
    arrivals: Annotated[
        Literal["poisson", "gamma", "constant", "burst"],
        _times("The pattern of the arrival times."),
    ] = "poisson",
    rate: Annotated[float, _times("Requests a second, on average.")] = 20,
    requests: Annotated[
        int | None, _times("End after this many; 500 if there is no --duration-s.")
    ] = None,
    duration_s: Annotated[float | None, _times("End after this many seconds.")] = None,
    cv: Annotated[
        float | None, _times("Gamma's burstiness: 2 unless given; Poisson's is 1.")
    ] = None,
    burst_size: Annotated[int | None, _times("Requests in a burst: 8 unless given.")] = None,
    burst_spacing_ms: Annotated[
        float | None, _times("The gap within a burst: 1 unless given.")
    ] = None,
    call_size: Annotated[
        str | None,
        _times(
            "Texts in each call, which arrive together: 32, or a distribution written like "
            "--lengths, such as mixed:1=0.9,64=0.1."
        ),
    ] = None,
    utilisation: Annotated[
        float | None,
        _times("Have each run scale the times so that the baseline is this busy, as in 0.9."),
    ] = None,
    lengths: Annotated[
        str | None,
        _contents(
            "fixed:32, lognormal:median=40,sigma=0.8,max=256, histogram:FILE, or "
            "mixed:8-24=0.8,80-220=0.2 (the default)."
        ),
    ] = None,
    texts: TextsPaths = None,
    texts_column: TextsColumn = None,
    encoding: Encoding = None,
    mix: Mix = None,
    skip_overlong: SkipOverlong = False,
    output_lengths: Annotated[
        str | None,
        _contents("Tokens to generate, for generation simulate; written like --lengths."),
    ] = None,
    deadline_ms: Annotated[float | None, flag("Give each request this deadline.")] = None,
    seed: Seed = 0,
    manifest: ManifestName = "minilm",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Generate a trace from an arrival pattern, and lengths or real texts."""
    from harness.traces.lengths import DEFAULT_LENGTHS, parse_lengths
    from harness.traces.making import Arrivals, make_trace
    from harness.traces.trace import Trace

    if cv is not None and arrivals != "gamma":
        raise InputError(f"--cv does not apply to {arrivals} arrivals. Add --arrivals gamma.")
    if (burst_size, burst_spacing_ms) != (None, None) and arrivals != "burst":
        raise InputError(f"{arrivals} arrivals have no bursts to size. Add --arrivals burst.")
    if encoding and not texts:
        raise InputError("--encoding is that of the files of --texts. Add --texts.")

    def build(counter: LazyCounter) -> Trace:
        corpus = _chosen_texts(texts, texts_column, encoding, mix, skip_overlong, lengths, counter)
        return make_trace(
            Arrivals(
                arrivals,
                rate,
                Arrivals.cv if cv is None else cv,
                Arrivals.burst_size if burst_size is None else burst_size,
                Arrivals.burst_spacing_ms if burst_spacing_ms is None else burst_spacing_ms,
            ),
            corpus or parse_lengths(lengths or DEFAULT_LENGTHS),
            requests=500 if requests is None and duration_s is None else requests,
            duration_s=duration_s,
            seed=seed,
            call_sizes=parse_lengths(call_size, "--call-size", least=1) if call_size else None,
            output_lengths=(
                parse_lengths(output_lengths, "--output-lengths") if output_lengths else None
            ),
            deadline_ms=deadline_ms,
            utilisation=utilisation,
        )

    _save(build, out, manifest, force, as_json)


@app.command("import")
def import_(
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
    out: Out,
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
        _contents(
            "keep (the default), clip:256, scale:0.1,max=256, or a distribution of "
            "trace make, such as histogram:FILE."
        ),
    ] = None,
    texts: TextsPaths = None,
    texts_column: TextsColumn = None,
    texts_encoding: Annotated[
        str | None,
        _contents("The encoding of --texts, where it differs from --encoding.", metavar="NAME"),
    ] = None,
    mix: Mix = None,
    skip_overlong: SkipOverlong = False,
    strip_texts: Annotated[
        bool,
        _contents(
            "Write each text's length instead of the text, so that the trace can be shared.",
            "--strip-texts",
        ),
    ] = False,
    encoding: Encoding = None,
    seed: Seed = 0,
    manifest: ManifestName = "minilm",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Convert a request log to a trace: cut it, change its pace, map its lengths."""
    from harness.tools.logs.columns import LogOptions
    from harness.tools.logs.filters import Window
    from harness.tools.logs.reading import import_trace
    from harness.traces.lengths import parse_rule
    from harness.traces.trace import Trace

    if texts_encoding and not texts:
        raise InputError("--texts-encoding is that of the files of --texts. Add --texts.")
    given = {each.name: context.params[each.name] for each in fields(LogOptions)}
    given["decimal"] = {"point": ".", "comma": ",", None: None}[decimal]
    given["where"] = tuple(where or ())

    def build(counter: LazyCounter) -> Trace:
        corpus = _chosen_texts(
            texts, texts_column, texts_encoding or encoding, mix, skip_overlong, lengths, counter
        )
        return import_trace(
            file,
            LogOptions(**given),
            Window(start_s, duration_s, limit),
            contents=corpus or parse_rule(lengths or "keep"),
            rate=rate,
            load=load,
            strip_with=counter if strip_texts else None,
            seed=seed,
        )

    _save(build, out, manifest, force, as_json)


@app.command()
def show(
    trace: Annotated[str, typer.Argument(help=OPTIONS["trace"].help, show_default=False)],
    manifest: ManifestName = "minilm",
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Describe a trace: its count, duration, rate, burstiness and lengths."""
    from harness.tools.logs.columns import LogOptions
    from harness.tools.logs.reading import read_trace
    from harness.traces.summary import show_trace, summarise

    with output(as_json) as out:
        counter, found = LazyCounter(manifest), read_trace(trace, LogOptions(encoding=encoding))
        summary = summarise(found, counter, counter.max_length)
        show_trace(out.console, found.name, summary)
        out.document(lambda: summary)


class LazyCounter:
    """Counts tokens. The tokenizer is fetched at the first text, so lengths need no model."""

    def __init__(self, manifest: str) -> None:
        from harness.model.model import load_manifest

        self._manifest = load_manifest(manifest)
        self.max_length = self._manifest.max_length

    def count(self, text: str) -> int:
        if len(text) > COUNTED_CHARACTERS:
            warn(f"a text of over {COUNTED_CHARACTERS:,} characters has its tokens estimated.")
        return self._count(text)

    def fits(self, text: str) -> bool:
        return self._count(text) <= self.max_length

    @cached_property
    def _count(self) -> Callable[[str], int]:
        from harness.model.tokenizer import Tokenizer

        return lru_cache(100_000)(Tokenizer(self._manifest).count)


def _chosen_texts(
    paths: list[Path] | None,
    column: str | None,
    encoding: str | None,
    mix: str | None,
    skip_overlong: bool,
    lengths: str | None,
    counter: LazyCounter,
) -> "Texts | None":
    from harness.traces.making import load_texts

    if paths and lengths:
        raise InputError("--texts and --lengths both say what the requests hold. Give one of them.")
    if not paths and (column or mix or skip_overlong):
        raise InputError("--mix, --texts-column and --skip-overlong need a corpus. Add --texts.")
    fits = counter.fits if skip_overlong else None
    return load_texts(paths, mix, fits, column, encoding) if paths else None


def _save(
    build: "Callable[[LazyCounter], Trace]", out: Path, manifest: str, force: bool, as_json: bool
) -> None:
    """Build a trace if `out` is free for it, write it there, and describe it."""
    from harness.system.outputs import own
    from harness.traces.summary import conclude, summarise
    from harness.traces.trace import write_trace

    with own(out, force), output(as_json) as shown:
        counter = LazyCounter(manifest)
        trace = build(counter)
        summary = summarise(trace, counter, counter.max_length)
        write_trace(trace, out)
        conclude(shown.console, f"Wrote {out}:", summary)
        shown.document(lambda: summary)
