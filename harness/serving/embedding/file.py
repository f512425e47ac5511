"""A file of texts to a NumPy file with a row for each.

Work is done and kept in whole windows, so a resumed run forms an unbroken run's batches.
"""

import hashlib
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.model.tokenizer import MOST_CHARACTERS
from harness.serving.embedding.partial import Checkpoint, PartialOutput, ids_path
from harness.serving.embedding.source import Source
from harness.serving.embedding.texts import Entry, Offline, RecentTexts, windows
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError, warn
from harness.system.inputs import can_read_twice, iter_lines
from harness.system.messages import counted
from harness.system.outputs import check_input

_SAMPLED = 12
_BATCH_MARGIN = 4
"""Another batch may move a vector so many times as far as the one that was tried did."""
_AS_BEFORE = "Give the same input and flags as before."


def embed_file(
    source: Source,
    out: Path,
    manifest: str | Path | Manifest,
    *,
    policy: str | None = None,
    engine: str = DEFAULT_ENGINE,
    prompt_name: str | None = None,
    threads: int | None = None,
    resume: bool = False,
    force: bool = False,
    on_progress: Callable[[float, float | None], None] = lambda done, total: None,
) -> tuple[dict[str, Any], list[str]]:
    """Embed a file. Returns what was done: as the document of `--json`, and in sentences."""
    path, output, digest, recent = source.path, PartialOutput(out), hashlib.sha256(), RecentTexts()

    def note_finished(window: list[Entry]) -> None:
        for entry in window:
            data = entry.text.encode(errors="surrogatepass")
            digest.update(b"%d:%b" % (len(data), data))
        if source.id_column:
            output.add_ids(entry.id or "" for entry in window)

    with output.held(force, resume):
        check_input(path)
        if not path.exists() or path.is_dir():
            next(iter_lines(path))  # Raises the reader's own message, before any download.
        earlier = output.earlier_work(force, resume)
        threads = threads or (earlier.threads if earlier else None)
        offline = Offline(manifest, threads, policy, engine, prompt_name)
        done = Checkpoint(
            manifest_digest=offline.manifest.digest,
            policy=policy,
            engine=engine,
            prompt_name=prompt_name,
            threads=offline.threads,
        )
        if earlier:
            _check_settings(earlier, done, output, offline.manifest.name)
        else:
            output.discard()
        total = _survey(source, offline) if can_read_twice(path) else None
        entries = iter(source)
        note_finished([])  # Even an empty table gets its file of IDs.
        if earlier:
            kept, done = output.rows(earlier), replace(earlier, threads=offline.threads)
            sample = _skip(entries, kept, recent, note_finished)
            if digest.hexdigest() != earlier.input_digest:
                cause = f"the first {earlier.rows:,} texts of {path} have changed."
                raise output.cannot_resume(f"{cause} {_AS_BEFORE}")
            if not _is_unchanged(offline, list(sample.values()), kept[list(sample)]):
                raise output.cannot_resume(
                    f"engine {engine} gives other vectors for the finished texts than it did. "
                    "Restore its code and weights."
                )
        method = offline.method  # It loads the model, which is not timed.
        resumed_rows, started = done.rows, time.perf_counter()
        for window, block, tally in offline.embed(
            entries, done.tally, recent, lambda count: on_progress(count, total)
        ):
            note_finished(window)
            done = replace(
                done, input_digest=digest.hexdigest(), dimensions=block.shape[1], tally=tally
            )
            output.add(block, done)
        done = replace(done, dimensions=done.dimensions or offline.dimensions())
        output.publish(done)
    tally, counts = done.tally, asdict(done.tally)
    is_unpacked = method in ("padded", "one-by-one")
    document = {
        "out": str(out),
        "rows": counts.pop("texts"),
        "dimensions": done.dimensions,
        "manifest": offline.manifest.name,
        "manifest_digest": done.manifest_digest,
        "prompt_name": prompt_name,
        "prompt": offline.manifest.prefix if offline.engine.applies_manifest else "",
        "engine": engine,
        "method": method,
        "not_packed_because": offline.engine.why_not_packed if is_unpacked else None,
        "policy": policy,
        "threads": done.threads,
        **counts,
        "padding_share": 1 - tally.used_positions / tally.occupied_positions if done.rows else 0.0,
        "elapsed_ms": (time.perf_counter() - started) * 1000,
        "resumed_rows": resumed_rows,
        "text_column": source.text_column,
        "ids": str(ids_path(out)) if source.id_column else None,
    }
    return document, list(_sentences(document, source.noun, offline.manifest.max_length))


