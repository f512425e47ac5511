"""A file of texts to a NumPy file with a row for each."""

import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from harness.core.engine import DEFAULT_ENGINE
from harness.core.errors import InputError
from harness.core.policy import Policy
from harness.core.words import counted
from harness.embed.feed import Feed
from harness.embed.partial import Checkpoint, PartialOutput, ids_path
from harness.embed.source import Entry, Source
from harness.embed.texts import Method, Offline, Tally, refusal_cause
from harness.files.atomic import check_input
from harness.files.decode import can_read_twice, iter_lines
from harness.files.doubts import warn
from harness.model.manifest import Manifest
from harness.model.tokenizer import MOST_CHARACTERS, Tokenizer


@dataclass(frozen=True)
class Embedded:
    out: str
    rows: int
    dimensions: int
    manifest: str
    manifest_digest: str
    engine: str
    method: Method
    not_packed_because: str | None
    policy: str | None
    threads: int
    truncated: int
    batches: int
    used_positions: int
    occupied_positions: int
    padding_share: float
    elapsed_ms: float
    """From the first line read to the last row written. Loading the model comes before."""
    resumed_rows: int
    """Those that an earlier run had finished. They count in all figures but the time."""
    text_column: str | None
    ids: str | None
    """The file of IDs."""

    def sentences(self, manifest: Manifest) -> Iterator[str]:
        if self.not_packed_because and self.engine == DEFAULT_ENGINE:
            yield f"Manifest {self.manifest} cannot be packed: {self.not_packed_because}."
        if self.policy and manifest.dtype == "int8" and self.batches < self.rows:
            yield (
                "Warning: a stock int8 graph's vectors may depend on their batch. "
                "Leave out --policy for vectors that do not."
            )
        if self.truncated:
            truncated = counted(self.truncated, "text" if self.text_column else "line")
            yield f"Truncated {truncated} to {manifest.max_length} tokens."
        if self.resumed_rows:
            yield f"Resumed after {counted(self.resumed_rows, 'row')}."
        if self.ids:
            yield f"Wrote each row's ID to {self.ids}."
        method = {
            "packed": "packed",
            "padded": f"in length-sorted batches with {self.padding_share:.1%} padding",
            "one-by-one": "one by one, since this graph's vectors depend on their batch",
            "policy": f"under policy {self.policy} with {self.padding_share:.1%} padding",
        }[self.method]
        if self.engine != DEFAULT_ENGINE:
            yield f"Engine: {self.engine}."
        yield (
            f"Wrote {counted(self.rows, 'vector')} of {self.dimensions} dimensions to {self.out} "
            f"in {self.elapsed_ms / 1000:,.2f} s on {counted(self.threads, 'thread')}, {method}."
        )


