"""Writing a result as a page, as Markdown, as CSV or as a Chrome trace.

In a Chrome trace, which Perfetto opens, a process is one policy on one scenario, in the run with
the median p95. Its threads are the workers, with a slice for each batch, and another after each
pause. Each request is an asynchronous slice with its wait and its pauses inside.
"""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from harness.measuring.display.outline import page
from harness.measuring.metrics.metrics import (
    call_names,
    is_counted,
    left_queue_ns,
    paused_ns,
    running_spans,
)
from harness.measuring.metrics.runs import Run, typical_run
from harness.measuring.records.provenance import method_of
from harness.measuring.records.store import EXPORTS, FILE_NAME
from harness.measuring.verdict.summary import Summary
from harness.report.html import render
from harness.report.markdown import markdown
from harness.report.page import Page
from harness.report.text import printable
from harness.scheduling.request import NS_PER_MS, Outcome
from harness.system.errors import InputError
from harness.system.outputs import atomic_writer, write_atomically

COLUMNS = (
    *("basis", "policy", "scenario", "round", "valid", "id", "class", "tokens"),
    *("outcome", "reason", "counted", "arrival_ms", "dispatch_ms", "end_ms"),
    *("queue_age_ms", "latency_ms", "worker", "batch", "batch_size", "occupied_positions"),
    *("paused_ms", "method", "clock", "call", "note"),
)
Event = dict[str, Any]
_NS_PER_US = 1000
_BY_SUFFIX = {Path(name).suffix: format_ for format_, name in EXPORTS.items()}


