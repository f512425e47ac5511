"""What a target is, and how a case's calls are played on one.

They run on an event loop, and another thread watches them. That thread never runs a target's code,
so a call that hangs or blocks its loop cannot hang it. Every thread started here is a daemon.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from harness.measuring.metrics.equality import Vector
from harness.scheduling.request import NS_PER_S, Outcome
from harness.tools.blackbox.record import TIMEOUT, Call

Ending = Literal[
    "answered", "left", "busy", "refused", "failed", "lost", "unsent", "expired", "unfinished"
]
"""`busy` and `refused` are on purpose, the first for load. `failed` is by accident."""
_OUTCOMES = {
    "answered": Outcome.COMPLETED,
    "left": Outcome.CANCELLED,
    "busy": Outcome.REJECTED,
    "refused": Outcome.REJECTED,
    "expired": Outcome.EXPIRED,
    "unfinished": Outcome.UNFINISHED,
}
IN_FLIGHT = "in_flight"
MALFORMED = "malformed_reply"
MISSING = "missing_result"
EXTRA = "extra_result"
NULL = "null_result"
FIRST_TEXT = "Is the pump in the second hall still running?"
OVERWRITTEN = -99
"""What a caller who changes its vectors writes into the first component of each."""
LOADING_S = 180
SLICE_S, STUCK_S = 0.1, 2
_LEAST_S, _LONGEST_S, _AGAIN_S = 10, 30, 0.6
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_choosing = threading.Lock()

Row = Vector | str
"""A text's vector as it was on arrival, or why it has none."""


@dataclass
class Reply:
    ending: Ending
    error: str = ""
    """An exception's type, a status, or how the call was lost."""
    place: str = ""
    words: str = ""
    """What went wrong, perhaps in the target's own words. Shown only for a text of ours."""
    rows: list[Row] = field(default_factory=list)
    changed: int | None = None
    """The first row that was another by the end of the case."""
    start_ns: int = 0
    end_ns: int = 0

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / NS_PER_S

    @property
    def is_error(self) -> bool:
        return self.ending in ("busy", "refused", "failed")

    @property
    def vector(self) -> Vector | None:
        """Of a call of one text."""
        return None if not self.rows or isinstance(self.rows[0], str) else self.rows[0]

    def outcome(self, place: int = 0) -> tuple[Outcome, str | None]:
        """Return what one of its texts came to, and why."""
        if self.rows and isinstance(row := self.rows[place], str):
            return Outcome.FAILED, row
        return _OUTCOMES.get(self.ending, Outcome.FAILED), self.error or None


def by_position(rows: list[Row], texts: int) -> list[Row]:
    """With a row too few or too many, no row can be trusted to be at its place."""
    return rows if len(rows) == texts else [MISSING if len(rows) < texts else EXTRA] * texts


@dataclass(frozen=True)
class Traits:
    kind: Literal["async", "plain", "protocol", "api"]
    """A function that is awaited or not, or a URL with a known or a home-made API."""
    one_text: bool = False
    functions: int = 1

    @property
    def is_url(self) -> bool:
        return self.kind in ("protocol", "api")