def embed_file(
    texts: Source,
    out: Path,
    manifest: Manifest,
    *,
    policy: Policy | None = None,
    policy_name: str | None = None,
    engine: str = DEFAULT_ENGINE,
    threads: int | None = None,
    resume: bool = False,
    force: bool = False,
    on_progress: Callable[[float, float | None], None] = lambda done, total: None,
) -> Embedded:
    path, id_column, output = texts.path, texts.id_column, PartialOutput(out)

    def keep_ids(entries: list[Entry]) -> None:
        if id_column:
            output.add_ids(entry.id or "" for entry in entries)

    with output.held(force, resume):
        check_input(path)
        if not path.exists() or path.is_dir():
            next(iter_lines(path))  # Raises the reader's own message, before any download.
        earlier = _earlier_work(output, resume, force)
        if earlier:
            _check_settings(earlier, output, manifest, engine, policy_name, threads)
        tokenizer = Tokenizer(manifest)
        overlong = partial(_overlong, path=path, manifest=manifest, tokenizer=tokenizer)
        total = _survey(texts, overlong) if can_read_twice(path) else None
        feed = Feed(texts, overlong if total is None else lambda entry: None)
        keep_ids([])
        if earlier:
            for entries in feed.skip(earlier.rows):
                keep_ids(entries)
            if feed.digest != earlier.input_digest:
                raise _differs(output, f"the first {earlier.rows:,} texts of {path} have changed")
            threads = threads or earlier.threads
        offline = Offline(manifest, tokenizer, threads, policy, policy_name, engine)
        done = Checkpoint(
            manifest_digest=manifest.digest,
            policy=policy_name,
            engine=engine,
            threads=offline.threads,
        )
        done = replace(earlier or done, threads=offline.threads)
        before, resumed_rows, started = done.tally, done.rows, time.perf_counter()
        for entries, block, tally in feed.embed(
            offline, lambda count: on_progress(resumed_rows + count, total)
        ):
            tally = Tally(*map(sum, zip(astuple(before), astuple(tally), strict=True)))
            done = replace(done, input_digest=feed.digest, dimensions=block.shape[1], tally=tally)
            output.add(block, done)
            keep_ids(entries)
        done = replace(done, dimensions=done.dimensions or offline.dimensions())
        output.publish(done)
    tally = done.tally
    return Embedded(
        out=str(out),
        rows=done.rows,
        dimensions=done.dimensions,
        manifest=manifest.name,
        manifest_digest=manifest.digest,
        engine=engine,
        method=offline.method,
        not_packed_because=offline.not_packed_because,
        policy=policy_name,
        threads=offline.threads,
        truncated=tally.truncated,
        batches=tally.batches,
        used_positions=tally.used_positions,
        occupied_positions=tally.occupied_positions,
        padding_share=1 - tally.used_positions / tally.occupied_positions if done.rows else 0.0,
        elapsed_ms=(time.perf_counter() - started) * 1000,
        resumed_rows=resumed_rows,
        text_column=texts.text_column,
        ids=str(ids_path(out)) if id_column else None,
    )


def _earlier_work(output: PartialOutput, resume: bool, force: bool) -> Checkpoint | None:
    if resume and output.exists():
        return output.load()
    if output.exists() and not force:
        raise InputError(
            f"{output.folder} holds rows from a run that did not finish. Add --resume to go on "
            "from there, or --force to start again."
        )
    output.discard()
    return None


def _check_settings(
    earlier: Checkpoint,
    output: PartialOutput,
    manifest: Manifest,
    engine: str,
    policy_name: str | None,
    threads: int | None,
) -> None:
    if earlier.manifest_digest != manifest.digest:
        raise _differs(output, f"manifest {manifest.name} is not the one that was used")
    if earlier.engine != engine:
        raise _differs(output, f"the earlier run had --engine {earlier.engine}")
    if earlier.policy != policy_name:
        had = f"--policy {earlier.policy}" if earlier.policy else "no --policy"
        raise _differs(output, f"the earlier run had {had}")
    if threads and threads != earlier.threads:
        warn(
            f"--threads was {earlier.threads} before. Another number can form other batches, so "
            "the last digits may differ from those of an unbroken run."
        )


def _differs(output: PartialOutput, cause: str) -> InputError:
    return InputError(
        f"--resume cannot go on from {output.folder}: {cause}. Give the same input and flags as "
        "before, or start again with --force and without --resume."
    )


def _overlong(entry: Entry, path: Path, manifest: Manifest, tokenizer: Tokenizer) -> str | None:
    # A token takes a byte or more, so shorter texts need no tokenising. The run checks them all.
    room = manifest.max_length - tokenizer.min_length
    room = room if manifest.overlong == "reject" else MOST_CHARACTERS
    if len(entry.text.encode(errors="replace")) < room:
        return None
    (tokens,) = tokenizer.encode([entry.text])
    return f"{path}, {entry.place}: {refusal_cause(tokens, manifest)}" if tokens.refusal else None


def _survey(texts: Source, overlong: Callable[[Entry], str | None]) -> int:
    """Count the texts, and find overlong ones before any work is spent on the others."""
    count, refused, first = 0, 0, ""
    for entry in texts:
        count += 1
        if fault := overlong(entry):
            refused, first = refused + 1, first or fault
    if refused:
        more = f" In all, {counted(refused, texts.noun)} are too long."
        raise InputError(first + more * (refused > 1))
    return count
