"""Every request of every trial as a row of CSV."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from harness.analysis.calls import call_names
from harness.analysis.metrics import is_counted, paused_ns
from harness.analysis.runs import Run, method_of
from harness.analysis.summary import Summary
from harness.core.request import NS_PER_MS, Outcome
from harness.report.text import printable

COLUMNS = (
    *("basis", "policy", "scenario", "round", "valid", "id", "class", "tokens"),
    *("outcome", "reason", "counted", "arrival_ms", "dispatch_ms", "end_ms"),
    *("queue_age_ms", "latency_ms", "worker", "batch", "batch_size", "occupied_positions"),
    *("paused_ms", "method", "clock", "call", "note"),
)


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
    """A spreadsheet takes a cell that starts like a formula for one, unless an apostrophe leads."""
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
            *(
                (batch.worker, place, len(batch.members), batch.width or length)
                if batch
                else (None,) * 4
            ),
            None if (ns := paused[index]) is None else ns / NS_PER_MS,
            *method,
            calls[index],
            batch and batch.note,
        )