def write_requests(summary: Summary, file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    for contender in summary.contenders:
        for run in contender.runs:
            rows = request_rows(summary, run)
            writer.writerows([_inert(c) if type(c) is str else c for c in row] for row in rows)
    text.detach()


@lru_cache(maxsize=256)
def _inert(text: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would take for a formula."""
    text = printable(text)
    risky = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@", "'"))
    return f"'{text}" if risky else text


def request_rows(summary: Summary, run: Run) -> Iterator[tuple[object, ...]]:
    """The cells of `COLUMNS`, with every text as it is."""
    label, method = summary.labels[run.trial.policy], method_of(summary.result)
    head = (summary.result.basis, label, run.scenario.name, run.trial.round, int(run.valid))
    scenario, trial, paused = run.scenario, run.trial, paused_ns(run.trial)
    calls = call_names(scenario)
    for index, arrival_ns in enumerate(scenario.arrival_ns):
        length, place = scenario.length[index], trial.batch[index]
        outcome, reason = trial.outcome[index], trial.reason[index]
        dispatch_ns, end_ns = trial.dispatch_ns[index], trial.end_ns[index]
        batch = trial.batch_of(index)
        shape = batch and (batch.worker, place, len(batch.members), batch.width or length)
        yield (
            *head,
            scenario.id[index],
            scenario.class_name[index],
            length,
            outcome.value,
            reason,
            int(is_counted(outcome, reason)),
            arrival_ns / NS_PER_MS,
            None if dispatch_ns is None else dispatch_ns / NS_PER_MS,
            end_ns / NS_PER_MS,
            None if dispatch_ns is None else (dispatch_ns - arrival_ns) / NS_PER_MS,
            run.took_ms(index) if outcome is Outcome.COMPLETED else None,
            *(shape or [None] * 4),
            None if (ns := paused[index]) is None else ns / NS_PER_MS,
            *method,
            calls[index],
            batch and batch.note,
        )


def batch_rows(run: Run) -> Iterator[dict[str, Any]]:
    for number, batch in enumerate(run.batches):
        size, used = len(batch.members), run.tokens(batch.members)
        yield {
            "batch": number,
            "worker": batch.worker,
            "size": size,
            "layout": batch.layout,
            "width": batch.width,
            "used_positions": used,
            "occupied_positions": size * batch.width if batch.width else used,
            "start_ms": batch.dispatch_ns / NS_PER_MS,
            "end_ms": None if batch.end_ns is None else batch.end_ns / NS_PER_MS,
            "busy_ms": batch.busy_ns / NS_PER_MS,
            "pauses": len(batch.real_pauses),
            "failure": batch.failure,
            "note": batch.note,
        }


def write_chrome_trace(summary: Summary, file: BinaryIO) -> None:
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for number, event in enumerate(_events(summary)):
        file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]}\n")


def _events(summary: Summary) -> Iterator[Event]:
    result, pid = summary.result, 0
    for number, scenario in enumerate(result.scenarios):
        for each in summary.at(number):
            run, pid = typical_run(each.runs), pid + 1
            name = f"{each.label} on {scenario.name} ({result.basis})"
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
            labels = {"labels": "{}, {} clock".format(*method_of(result))}
            yield {"ph": "M", "pid": pid, "name": "process_labels", "args": labels}
            for events in (_batches(run, pid), _requests(run, pid), _counters(run)):
                yield from (event | {"pid": pid} for event in events)


def _batches(run: Run, pid: int) -> Iterator[Event]:
    # Thread IDs are unique across processes, as a real system's are.
    tids = {worker: pid * 1000 + worker for worker in sorted({b.worker for b in run.batches})}
    for worker, tid in tids.items():
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": f"worker {worker}"}}
    for batch, row in zip(run.batches, batch_rows(run), strict=True):
        shape = f"{row['size']} × {batch.width}" if batch.width else f"{row['size']} {batch.layout}"
        row["members"] = [run.scenario.id[index] for index in batch.members]
        own = {"ph": "X", "tid": tids[batch.worker], "cat": "batch", "args": row}
        names = [shape, *(f"{shape}, resumed after layer {p.layers_done}" for p in batch.pauses)]
        for name, (start_ns, end_ns) in zip(names, running_spans(run.trial, batch), strict=True):
            times = {"ts": start_ns / _NS_PER_US, "dur": (end_ns - start_ns) / _NS_PER_US}
            yield own | {"name": name, **times}


def _requests(run: Run, pid: int) -> Iterator[Event]:
    scenario, trial, calls = run.scenario, run.trial, call_names(run.scenario)
    for index, left_ns in enumerate(left_queue_ns(trial)):
        arrival_ns, end_ns = scenario.arrival_ns[index], trial.end_ns[index]
        details = {
            "id": scenario.id[index],
            "call": calls[index],
            "tokens": scenario.length[index],
            "outcome": trial.outcome[index],
            "reason": trial.reason[index],
            "batch": trial.batch[index],
        }
        # Viewers group asynchronous slices by name, so this gives each class a track.
        name = f"class {scenario.class_name[index]}"
        own = {"cat": "request", "id": f"{pid:x}{index:08x}", "tid": pid, "name": name}
        yield own | {"ph": "b", "ts": arrival_ns / _NS_PER_US, "args": details}
        inside = [] if trial.batches is None else [("waiting", arrival_ns, left_ns)]
        if batch := trial.batch_of(index):
            inside += [("paused", p.start_ns, min(p.end_ns, end_ns)) for p in batch.pauses]
        for part, since_ns, until_ns in inside:
            if since_ns < until_ns:
                yield own | {"ph": "b", "name": part, "ts": since_ns / _NS_PER_US}
                yield own | {"ph": "e", "name": part, "ts": until_ns / _NS_PER_US}
        yield own | {"ph": "e", "ts": end_ns / _NS_PER_US}


def _counters(run: Run) -> Iterator[Event]:
    changes = Counter(run.scenario.arrival_ns)
    changes.subtract(left_queue_ns(run.trial))
    depth = 0
    for time_ns, change in sorted(changes.items()):
        depth += change
        yield {"ph": "C", "name": "queue", "ts": time_ns / _NS_PER_US, "args": {"depth": depth}}
    if (memory := run.trial.memory) is not None:
        for time_ms, rss_mb in zip(memory.time_ms, memory.rss_mb, strict=False):
            yield {"ph": "C", "name": "RSS", "ts": time_ms * 1000, "args": {"MB": rss_mb}}


def choose_target(source: Path, out: Path | None, format_: str | None) -> tuple[Path, str]:
    """The path and the format of an export."""
    if out is None:
        stored, format_ = source / FILE_NAME if source.is_dir() else source, format_ or "html"
        prefix = "" if stored.name == FILE_NAME else f"{stored.stem}-"
        return stored.with_name(prefix + EXPORTS[format_]), format_
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    format_ = format_ or _BY_SUFFIX.get(out.suffix.lower())
    if format_ is None:
        raise InputError(
            f"--out {out} does not say which format to write. End it in one of "
            f"{', '.join(_BY_SUFFIX)}, or give --format."
        )
    return out, format_


def page_format(out: Path) -> str:
    """Choose a comparison's format by its suffix. It has a page and Markdown alone."""
    if out.is_dir() or out.suffix.lower() not in (".html", ".md"):
        raise InputError(f"--out {out} is not a page. Name a file that ends in .html or .md.")
    return _BY_SUFFIX[out.suffix.lower()]


def export(page: Page[Any], path: Path, format_: str = "html") -> None:
    if format_ in ("html", "markdown"):
        write_atomically(path, (render if format_ == "html" else markdown)(page).encode())
    elif not isinstance(page.subject, Summary) or not page.subject.result.trials:
        raise InputError(
            f"this result keeps no record of each request, which {format_} needs. "
            "Write html or markdown, or take its figures from --json."
        )
    else:
        with atomic_writer(path) as file:
            (write_requests if format_ == "csv" else write_chrome_trace)(page.subject, file)


def write_report(summary: Summary, path: Path) -> None:
    export(page(summary), path)
