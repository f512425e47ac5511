"""The commands that make vectors to keep: `serve` and `embed`."""

import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from harness.cli.flags import Typed
from harness.cli.output import Force, Shown, progress, remark
from harness.cli.trace import Encoding
from harness.measuring.given_options import checked, complete, taken_by
from harness.measuring.options import OPTIONS, Options
from harness.report.text import printable, say
from harness.scheduling.request import BANDS
from harness.scheduling.specs import handed, split_contender
from harness.system.errors import InputError, missing_extra
from harness.system.outputs import own

if TYPE_CHECKING:
    from harness.serving.batcher import Replica

_SET_BY_RESULT = ("policies", "slo", "workers", "threads", "batch_timeout_ms")


def serve(typed: Typed) -> int:
    """Serve a policy to OpenAI's clients at /v1/embeddings, and to TEI's at /embed.

    If BATCH_BUDGET_API_KEY is set, callers must send that key.
    """
    options = complete("serve", checked("serve", typed, as_flags=True))
    try:
        from harness.serving.server import lifecycle
    except ModuleNotFoundError as error:
        raise missing_extra("serve", "http") from error

    if (record := options.record) is not None:
        if record.suffix != ".jsonl":
            raise InputError(f"--record {record}: a recording is JSON Lines. Name a .jsonl file.")
        if options.access_log is not None and options.access_log.resolve() == record.resolve():
            raise InputError(f"--record and --access-log both name {record}. Give each its own.")

    def announce(url: str) -> None:
        remark(batcher.cost_model)
        if options.slo and "limits" not in handed(type(batcher.contender.policy)):
            remark("This policy ignores --slo, which only sets the histogram buckets in /metrics.")
        limited = batcher.limits.classes if batcher.limits else {}
        if named := ", ".join(name for name in limited if name not in BANDS):
            remark(f"The limits on {named} hold only for calls that name that class.")
        if options.prompt_name is None:
            try:
                batcher.contender.engine.check_prompt(None)
            except InputError as error:
                remark(f"Calls that name no prompt will be refused, as {error}")
        served = f"Serving {batcher.model} with policy {batcher.contender.spec} at {url}"
        is_logging = str(options.access_log) == "-"
        print(printable(served), file=sys.stderr if is_logging else sys.stdout, flush=True)

    with own(record, options.force, flag="--record") if record else nullcontext():
        batcher = _batcher(options, typed)
        return 130 if lifecycle.serve(batcher, options, announce, remark) == signal.SIGINT else 0


def _batcher(options: Options, typed: dict[str, Any]) -> "Replica":
    from harness.serving.batcher import Replica

    keywords = {name: value for name, value in typed.items() if name in taken_by("Batcher")}
    if options.result is not None:
        for name in sorted(typed.keys() & _SET_BY_RESULT):
            raise InputError(
                f"{OPTIONS[name].flag} does not go with --from, which serves what was measured. "
                "Leave one of them out."
            )
        return Replica.from_result(
            options.result, **keywords, warn=lambda warning: remark(f"Warning: {warning}")
        )
    policy = keywords.pop("policies", None)
    for name, value in vars(split_contender(policy)[1]).items() if policy else ():
        if value and name in typed:
            raise InputError(f"--policy {policy} sets {name} too. Leave out {OPTIONS[name].flag}.")
    return Replica(policy, **keywords)


def embed(
    file: Annotated[Path, "One text a line, or a table with --text-column; - is standard input."],
    /,
    typed: Typed,
    shown: Shown,
    out: Annotated[Path, "The .npy file to write."],
    text_column: Annotated[
        list[str] | None,
        "Read this column of CSV, TSV, JSON Lines, JSON or Parquet. Repeat it to join several with "
        "a space.",
    ] = None,
    missing_as_empty: Annotated[bool, "Take a missing text for the empty text."] = False,
    id_column: Annotated[str | None, "Write this one beside the vectors, as OUT.ids.txt."] = None,
    no_header: Annotated[bool, "The first row is data. Give columns by position, from 1."] = False,
    quoting: Annotated[
        Literal["csv", "none"] | None,
        "Whether quotation marks enclose cells, as in CSV, or are part of the texts. Default: what "
        "the file shows.",
    ] = None,
    encoding: Encoding = None,
    resume: Annotated[bool, "Go on from the rows that an unfinished run has kept."] = False,
    force: Force = False,
) -> None:
    """Embed a file: a float32 row for each line or cell, in order. A blank is the empty text."""
    from harness.serving.embedding.file import embed_file
    from harness.serving.embedding.source import Source
    from harness.traces.tables.reading import TABLE_SUFFIXES

    options = complete("embed", checked("embed", typed, as_flags=True))
    if out.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".parquet", ".npz"):
        raise InputError(f"--out {out}: embed writes NumPy's format. Name the file .npy.")
    path = Path("/dev/stdin") if str(file) == "-" else file
    columns = text_column and (text_column[0] if len(text_column) == 1 else tuple(text_column))
    source = Source(
        path, columns or None, id_column, encoding, no_header, quoting, missing_as_empty
    )
    with progress("Embedding") as on_progress:
        document, sentences = embed_file(
            source,
            out,
            options.first_manifest,
            policy=typed.get("policies"),
            engine=str(options.first_engine),
            prompt_name=options.prompt_name,
            threads=options.threads,
            resume=resume,
            force=force,
            on_progress=on_progress,
        )
    shown.document(lambda: {"format": 1, **document})
    for sentence in sentences:
        say(shown.console, sentence)
