"""The workers over time: each batch with its members and its padding, and each request's wait."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.measuring.display.story import describe_outcome, describe_pause, describe_size
from harness.measuring.metrics.metrics import batch_end_ns, running_spans
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run, ending
from harness.measuring.records.result import Scenario
from harness.report.chart import (
    DOTTED,
    FAILURE,
    INK,
    MUTED,
    PADDING,
    PAUSED,
    Chart,
    Key,
    Look,
    Panel,
    Plotly,
)
from harness.report.plot import Bars, axis, frame, literal, marks, scatter
from harness.report.text import number, printable, shorten
from harness.scheduling.request import NS_PER_MS, Outcome
from harness.scheduling.trial import BatchRecord
from harness.system.messages import counted

_REQUESTS_IN_VIEW = 16
_ROWS_PX, _WORKER_PX, _MOST_WORKERS_PX, _AXIS_PX = 124, 14, 112, 30
_BUSY_SPANS, _SPANS_OF_A_WAIT = 500, 50
_BEFORE_A_SLOW_ONE = 7
_MOST_MEMBERS = 1024
_MOST_WRONG = 20
_CLASS_SHAPES = ("triangle-right", "hourglass", "diamond-tall", "triangle-left")
_WAITING, _PADDING = Key("waiting", dash=DOTTED), Key("padding", "block", PADDING)
_PAUSED = Key("paused between layers", "strip", PAUSED)
_LOST, _WRONG = Key("not completed", "x-thin", FAILURE), Key("wrong vector", "hexagram", FAILURE)


@dataclass(frozen=True)
class _Block:
    """A batch, or a request that was in none. It keeps its rows from `start_ns` to `end_ns`."""

    members: list[int]
    start_ns: int
    end_ns: int
    batch: BatchRecord | None = None
    place: int = -1
    """The batch's, in the trial."""


