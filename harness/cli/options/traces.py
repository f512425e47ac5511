"""What the `trace` commands share."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli.options.flags import panel
from harness.cli.output import output
from harness.core.cost import COUNTED_CHARACTERS
from harness.core.errors import InputError
from harness.files.doubts import warn
from harness.options.declared import OPTIONS

if TYPE_CHECKING:
    from harness.workloads.making import Texts
    from harness.workloads.trace import Trace

contents = panel("Lengths and texts")

Out = Annotated[
    Path, typer.Option(help="The trace to write, as JSON Lines; gzipped if it ends in .gz.")
]
ManifestName = Annotated[
    str, typer.Option("--manifest", help="The manifest that counts tokens and sets max_length.")
]
Seed = Annotated[int, typer.Option(help="The same seed gives the same trace.")]
TextsPaths = Annotated[
    list[Path] | None,
    contents(
        "Draw real texts from plain text, JSON Lines, CSV, SQuAD's layout, a BEIR folder "
        "or a folder of documents. Repeat it to join several.",
        "--texts",
    ),
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help=OPTIONS["encoding"].help)]
TextsColumn = Annotated[str | None, contents("The column of --texts that holds them.")]
Mix = Annotated[
    str | None, contents("The share of each class of --texts, as in question=0.8,passage=0.2.")
]
SkipOverlong = Annotated[
    bool, contents("Draw no text that exceeds the manifest's max_length.", "--skip-overlong")
]


class Ruler:
    """Counts tokens. The tokenizer is fetched at the first text, so lengths need no model."""

    def __init__(self, manifest: str) -> None:
        from harness.model.load import load_manifest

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


def chosen_texts(
    paths: list[Path] | None,
    column: str | None,
    encoding: str | None,
    mix: str | None,
    skip_overlong: bool,
    lengths: str | None,
    ruler: Ruler,
) -> "Texts | None":
    from harness.workloads.making import load_texts

    if paths and lengths:
        raise InputError("--texts and --lengths both say what the requests hold. Give one of them.")
    if not paths and (column or mix or skip_overlong):
        raise InputError("--mix, --texts-column and --skip-overlong need a corpus. Add --texts.")
    fits = ruler.fits if skip_overlong else None
    return load_texts(paths, mix, fits, column, encoding) if paths else None


def save(
    build: "Callable[[Ruler], Trace]", out: Path, manifest: str, force: bool, as_json: bool
) -> None:
    """Build a trace if `out` is free for it, write it there, and describe it."""
    from harness.files.atomic import own
    from harness.report.sections.trace import conclude
    from harness.workloads.summary import summarise
    from harness.workloads.writing import write_trace

    with own(out, force), output(as_json) as shown:
        ruler = Ruler(manifest)
        trace = build(ruler)
        summary = summarise(trace, ruler, ruler.max_length)
        write_trace(trace, out)
        conclude(shown.console, f"Wrote {out}:", summary)
        shown.document(lambda: summary)
