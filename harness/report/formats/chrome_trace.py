"""The Trace Event Format, which Perfetto opens. Its times are microseconds.

A process is one policy on one scenario, in the run with the median p95. Its threads are the
workers, with a slice for each batch, and another after each pause. Each request is an asynchronous
slice with its wait and its pauses inside.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from harness.analysis.calls import call_names
from harness.analysis.metrics import left_queue_ns, running_spans
from harness.analysis.runs import Run, method_of, typical_run
from harness.analysis.summary import Summary

Event = dict[str, Any]
_NS_PER_US = 1000


def write_chrome_trace(summary: Summary, file: BinaryIO) -> None:
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for number, event in enumerate(_events(summary)):
        file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]}\n")


def _events(summary: Summary) -> Iterator[Event]:
    result, pid = summary.result, 0
    for number, scenario in enumerate(result.scenarios):
        for policy, runs in summary.runs_at(number):
            run, pid = typical_run(runs), pid + 1
            name = f"{policy.label} on {scenario.name} ({result.basis})"
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
            labels = {"labels": "{}, {} clock".format(*method_of(result))}
            yield {"ph": "M", "pid": pid, "name": "process_labels", "args": labels}
            for events in (_batches(run, pid), _requests(run, pid), _counters(run)):
                yield from (event | {"pid": pid} for event in events)


def _batches(run: Run, pid: int) -> Iterator[Event]:
    scenario, batches = run.scenario, run.trial.batches or []
    workers = sorted({batch.worker for batch in batches})
    # Thread IDs are unique across processes, as a real system's are.
    tids = {worker: pid * 1000 + worker for worker in workers}
    for worker, tid in tids.items():
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": f"worker {worker}"}}
    for number, batch in enumerate(batches):
        size, used = len(batch.members), sum(scenario.length[index] for index in batch.members)
        shape = f"{size} × {batch.width}" if batch.width else f"{size} {batch.layout}"
        details = {
            "batch": number,
            "members": [scenario.id[index] for index in batch.members],
            "used_positions": used,
            "occupied_positions": size * batch.width if batch.width else used,
            "failure": batch.failure,
            "note": batch.note,
        }
        names = [shape, *(f"{shape}, resumed after layer {p.layers_done}" for p in batch.pauses)]
        for name, (start_ns, end_ns) in zip(names, running_spans(run.trial, batch), strict=True):
            times = {"ts": start_ns / _NS_PER_US, "dur": (end_ns - start_ns) / _NS_PER_US}
            yield {
                "ph": "X",
                "tid": tids[batch.worker],
                "cat": "batch",
                "name": name,
                **times,
                "args": details,
            }


def _requests(run: Run, pid: int) -> Iterator[Event]:
    scenario, trial, calls = run.scenario, run.trial, call_names(run.scenario)
    for index, left_ns in enumerate(left_queue_ns(trial)):
        arrival_ns = scenario.arrival_ns[index]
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
        if trial.batches is not None and left_ns > arrival_ns:
            yield own | {"ph": "b", "name": "waiting", "ts": arrival_ns / _NS_PER_US}
            yield own | {"ph": "e", "name": "waiting", "ts": left_ns / _NS_PER_US}
        batch = trial.batch_of(index)
        for pause in batch.pauses if batch else ():
            if pause.start_ns < (end_ns := min(pause.end_ns, trial.end_ns[index])):
                yield own | {"ph": "b", "name": "paused", "ts": pause.start_ns / _NS_PER_US}
                yield own | {"ph": "e", "name": "paused", "ts": end_ns / _NS_PER_US}
        yield own | {"ph": "e", "ts": trial.end_ns[index] / _NS_PER_US}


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