def timeline_chart(
    runs: Sequence[tuple[Look, Run]], most_requests: int, objective: Objective
) -> Chart:
    scenario = runs[0][1].scenario
    size, focus = len(scenario.id), _busiest(scenario)
    first = max(0, min(focus.start - most_requests // 4, size - most_requests))
    window = range(first, min(size, first + most_requests))
    focus = range(focus.start, min(focus.stop, window.stop))
    # At first a typical policy's batches fill the view, whatever the slowest one does.
    views = sorted((_extent_ms(run, focus) for _, run in runs), key=lambda ends: ends[1])
    view = views[len(views) // 2]
    drawn = [_blocks(run, window, most_requests) for _, run in runs]
    every = [block for blocks in drawn for block in blocks]
    span = _with_margin_ms(min(b.start_ns for b in every), max(b.end_ns for b in every))
    view = max(view[0], span[0]), min(view[1], span[1])
    batched = any(run.trial.batches is not None for _, run in runs)

    legend = [Key("from arrival to answer", "block", MUTED)]
    caption = "Each bar is one request, as the client saw it. A client cannot see batches."
    if batched:
        legend = [_WAITING, Key("real tokens, in the policy's colour", "block", MUTED)]
        caption = (
            "Each box is a batch, from its start to its end, with a row for each request. The "
            "dotted line is the request's wait in the queue; where rows are dense, only some have "
            "theirs drawn."
        )
    if len(window) < size:
        caption += (
            f" Only requests {window.start + 1:,} to {window.stop:,} of {size:,} are drawn, around "
            "the densest arrivals, and each policy's slowest. The Chrome trace has them all."
        )
        caption += " A worker is pale while it runs the others." if batched else ""
    panels = [
        _panel(look, run, blocks, window, view, objective)
        for (look, run), blocks in zip(runs, drawn, strict=True)
    ]
    return Chart("timeline", "Timeline", caption, panels, legend, span=span)


def _busiest(scenario: Scenario) -> range:
    """The first stretch whose arrivals are about as dense as any."""
    arrival = np.array(scenario.arrival_ns)
    count = min(_REQUESTS_IN_VIEW, len(arrival))
    took = arrival[count - 1 :] - arrival[: len(arrival) - count + 1]
    start = int(np.argmax(took <= 1.1 * took.min()))
    return range(start, start + count)


def _extent_ms(run: Run, requests: range) -> tuple[float, float]:
    """Span the requests until the last completes: one that never does would flatten the rest."""
    completed = [index for index in requests if run.trial.outcome[index] is Outcome.COMPLETED]
    end_ns = max(run.trial.end_ns[index] for index in completed or requests)
    return _with_margin_ms(run.scenario.arrival_ns[requests.start], end_ns)


def _with_margin_ms(start_ns: int, end_ns: int) -> tuple[float, float]:
    margin_ns = max(end_ns - start_ns, NS_PER_MS) / 80
    return (start_ns - margin_ns) / NS_PER_MS, (end_ns + margin_ns) / NS_PER_MS


def _wrong(run: Run) -> list[int]:
    """The requests that are recorded as having a wrong vector."""
    ids = {each.id for each in run.trial.equality.mismatches} if run.trial.equality else set()
    return [index for index, name in enumerate(run.scenario.id) if name in ids]


def _blocks(run: Run, window: range, most_requests: int) -> list[_Block]:
    """The slowest, the wrong and the window's requests, in whole batches, in order of running."""
    trial, arrival_ns = run.trial, run.scenario.arrival_ns
    before = [i for slow in run.slowest for i in range(max(slow - _BEFORE_A_SLOW_ONE, 0), slow)]
    blocks, seen, room = [], set(), 2 * most_requests
    singled_out = {*run.slowest, *_wrong(run)[:_MOST_WRONG]}
    for index in dict.fromkeys([*sorted(singled_out), *window, *before]):
        place = trial.batch[index]
        if place is None or trial.batches is None:
            blocks.append(_Block([index], arrival_ns[index], trial.end_ns[index]))
        elif place not in seen and (room > 0 or index in singled_out):
            seen.add(place)
            batch = trial.batches[place]
            members = sorted(batch.members, key=lambda i: i not in singled_out)[:_MOST_MEMBERS]
            members.sort()
            room -= 0 if index in singled_out else len(members)
            end_ns = max(batch_end_ns(trial, batch), *(trial.end_ns[i] for i in members))
            blocks.append(_Block(members, arrival_ns[members[0]], end_ns, batch, place))
    return sorted(blocks, key=lambda b: b.batch.dispatch_ns if b.batch else b.start_ns)


def _top_rows(blocks: Sequence[_Block]) -> list[int]:
    """For each block, the highest place where it covers no other."""
    free_from_ns: list[int] = []
    tops = []
    for block in blocks:
        top, size = 0, len(block.members)
        for row, free_ns in enumerate(free_from_ns):
            if row - top == size:
                break
            if free_ns > block.start_ns:
                top = row + 1
        free_from_ns[top : top + size] = [block.end_ns] * size
        tops.append(top)
    return tops


def _panel(
    look: Look,
    run: Run,
    blocks: Sequence[_Block],
    window: range,
    view: tuple[float, float],
    objective: Objective,
) -> Panel:
    traces, pauses = _request_traces(look, run, blocks)
    workers = 1 + max((batch.worker for batch in run.batches), default=-1)
    strip_px = min(workers * _WORKER_PX, _MOST_WORKERS_PX)
    strip = strip_px / (strip_px + _ROWS_PX)
    layout = frame(
        axis(range=view, ticksuffix=" ms", tickangle=0),
        axis(
            "requests",
            domain=[0, 1 - strip - 0.04 * bool(workers)],
            showticklabels=False,
            showgrid=False,
            fixedrange=True,
            range=[_REQUESTS_IN_VIEW, -1],  # The page fits it to the rows in view.
        ),
        _ROWS_PX + strip_px + _AXIS_PX,
        margin={"l": 62, "r": 8, "t": 2, "b": _AXIS_PX - 6},
        dragmode="pan",
        meta={"strip": strip_px, "pauses": pauses},
    )
    if workers:
        named = range(0, workers, -(-workers * _WORKER_PX // strip_px))
        layout["yaxis2"] = axis(
            domain=[1 - strip, 1],
            range=[workers - 0.5, -0.5],
            showgrid=False,
            fixedrange=True,
            tickvals=list(named),
            ticktext=[f"worker {n + 1}" for n in named],
        )
        traces += _worker_traces(look, run, blocks, window)
    note = _in_this_run(run, objective)
    if left_out := len(set(window).difference(*(block.members for block in blocks))):
        note.append(f"{left_out:,} requests in later batches are not drawn")
    told = f"in this run: {' · '.join(note)}"
    return Panel(look.label, traces, layout, told, look.colour, look.number)


def _in_this_run(run: Run, objective: Objective) -> list[str]:
    metrics, equality = run.metrics, run.trial.equality
    figures = [
        f"{figure.name} {figure.amount(value) if value < np.inf else figure.cell(value)}"
        for figure in dict.fromkeys([objective, Objective("p95"), Objective("padding")])
        if (value := figure.of(metrics)) is not None
    ]
    figures += [f"mean batch {number(metrics.mean_batch_size)}"] if run.batches else []
    figures += [counted(equality.failed, "wrong vector")] if equality and equality.failed else []
    return figures if run.valid else [*figures, "invalid trial"]


def _hover(title: str, lines: Sequence[str], batch: BatchRecord | None) -> str:
    note = textwrap.wrap(f"Note: {printable(batch.note)}", 44) if batch and batch.note else []
    return "<br>".join([f"<b>{literal(title)}</b>", *(literal(t, 80) for t in (*lines, *note))])


def _request_traces(
    look: Look, run: Run, blocks: Sequence[_Block]
) -> tuple[list[Plotly], list[str]]:
    """Draw the requests, and word each pause, to which its bars point."""
    scenario, trial, wrong = run.scenario, run.trial, set(_wrong(run))
    classes = dict.fromkeys(scenario.class_name)  # The first few get marks, unless there is one.
    shaped = zip(classes, _CLASS_SHAPES if len(classes) > 1 else (), strict=False)
    answered = {name: Key(f"{shorten(name, 48)} answered", shape) for name, shape in shaped}
    ends = {key: list[tuple[float, int, str]]() for key in (*answered.values(), _LOST, _WRONG)}
    pauses, pause_of_bar = list[str](), list[int]()
    waits: list[tuple[float | None, int]] = []
    tokens = Bars(look.fill())
    padding = Bars({"color": PADDING, "line": {"width": 0}})
    paused = Bars({"color": PAUSED, "line": {"color": MUTED, "width": 0.5}})
    boxes = Bars({"color": "rgba(0,0,0,0)", "line": {"color": INK, "width": 0.7}})
    targets = Bars({"color": "rgba(0,0,0,0)", "line": {"width": 0}})
    for block, top in zip(blocks, _top_rows(blocks), strict=True):
        batch = block.batch
        end = (batch_end_ns(trial, batch) if batch else block.end_ns) / NS_PER_MS
        start = cursor = batch.dispatch_ns / NS_PER_MS if batch else end
        total = run.tokens(block.members)
        for row, index in enumerate(block.members, top):
            arrival, length = scenario.arrival_ns[index] / NS_PER_MS, scenario.length[index]
            size = describe_size(run, [index])
            size += f" padded to {batch.width}" if batch and length < (batch.width or 0) else ""
            waited = f"waited {start - arrival:,.1f} ms, " if batch else ""
            told = _hover(scenario.id[index], [size, waited + describe_outcome(run, index)], batch)
            ended = trial.end_ns[index] / NS_PER_MS
            targets.add(arrival, max(end, ended), row, 1, told)
            if trial.outcome[index] is not Outcome.COMPLETED:
                ends[_LOST].append((ended, row, ""))
            elif key := _WRONG if index in wrong else answered.get(scenario.class_name[index]):
                ends[key].append((round(end, 3), row, ""))
            if trial.batches is None:
                tokens.add(arrival, end, row, 0.7)
                continue
            waits += [(round(arrival, 3), row), (round(start, 3), row), (None, row)]
            if batch and batch.width:
                used_until = start + (end - start) * length / batch.width
                tokens.add(start, used_until, row, 0.84)
                padding.add(used_until, end, row, 0.84)
            elif batch and batch.real_pauses:  # Its members go through each layer together.
                for since_ns, until_ns in running_spans(trial, batch):
                    tokens.add(since_ns / NS_PER_MS, until_ns / NS_PER_MS, row, 0.84)
                for place, pause in enumerate(batch.real_pauses, len(pauses)):
                    pause_of_bar.append(place)
                    paused.add(pause.start_ns / NS_PER_MS, pause.end_ns / NS_PER_MS, row, 0.4)
            elif batch:  # Nothing is padded: the members run end to end.
                share = (end - start) * length / max(total, 1)
                tokens.add(cursor, cursor + share, row, 0.84)
                cursor += share
        if batch:
            boxes.add(start, end, top + (len(block.members) - 1) / 2, len(block.members) - 0.12)
            pauses += [describe_pause(run, block.place, pause) for pause in batch.real_pauses]
    times, rows = [time for time, _ in waits], [row for _, row in waits]
    dotted = look.line(width=1, dash=DOTTED)
    return [
        scatter(times, rows, name="waits", hoverinfo="skip", mode="lines", line=dotted),
        tokens.trace(name="tokens"),
        padding.trace(name="padding", meta=_PADDING),
        paused.trace(name="pauses", customdata=pause_of_bar, meta=_PAUSED),
        boxes.trace(name="batches"),
        targets.trace(name="rows", customdata=[i for block in blocks for i in block.members]),
        *(marks(key, places, 10 if key is _WRONG else 6) for key, places in ends.items()),
    ], pauses


def _worker_traces(look: Look, run: Run, blocks: Sequence[_Block], window: range) -> list[Plotly]:
    """Draw the workers. Batches outside the window are pale, so a busy one never looks idle."""
    # Pale spans are joined across gaps too small to see: in the whole run, or where one zooms in.
    arrival_ns, end_ns = run.scenario.arrival_ns, run.trial.end_ns
    zooms = [(0.0, max(end_ns) / NS_PER_MS, _BUSY_SPANS), (*_extent_ms(run, window), _BUSY_SPANS)]
    zooms += [(*_with_margin_ms(arrival_ns[i], end_ns[i]), _SPANS_OF_A_WAIT) for i in run.slowest]
    drawn, busy = {block.place for block in blocks}, defaultdict[int, list[list[float]]](list)
    batches = Bars(look.fill() | {"line": {"color": INK, "width": 0.3}})
    for start_ns, stop_ns, place in run.spans:
        batch, start, end = run.batches[place], start_ns / NS_PER_MS, stop_ns / NS_PER_MS
        joined = busy[batch.worker]
        if place in drawn:
            size = f"{counted(len(batch.members), 'request')}, {run.tokens(batch.members):,} tokens"
            took = f"{ending('ran', batch.failure)} for {number(end - start)} ms"
            told = _hover(f"Batch #{place}", [size, took], batch)
            batches.add(start, end, batch.worker, 0.8, told)
        elif joined and all(
            start - joined[-1][1] < (until - since) / parts
            for since, until, parts in zooms
            if since <= start and joined[-1][1] <= until
        ):
            joined[-1][1] = end
        else:
            joined.append([start, end])
    others = Bars({"color": look.colour, "opacity": 0.3})
    for worker, joined in busy.items():
        for start, end in joined:
            others.add(start, end, worker, 0.8, "Busy with requests that are not drawn")
    return [others.trace(yaxis="y2"), batches.trace(yaxis="y2", name="workers")]
