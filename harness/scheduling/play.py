"""A few arrivals through the real scheduler and loop, on the virtual clock."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from harness.scheduling import replay
from harness.scheduling.batch import Job, Layout
from harness.scheduling.cost import Cost, PositionCost, batch_ns
from harness.scheduling.limits import read_limits
from harness.scheduling.loading import load_policy
from harness.scheduling.policy import Policy
from harness.scheduling.request import NS_PER_MS, Arrival, Outcome, Request
from harness.scheduling.specs import spec_of
from harness.scheduling.trial import Conditions, Trial
from harness.scheduling.virtual import VirtualWorkers
from harness.system.checks import NAME, WORKERS, accepted
from harness.system.errors import InputError, PolicyError

LAYERS, WIDTH = 6, 256
"""As MiniLM has. `Layout.fixed()` pads to this width, or to the longest request."""
_ANY_LENGTH, _NEVER_MS = 2**62, 1e15

_Ms = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Row(msgspec.Struct, forbid_unknown_fields=True, rename={"class_name": "class"}):
    arrival_ms: _Ms
    tokens: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    text: str | None = None
    id: str | int | None = None
    class_name: str | None = None
    call: str | int | None = None
    deadline_ms: _Ms | None = None
    cancel_ms: _Ms | None = None
    output_tokens: Any = None
    meta: Any = None


@dataclass(frozen=True)
class PlayedBatch:
    requests: tuple[Request, ...]
    start_ms: float
    end_ms: float
    note: Any
    """The very object that the policy gave."""
    worker: int
    layout: str
    width: int | None
    """None where nothing is padded."""
    pauses: tuple[tuple[float, float], ...]
    """The start and the end of each, in ms."""


@dataclass(frozen=True)
class Played:
    batches: list[PlayedBatch]
    """In the order in which they started."""
    outcomes: dict[str, str]
    """By each request's ID, in the order of arrival, as is `latency_ms`."""
    latency_ms: dict[str, float]
    """Infinite for a request that did not complete."""


def play(
    policy: str | Policy,
    arrivals: Iterable[Sequence[float] | Mapping[str, Any]],
    *,
    cost: Cost | None = None,
    workers: int = 1,
    slo: str | Path | None = None,
) -> Played:
    """The batches that a policy forms from `(arrival_ms, tokens)` pairs, or from a trace's rows.

    Each batch takes exactly what `cost` says, and `slo` is as `--slo`. A policy's exception is
    raised as it is, and no watchdog runs, so a debugger works.
    """
    if cost is not None and not (hasattr(cost, "padded_ns") and hasattr(cost, "packed_ns")):
        raise InputError(f"play(): cost is {reprlib.repr(cost)}. Give a harness.PositionCost.")
    count = accepted("workers", WORKERS, workers)
    conditions = Conditions(workers=count, drain_ms=_NEVER_MS, batch_timeout_ms=_NEVER_MS)
    limits = None if slo is None else read_limits(accepted("slo", NAME, slo))
    name, timetable = spec_of(policy), _timetable(arrivals)
    loaded = load_policy(policy, cost, limits)
    if not timetable.requests:
        return Played([], {}, {})
    full = Layout.fixed(max(WIDTH, *(request.length for request in timetable.requests)))
    notes: dict[int, Any] = {}

    def timing(job: Job, _idle_ns: int) -> tuple[int, int]:
        notes[job.number] = job.note
        if job.layout.width == _ANY_LENGTH:
            job.layout = full
        return round(batch_ns(cost or PositionCost(), job.lengths, job.layout)), 0

    virtual = VirtualWorkers(conditions, timing)
    try:
        trial = replay.play(timetable, loaded, name, conditions, virtual, watched=False)
    except PolicyError as error:
        raised = error.__cause__ or error
    else:
        return _played(timetable.requests, trial, notes)
    raise raised  # Outside the handler, so that ours does not become its context.


def _row(place: int, given: Any) -> _Row:
    try:
        names = ("arrival_ms", "tokens")
        fields = given if isinstance(given, Mapping) else dict(zip(names, given, strict=True))
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in fields.items()}  # NumPy's
        row = msgspec.convert(plain, _Row, strict=False)
        if row.tokens is None and row.text is None:
            raise ValueError("it has no tokens")
    except (TypeError, ValueError) as error:
        why = f" ({error})" if isinstance(given, Mapping) or "`" in str(error) else ""
        raise InputError(
            f"play(): arrivals[{place}] is {reprlib.repr(given)}{why}. Give (arrival_ms, tokens), "
            "or a dict with those keys and any of id, class, call, deadline_ms and cancel_ms."
        ) from None
    row.id = str(place if row.id is None else row.id)
    return row


def _timetable(arrivals: Iterable[Any]) -> replay.Timetable:
    """With no tokenizer, a word of a text counts as a token."""
    if isinstance(arrivals, str | Mapping) or not isinstance(arrivals, Iterable):
        raise InputError("play(): arrivals must be a list, as in [(0, 8), (1, 200)].")
    rows = sorted((_row(*each) for each in enumerate(arrivals)), key=lambda row: row.arrival_ms)
    by_id: dict[str, Arrival] = {}
    for row in rows:
        if (name := str(row.id)) in by_id:
            raise InputError(f"play(): two arrivals have the id {name!r}. Give each its own.")
        by_id[name] = Arrival(
            name,
            round(row.arrival_ms * NS_PER_MS),
            row.text,
            class_name=row.class_name,
            deadline_ns=None if row.deadline_ms is None else round(row.deadline_ms * NS_PER_MS),
            cancel_ns=None if row.cancel_ms is None else round(row.cancel_ms * NS_PER_MS),
            call=None if row.call is None else str(row.call),
        )
    lengths = [row.tokens or max(len((row.text or "").split()), 1) for row in rows]
    times_ns = [arrival.arrival_ns for arrival in by_id.values()]
    requests, cancellations = replay.offered(list(by_id.values()), lengths, times_ns)
    return replay.Timetable(requests, _ANY_LENGTH, {}, cancellations, layers=LAYERS)


def _played(requests: Sequence[Request], trial: Trial, notes: Mapping[int, Any]) -> Played:
    batches = [
        PlayedBatch(
            tuple(requests[index] for index in batch.members),
            batch.dispatch_ns / NS_PER_MS,
            math.inf if batch.end_ns is None else batch.end_ns / NS_PER_MS,
            notes[number],
            batch.worker,
            batch.layout,
            batch.width,
            tuple((p.start_ns / NS_PER_MS, p.end_ns / NS_PER_MS) for p in batch.pauses),
        )
        for number, batch in enumerate(trial.batches or ())
    ]
    ended = list(zip(requests, trial.outcome, trial.end_ns, strict=True))
    latency_ms = {
        request.id: (end_ns - request.arrival_ns) / NS_PER_MS
        if how is Outcome.COMPLETED
        else math.inf
        for request, how, end_ns in ended
    }
    return Played(batches, {request.id: how.value for request, how, _ in ended}, latency_ms)