def _sentences(done: dict[str, Any], noun: str, max_length: int) -> Iterator[str]:
    if done["engine"] != DEFAULT_ENGINE:
        yield f"Engine: {done['engine']}."
    elif done["not_packed_because"]:
        yield f"Manifest {done['manifest']} cannot be packed: {done['not_packed_because']}."
    if done["prompt"]:
        yield f"Put the prompt {done['prompt']!r} before each text."
    if done["truncated"]:
        yield f"Truncated {counted(done['truncated'], noun)} to {max_length} tokens."
    if done["resumed_rows"]:
        yield f"Resumed after {counted(done['resumed_rows'], 'row')}."
    if done["ids"]:
        yield f"Wrote each row's ID to {done['ids']}."
    method = {
        "packed": "without padding",
        "padded": f"in length-sorted batches with {done['padding_share']:.1%} padding",
        "one-by-one": "one by one, since this graph's vectors depend on their batch",
        "policy": f"under policy {done['policy']} with {done['padding_share']:.1%} padding",
    }[done["method"]]
    yield (
        f"Wrote {counted(done['rows'], 'vector')} of {done['dimensions']} dimensions to "
        f"{done['out']} in {done['elapsed_ms'] / 1000:,.2f} s on "
        f"{counted(done['threads'], 'thread')}, {method}."
    )


def _survey(source: Source, offline: Offline) -> int:
    """Count the texts, and find overlong ones before any work is spent on the others."""
    manifest, tokenizer = offline.manifest, offline.engine.model.tokenizer
    # A token takes a byte or more, so shorter texts need no tokenising. The run checks them all.
    room = manifest.max_length - tokenizer.min_length
    room = room if manifest.overlong == "reject" else MOST_CHARACTERS
    count, refused, first = 0, 0, None
    for entry in source:
        count += 1
        is_long = len(entry.text.encode(errors="replace")) >= room
        if is_long and (tokens := tokenizer.encode([entry.text])[0]).refusal:
            refused, first = refused + 1, first or offline.refusal(entry, tokens)
    if refused:
        more = f" In all, {counted(refused, source.noun)} are too long." if refused > 1 else ""
        raise InputError(f"{first}{more}")
    return count


def _check_settings(earlier: Checkpoint, now: Checkpoint, output: PartialOutput, name: str) -> None:
    causes = []
    if earlier.manifest_digest != now.manifest_digest:
        causes.append(f"manifest {name} is not the one that was used")
        if (had := earlier.prompt_name) != now.prompt_name:
            causes[0] += ", or the prompt is not" + (f", which was {had}" if had else "")
    for key in ("engine", "policy"):
        if (had := getattr(earlier, key)) != getattr(now, key):
            causes.append("the earlier run had " + (f"--{key} {had}" if had else f"no --{key}"))
    if causes:
        raise output.cannot_resume(f"{'; '.join(causes)}. {_AS_BEFORE}")
    if now.threads != earlier.threads:
        warn(
            f"--threads was {earlier.threads} before. Another number can form other batches, so "
            "the last digits may differ from those of an unbroken run."
        )


def _skip(
    entries: Iterator[Entry], kept: Floats, recent: RecentTexts, note: Callable[[list[Entry]], None]
) -> dict[int, str]:
    """Pass over the texts of the kept rows, and remember them as an unbroken run would.

    Returns a few to embed again, by row: some evenly spread, and the longest.
    """
    spread = {(len(kept) - 1) * n // (_SAMPLED - 1) for n in range(_SAMPLED)}
    sample, longest, rows = {}, (0, ""), enumerate(kept)
    for window in windows(islice(entries, len(kept))):
        note(window)
        for entry, (place, row) in zip(window, rows, strict=False):
            vector, _ = recent.recall(entry.text)
            vector[:] = row.tobytes()
            if place in spread:
                sample[place] = entry.text
            if len(entry.text) > len(longest[1]):
                longest = place, entry.text
    return dict([*sample.items(), longest])


def _is_unchanged(offline: Offline, texts: list[str], kept: Floats) -> bool:
    """Tell whether the texts get their kept rows again, but for what batching may change."""
    with warnings.catch_warnings(action="ignore"):  # Those are for the whole input.
        together = offline.vectors(texts)
        alone = np.concatenate([offline.vectors([text]) for text in texts])
    if alone.shape != kept.shape:
        return False
    rounding = offline.engine.tolerance * max(1, np.abs(kept).max())
    allowed = max(rounding, _BATCH_MARGIN * np.abs(together - alone).max())
    return bool(np.abs(alone - kept).max() <= allowed)
