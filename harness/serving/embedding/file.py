"""A file of texts to a NumPy file with a row for each."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.measuring.trials.contender import ContenderResolver
from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.model.tokenizer import MOST_CHARACTERS, Tokenizer
from harness.scheduling.policy import Policy
from harness.serving.embedding.partial import Checkpoint, PartialOutput, ids_path
from harness.serving.embedding.source import Entry, Feed, Source
from harness.serving.embedding.texts import Method, Offline, Tally, refusal_cause
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError, warn
from harness.system.inputs import can_read_twice, iter_lines
from harness.system.messages import counted
from harness.system.outputs import check_input

_SAMPLED = 12
_BATCH_MARGIN = 4
"""Another batch may move a vector so many times as far as the one that was tried did."""


@dataclass(frozen=True)
class Embedded:
    out: str
    rows: int
    dimensions: int
    manifest: str
    manifest_digest: str
    prompt_name: str | None
    prompt: str
    """What was put before each text."""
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
    text_column: str | tuple[str, ...] | None
    ids: str | None
    """The file of IDs."""

    def sentences(self, manifest: Manifest) -> Iterator[str]:
        if self.not_packed_because and self.engine == DEFAULT_ENGINE:
            yield f"Manifest {self.manifest} cannot be packed: {self.not_packed_because}."
        if self.prompt:
            yield f"Put the prompt {self.prompt!r} before each text."
        if self.truncated:
            truncated = counted(self.truncated, "text" if self.text_column else "line")
            yield f"Truncated {truncated} to {manifest.max_length} tokens."
        if self.resumed_rows:
            yield f"Resumed after {counted(self.resumed_rows, 'row')}."
        if self.ids:
            yield f"Wrote each row's ID to {self.ids}."
        method = {
            "packed": "without padding",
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


class _Sample:
    """A few finished texts to embed again: some evenly spread, and the longest."""

    def __init__(self, rows: int) -> None:
        self._wanted = {(rows - 1) * n // (_SAMPLED - 1) for n in range(_SAMPLED)}
        self._found: dict[int, str] = {}
        self._seen, self._longest = 0, (0, "")

    def add(self, entries: list[Entry]) -> None:
        for place, entry in enumerate(entries, self._seen):
            if place in self._wanted:
                self._found[place] = entry.text
            if not place or len(entry.text) > len(self._longest[1]):
                self._longest = place, entry.text
        self._seen += len(entries)

    def is_unchanged(self, offline: Offline, kept: Floats, tolerance: float) -> bool:
        """Tell whether the texts get their kept rows again, but for what batching may change."""
        places, texts = zip(*self._found.items(), self._longest, strict=True)
        expected = kept[list(places)]
        with warnings.catch_warnings(action="ignore"):  # Those are for the whole input.
            together = np.concatenate([*offline.vectors(texts)])
            alone = np.concatenate([block for text in texts for block in offline.vectors([text])])
        if alone.shape != expected.shape:
            return False
        rounding = tolerance * max(1, np.abs(expected).max())
        allowed = max(rounding, _BATCH_MARGIN * np.abs(together - alone).max())
        return bool(np.abs(alone - expected).max() <= allowed)


def embed_file(
    texts: Source,
    out: Path,
    manifest: Manifest,
    *,
    policy: Policy | None = None,
    policy_name: str | None = None,
    engine: str = DEFAULT_ENGINE,
    prompt_name: str | None = None,
    threads: int | None = None,
    resume: bool = False,
    force: bool = False,
    on_progress: Callable[[float, float | None], None] = lambda done, total: None,
) -> Embedded:
    """Embed a file. The manifest has the prompt that `prompt_name` chose as its prefix."""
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
            _check_settings(earlier, output, manifest, engine, prompt_name, policy_name, threads)
        tokenizer = Tokenizer(manifest)
        overlong = partial(_overlong, path=path, manifest=manifest, tokenizer=tokenizer)
        total = _survey(texts, overlong) if can_read_twice(path) else None
        feed = Feed(texts, overlong if total is None else lambda entry: None)
        keep_ids([])
        sample = _Sample(earlier.rows if earlier else 0)
        if earlier:
            for entries in feed.skip(output.rows(earlier)):
                keep_ids(entries)
                sample.add(entries)
            if feed.digest != earlier.input_digest:
                raise _differs(output, f"the first {earlier.rows:,} texts of {path} have changed")
            threads = threads or earlier.threads
        offline = Offline(manifest, tokenizer, threads, policy, policy_name, engine)
        opened = ContenderResolver(manifest, engine=engine).engine()
        if earlier and not sample.is_unchanged(offline, output.rows(earlier), opened.tolerance):
            raise InputError(
                f"--resume cannot go on from {output.folder}: engine {engine} gives other vectors "
                "for the finished texts than it did. Restore its code and weights, or start again "
                "with --force and without --resume."
            )
        done = Checkpoint(
            manifest_digest=manifest.digest,
            policy=policy_name,
            engine=engine,
            prompt_name=prompt_name,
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
        prompt_name=prompt_name,
        prompt=manifest.prefix if opened.applies_manifest else "",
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
    prompt_name: str | None,
    policy_name: str | None,
    threads: int | None,
) -> None:
    if earlier.manifest_digest != manifest.digest:
        cause = f"manifest {manifest.name} is not the one that was used"
        if earlier.prompt_name != prompt_name:
            had = earlier.prompt_name
            cause += f", or the prompt is not, which was {had}" if had else ", or the prompt is not"
        raise _differs(output, cause)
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
