"""What a target is, and how a case's calls are played on one.

They run on an event loop, and another thread watches them. That thread never runs a target's code,
so a call that hangs or blocks its loop cannot hang it. Every thread started here is a daemon.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from harness.measuring.metrics.equality import Vector
from harness.scheduling.request import NS_PER_S
from harness.tools.blackbox.record import DIED, TIMEOUT, Call

Ending = Literal["answered", "left", "busy", "refused", "failed", "silent", "died", "unsent"]
"""`busy` and `refused` are on purpose, the first for load. `failed` is by accident."""

MALFORMED = "malformed_reply"
MISSING = "missing_result"
EXTRA = "extra_result"
NULL = "null_result"
FIRST_TEXT = "Is the pump in the second hall still running?"
OVERWRITTEN = -99
"""What a caller who changes its vectors writes into the first component of each."""
LOADING_S = 180
_LEAST_S, _LONGEST_S, _AGAIN_S = 10, 30, 0.6
_SLICE_S, _STUCK_S = 0.1, 2
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_choosing = threading.Lock()


@dataclass
class Reply:
    ending: Ending
    error: str = ""
    """An exception's type, or a status."""
    place: str = ""
    rows: list[Vector | str] = field(default_factory=list)
    """For each text of an answered call: its vector as it was on arrival, or why it has none."""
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
    def is_lost(self) -> bool:
        return self.ending in ("silent", "died")

    @property
    def loss(self) -> str:
        """The problem of one that is lost."""
        return DIED if self.ending == "died" else TIMEOUT

    @property
    def vector(self) -> Vector | None:
        """Of a call of one text."""
        return None if not self.rows or isinstance(self.rows[0], str) else self.rows[0]


@dataclass(frozen=True)
class Traits:
    kind: Literal["async", "plain", "protocol", "api"]
    """A function that is awaited or not, or a URL with a known or a home-made API."""
    one_text: bool = False
    functions: int = 1

    @property
    def is_url(self) -> bool:
        return self.kind in ("protocol", "api")


class Target(ABC):
    traits: Traits
    restarts = False
    """After `close`, its next call finds it as new."""
    last_error = ""
    """Why its last call failed, in its own words. They are shown only for a text of ours."""

    @abstractmethod
    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        """It returns at the latest once no call has begun or ended for `patience_s`."""

    def another(self) -> "Target | None":
        """A second one that has seen no call, if that can be had."""
        return None

    def close(self) -> None:  # noqa: B027
        """Ends what was started for it, if anything was."""

    @abstractmethod
    def client(self) -> str:
        """Return Python that defines `connect()`, which gives the functions to call."""


def by_position(rows: list[Vector | str], texts: int) -> list[Vector | str]:
    """With a row too few or too many, no row can be trusted to be at its place."""
    return rows if len(rows) == texts else [MISSING if len(rows) < texts else EXTRA] * texts


@dataclass
class Timeouts:
    """How long calls may go unanswered before that is a finding."""

    given_s: float | None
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


Ask = Callable[[Call], Awaitable[Reply]]


def play(
    session: AbstractAsyncContextManager[Ask],
    loop: asyncio.AbstractEventLoop,
    calls: Sequence[Call],
    patience_s: float,
    tick: Callable[[], None],
    *,
    ask_leaves: bool = False,
) -> list[Reply]:
    """Play calls, which are in the order of their steps. `ask_leaves` lets it time the leaving."""
    replies = [Reply("unsent") for _ in calls]
    events = 0

    async def make(ask: Ask, number: int) -> None:
        nonlocal events
        call = calls[number]
        await asyncio.sleep(call.after_ms / 1000)
        start_ns = time.monotonic_ns()
        replies[number], events = Reply("silent", start_ns=start_ns), events + 1
        task = asyncio.ensure_future(ask(call))
        try:
            waits_s = None if call.leaves_ms is None or ask_leaves else call.leaves_ms / 1000
            await asyncio.wait([task], timeout=waits_s)
        finally:
            task.cancel()
        reply = task.result() if task.done() else Reply("left")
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
        while not ended.wait(_SLICE_S):
            tick()
            seen, quiet_s = events, quiet_s + _SLICE_S if events == seen else 0
            is_open = any(reply.ending == "silent" for reply in replies)
            if quiet_s >= patience_s + (0 if is_open else longest_pause_s):
                break
        else:
            if not playing.cancelled():
                playing.result()
        return _closed(list(replies))
    finally:
        playing.cancel()


def _closed(replies: list[Reply]) -> list[Reply]:
    if not any(reply.is_lost for reply in replies):  # A stuck loop does not even start a call.
        for reply in [reply for reply in replies if reply.ending == "unsent"][:1]:
            reply.ending, reply.start_ns = "silent", time.monotonic_ns()
    for reply in replies:
        reply.end_ns = reply.end_ns or time.monotonic_ns()
    return replies


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """The same one each time unless it is stuck, since a batcher binds itself to its first loop."""
    with _choosing:
        answered = threading.Event()
        if name in _loops:
            _loops[name].call_soon_threadsafe(answered.set)
        if name not in _loops or not answered.wait(_STUCK_S):
            run_in_background(name, asyncio.new_event_loop())
        return _loops[name]


def run_in_background(name: str, loop: asyncio.AbstractEventLoop) -> None:
    # A target's own tasks may fail or be left behind. What its callers see is what is judged.
    loop.set_exception_handler(lambda _loop, _context: None)
    _loops[name] = loop
    threading.Thread(target=loop.run_forever, name=f"verify {name}", daemon=True).start()


@contextmanager
def callers_loop() -> Iterator[asyncio.AbstractEventLoop | None]:
    """The loop that is running in this thread, if any, kept turning by another thread meanwhile.

    In a notebook, a batcher's worker is a task of the very loop that `verify` is holding up.
    asyncio has no public way to lend a loop, so this uses what its own `run_forever` does.
    """
    loop = asyncio._get_running_loop()
    if not isinstance(loop, asyncio.BaseEventLoop):
        yield None
        return
    inner, task, returned = vars(loop), asyncio.current_task(), threading.Event()
    owner, due = inner["_thread_id"], len(inner["_ready"])

    def turn() -> None:
        asyncio._set_running_loop(loop)
        inner["_thread_id"] = threading.get_ident()
        while not returned.is_set():
            loop._run_once()  # type: ignore[attr-defined]

    if task is not None:
        asyncio._leave_task(loop, task)
    thread = threading.Thread(target=turn, name="verify caller's loop", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(returned.set)
        thread.join(_STUCK_S)
        returned.set()
        inner["_thread_id"] = owner
        if (stuck := asyncio.current_task(loop)) is not None:
            asyncio._leave_task(loop, stuck)
            asyncio._unregister_task(stuck)  # Or `asyncio.run` would wait for it at its end.
        if task is not None:
            asyncio._enter_task(loop, task)
        for _ in range(due):  # The turn that was held up still expects so many callbacks.
            loop.call_soon(int)
