"""Plays a case's calls on an event loop, and watches them from another thread.

The watching thread never runs a target's code, so a call that hangs or blocks its loop cannot hang
it. Every thread that is started here is a daemon.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from itertools import groupby

import numpy as np

from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Reply

Ask = Callable[[Sequence[str]], Awaitable[Reply]]

_SLICE_S = 0.1
_STUCK_S = 2
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_choosing = threading.Lock()


def play(
    session: AbstractAsyncContextManager[Ask],
    loop: asyncio.AbstractEventLoop,
    calls: Sequence[Call],
    patience_s: float,
    tick: Callable[[], None],
) -> list[Reply]:
    """`calls` are in the order of their steps."""
    replies = [Reply("unsent") for _ in calls]
    events = 0

    async def make(ask: Ask, number: int) -> None:
        nonlocal events
        call = calls[number]
        await asyncio.sleep(call.after_ms / 1000)
        start_ns = time.monotonic_ns()
        replies[number], events = Reply("silent", start_ns=start_ns), events + 1
        task = asyncio.ensure_future(ask(call.texts))
        try:
            waits_s = None if call.leaves_ms is None else call.leaves_ms / 1000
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
        read_again, reply.read_again = reply.read_again, None
        for place, (then, now) in enumerate(
            zip(reply.rows, read_again() if read_again else (), strict=False)
        ):
            if not isinstance(then, str) and (
                isinstance(now, str) or not np.array_equal(then, now, equal_nan=True)
            ):
                reply.changed = place
                break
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