@dataclass
class Timeouts:
    """How long calls may go unanswered before that is a finding."""

    given_s: float | None = None
    """The user's, or None to go by the target's latency."""
    latency_s: float = 0.0
    loading_s: float = 0.0
    """What its first call took. A target may load its model again at any time."""
    has_hung: bool = False
    """Once one full wait has shown a hang, shorter ones do to show it again."""

    @property
    def longest_s(self) -> float:
        return self.given_s or _LONGEST_S

    def patience_s(self, calls: Sequence[Call], *, cold: bool = False) -> float:
        """Counted from the last time that any call began or ended."""
        lone_calls: Counter[int] = Counter()
        for call in calls:  # A text may take one more lone call's time for each 100 characters.
            lone_calls[call.step] += sum(1 + len(text) // 100 for text in call.texts)
        work_s = self.latency_s * max(lone_calls.values())
        if self.has_hung:
            short_s = min(_AGAIN_S + 4 * self.latency_s + work_s / 8, self.longest_s)
            return short_s + (2 * self.loading_s if cold else 0)
        return self.given_s or min(_LEAST_S + 2 * work_s, _LONGEST_S) + 2 * self.loading_s


class Target(ABC):
    restarts = False
    """After `close`, its next call finds it as new."""

    def __init__(self, timeouts: Timeouts, tick: Callable[[], None]) -> None:
        self.timeouts, self.tick = timeouts, tick

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    def play(self, calls: Sequence[Call], *, cold: bool = False) -> list[Reply]:
        self.tick()
        return self.play_within(calls, self.timeouts.patience_s(calls, cold=cold))

    def first_reply(self, patience_s: float, function: int = 0) -> Reply:
        """Send one sentence, and again if it turns callers away while it loads."""
        calls, until_s = [Call((FIRST_TEXT,), function=function)], time.monotonic() + patience_s
        while True:
            (reply,) = self.play_within(calls, patience_s)
            if reply.ending != "busy" or time.monotonic() > until_s:
                return reply
            time.sleep(0.2)

    @abstractmethod
    def play_within(self, calls: Sequence[Call], patience_s: float) -> list[Reply]:
        """It returns at the latest once no call has begun or ended for `patience_s`."""

    @abstractmethod
    def client(self) -> str:
        """Return Python that defines `connect()`, which gives the functions to call."""

    def another(self) -> "Target | None":
        """A second one that has seen no call, if that can be had."""
        return None

    def close(self) -> None:  # noqa: B027
        """Ends what was started for it, if anything was."""


Ask = Callable[[Call, Callable[[], None]], Awaitable[Reply]]
"""Makes a call, and says when it has gone out. A caller who leaves counts from then."""


def play(
    session: AbstractAsyncContextManager[Ask],
    loop: asyncio.AbstractEventLoop,
    calls: Sequence[Call],
    patience_s: float,
    tick: Callable[[], None],
) -> list[Reply]:
    """Play calls, which are in the order of their steps."""
    replies = [Reply("unsent") for _ in calls]
    events = 0

    async def make(ask: Ask, number: int) -> None:
        nonlocal events
        call, left = calls[number], loop.create_future()

        def leave_later() -> None:
            if call.leaves_ms is not None:
                loop.call_later(call.leaves_ms / 1000, left.cancel)

        await asyncio.sleep(call.after_ms / 1000)
        start_ns = time.monotonic_ns()
        replies[number], events = Reply("lost", TIMEOUT, start_ns=start_ns), events + 1
        task = asyncio.ensure_future(ask(call, leave_later))
        try:
            await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        reply = task.result() if task.done() else Reply("left", IN_FLIGHT)
        reply.start_ns, reply.end_ns = start_ns, time.monotonic_ns()
        replies[number], events = reply, events + 1

    async def make_all() -> None:
        async with session as ask:
            for _, step in groupby(range(len(calls)), lambda number: calls[number].step):
                await asyncio.gather(*(make(ask, number) for number in step))

    playing, ended = asyncio.run_coroutine_threadsafe(make_all(), loop), threading.Event()
    playing.add_done_callback(lambda _: ended.set())
    longest_pause_s = max(call.after_ms for call in calls) / 1000
    seen, quiet_s = 0, 0.0
    try:
        # Slices are counted, and not the clock, so that a machine that stands still is no hang.
        while not ended.wait(SLICE_S):
            tick()
            seen, quiet_s = events, quiet_s + SLICE_S if events == seen else 0
            is_open = any(reply.ending == "lost" for reply in replies)
            if quiet_s >= patience_s + (0 if is_open else longest_pause_s):
                break
        else:
            if not playing.cancelled():
                playing.result()
        return _closed(list(replies))
    finally:
        playing.cancel()


def _closed(replies: list[Reply]) -> list[Reply]:
    endings = [reply.ending for reply in replies]
    if "unsent" in endings and "lost" not in endings:  # A stuck loop does not even start a call.
        replies[endings.index("unsent")] = Reply("lost", TIMEOUT, start_ns=time.monotonic_ns())
    for reply in replies:
        reply.end_ns = reply.end_ns or time.monotonic_ns()
    return replies


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """The same one each time unless it is stuck, since a batcher binds itself to its first loop."""
    with _choosing:
        answered = threading.Event()
        if name in _loops:
            _loops[name].call_soon_threadsafe(answered.set)
        if name not in _loops or not answered.wait(STUCK_S):
            run_in_background(name, asyncio.new_event_loop())
        return _loops[name]


def run_in_background(name: str, loop: asyncio.AbstractEventLoop) -> None:
    # A target's own tasks may fail or be left behind. What its callers see is what is judged.
    loop.set_exception_handler(lambda _loop, _context: None)
    _loops[name] = loop
    threading.Thread(target=loop.run_forever, name=f"verify {name}", daemon=True).start()
