"""The `trace` commands: `make`, `import` and `show`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.cli.flags import Group, typed_values
from harness.cli.output import Force, Output, Shown
from harness.measuring.options import OPTIONS
from harness.system.errors import InputError, warn
from harness.system.inputs import COUNTED_CHARACTERS
from harness.system.outputs import own
from harness.traces.options import LogOptions, Recipe, Window
from harness.traces.trace import Trace, write_trace

if TYPE_CHECKING:
    from harness.traces.making import Texts
Out = Annotated[Path, "The trace to write, as JSON Lines; gzipped if it ends in .gz."]
ManifestName = Annotated[str, "The manifest that counts tokens and sets max_length."]
Seed = Annotated[int, "The same seed gives the same trace."]
Encoding = Annotated[str | None, OPTIONS["encoding"].help, "NAME"]
_PATTERN_FLAGS = {"cv": "gamma", "burst_size": "burst", "burst_spacing_ms": "burst"}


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


@dataclass(frozen=True)
class Contents:
    lengths: Annotated[
        str | None,
        "fixed:32, lognormal:median=40,sigma=0.8,max=256, histogram:FILE, or "
        "mixed:8-24=0.8,80-220=0.2 (the default of trace make). For a log's own lengths: keep (the "
        "default of trace import), clip:256 or scale:0.1,max=256.",
    ] = None
    texts: Annotated[
        list[Path] | None,
        "Draw real texts from plain text, JSON Lines, CSV, SQuAD's layout, a BEIR folder "
        "or a folder of documents. Repeat it to join several.",
    ] = None
    texts_column: Annotated[str | None, "The column of --texts that holds them."] = None
    mix: Annotated[str | None, "The share of each class, as in question=0.8,passage=0.2."] = None
    skip_overlong: Annotated[bool, "Draw no text that exceeds the manifest's max_length."] = False

    def corpus(self, counter: LazyCounter, encoding: str | None) -> "Texts | None":
        from harness.traces.making import load_texts

        if self.texts and self.lengths:
            raise InputError("--texts and --lengths both say what the requests hold. Give one.")
        if self.texts:
            fits = counter.fits if self.skip_overlong else None
            return load_texts(self.texts, self.mix, fits, self.texts_column, encoding)
        if self.texts_column or self.mix or self.skip_overlong:
            raise InputError("--mix, --texts-column and --skip-overlong need texts. Add --texts.")
        return None


def make(
    recipe: Annotated[Recipe, "Requests"],
    contents: Annotated[Contents, "Lengths and texts"],
    shown: Shown,
    out: Out,
    encoding: Encoding = None,
    seed: Seed = 0,
    manifest: ManifestName = "minilm",
    force: Force = False,
) -> None:
    """Generate a trace from an arrival pattern, and lengths or real texts."""
    from harness.traces.lengths import DEFAULT_LENGTHS, parse_lengths
    from harness.traces.making import make_trace

    for name, pattern in _PATTERN_FLAGS.items():
        if name in typed_values() and recipe.arrivals != pattern:
            raise InputError(
                f"--{name.replace('_', '-')} does not apply to {recipe.arrivals} arrivals. "
                f"Add --arrivals {pattern}."
            )
    if encoding and not contents.texts:
        raise InputError("--encoding is that of the files of --texts. Add --texts.")
    with own(out, force):
        counter = LazyCounter(manifest)
        texts = contents.corpus(counter, encoding)
        drawn = texts or parse_lengths(contents.lengths or DEFAULT_LENGTHS)
        _write(make_trace(recipe, drawn, seed), out, counter, shown)


def import_(
    file: Annotated[
        str,
        "A table in JSON Lines, JSON, CSV, TSV or Parquet; a log of serve, nginx, Apache, Envoy, "
        "Traefik, an AWS load balancer, Ollama or TEI; OpenTelemetry spans; an OpenAI batch file; "
        "or a built-in trace.",
    ],
    /,
    log: Annotated[LogOptions, "Reading the log"],
    window: Annotated[Window, "The window"],
    contents: Annotated[Contents, "Lengths and texts"],
    shown: Shown,
    out: Out,
    rate: Annotated[float | None, "Scale the times to this many requests a second."] = None,
    load: Annotated[float | None, "Scale the times to run this many times as fast."] = None,
    strip_texts: Annotated[bool, "Write lengths in place of texts, for a trace to share."] = False,
    texts_encoding: Annotated[str | None, "That of --texts, if it is not the log's."] = None,
    seed: Seed = 0,
    manifest: ManifestName = "minilm",
    force: Force = False,
) -> None:
    """Convert a request log to a trace: cut it, change its pace, map its lengths."""
    from harness.tools.logs.reading import import_trace
    from harness.traces.lengths import parse_rule

    if texts_encoding and not contents.texts:
        raise InputError("--texts-encoding is that of the files of --texts. Add --texts.")
    with own(out, force):
        counter = LazyCounter(manifest)
        texts = contents.corpus(counter, texts_encoding or log.encoding)
        rule = texts or parse_rule(contents.lengths or "keep")
        trace = import_trace(
            file, log, window, rule, rate, load, counter if strip_texts else None, seed
        )
        _write(trace, out, counter, shown)


def show(
    trace: Annotated[str, OPTIONS["trace"].help],
    /,
    shown: Shown,
    manifest: ManifestName = "minilm",
    encoding: Encoding = None,
) -> None:
    """Describe a trace: its count, duration, rate, burstiness and lengths."""
    from harness.tools.logs.reading import read_trace
    from harness.traces.summary import show_trace, summarise

    counter, found = LazyCounter(manifest), read_trace(trace, LogOptions(encoding=encoding))
    summary = summarise(found, counter, counter.max_length)
    show_trace(shown.console, found.name, summary)
    shown.document(lambda: summary)


def _write(trace: Trace, out: Path, counter: LazyCounter, shown: Output) -> None:
    from harness.traces.summary import conclude, summarise

    summary = summarise(trace, counter, counter.max_length)
    write_trace(trace, out)
    conclude(shown.console, f"Wrote {out}:", summary)
    shown.document(lambda: summary)


GROUP = Group(
    "Make a trace of requests, import one from a log, or describe one.",
    {"Commands": {"make": make, "import": import_, "show": show}},
)
