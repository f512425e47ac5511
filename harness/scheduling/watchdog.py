"""Turns a policy that never returns into an error that shows where it was stuck.

This works from inside the process, which survives. A policy can defeat it, by catching everything
or by sitting in one C call. Then only another process can stop it: see `pulse.py`.
"""

import ctypes
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

from harness.scheduling import referee
from harness.system.errors import InputError, PolicyError, PolicyTimeout, users_place

T = TypeVar("T")
PATIENCE_VARIABLE = "BATCH_BUDGET_POLICY_TIMEOUT_S"
PATIENCE_S = 5.0
_TIMES_WITH_IMPORTS = 24

announce: Callable[[str], None] | None = None
"""Told the name of each policy that is put under watch."""


def patience_s() -> float:
    given = os.environ.get(PATIENCE_VARIABLE)
    with suppress(ValueError):
        if not given or 1 <= float(given) <= 1e9:
            return float(given or PATIENCE_S)
    raise InputError(f"{PATIENCE_VARIABLE} is {given!r}. Give a number of seconds, 1 or more.")


def look_every_s() -> float:
    return min(patience_s() / 5, 1)


class Stopwatch:
    """Times a policy's call by looks at its thread's stack, so that a decision pays nothing.

    It counts its looks, so time in which the whole process was stopped does not count. Each module
    that a policy imports gets the time anew, since a large library takes long to load.
    """

    def __init__(self) -> None:
        self._call: FrameType | None = None
        self._step: FrameType | None = None
        self._call_looks = self._step_looks = 0

    def waited_s(self, frame: FrameType | None) -> float:
        """Take a look, and return how much of its patience the policy has used."""
        call, step = _policy_call(frame)
        self._call_looks = self._call_looks + 1 if call and call is self._call else 0
        self._step_looks = self._step_looks + 1 if call and step is self._step else 0
        self._call, self._step = call, step
        if self._call_looks * look_every_s() >= _TIMES_WITH_IMPORTS * patience_s():
            return math.inf
        return self._step_looks * look_every_s()


def stuck_error(
    name: str,
    frames: list[tuple[str, int]],
    whole: bool = True,
) -> PolicyError | None:
    """From a stack with the outermost frame first. None if it is not inside a policy.

    A stack that is too deep to be shown whole can only be a policy's.
    """
    files = [file for file, _ in frames]
    if referee.__file__ in files:
        frames = frames[files.index(referee.__file__) :]
    elif whole:
        return None
    return PolicyError(
        f"policy {name}: no answer in {patience_s():g} s{users_place(frames)}. Fix it there, or "
        f"give it longer with {PATIENCE_VARIABLE}."
    )


def watched_call(name: str, what: str, code: Callable[[], T]) -> T:
    with policy_watchdog(name):
        return referee.call_policy(name, what, code)


@contextmanager
def policy_watchdog(
    name: str, on_stuck: Callable[[PolicyError], None] | None = None
) -> Iterator[None]:
    """Raises PolicyTimeout in a stuck policy. That may never be seen, so `on_stuck` hears first."""
    if announce is not None:
        announce(name)
    thread, over, stopwatch = threading.get_ident(), threading.Event(), Stopwatch()
    every_s, limit_s = look_every_s(), patience_s()
    is_main = threading.current_thread() is threading.main_thread()

    def watch() -> None:
        while not over.wait(every_s):
            if stopwatch.waited_s(frame := sys._current_frames().get(thread)) < limit_s:
                continue
            stack = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
            if on_stuck is not None and (error := stuck_error(name, stack[::-1])):
                on_stuck(error)
            if is_main:  # A signal also ends a sleep, or a wait for a lock.
                signal.pthread_kill(thread, signal.SIGALRM)
            else:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(PolicyTimeout))

    def interrupt(_signal: int, frame: FrameType | None) -> None:
        if _policy_call(frame)[0] is not None:
            raise PolicyTimeout

    previous = signal.signal(signal.SIGALRM, interrupt) if is_main else None
    watcher = threading.Thread(target=watch, name="policy-watchdog", daemon=True)
    watcher.start()
    try:
        yield
    except PolicyTimeout as timeout:
        stack = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(timeout.__traceback__)]
        raise stuck_error(name, stack) or PolicyError(f"policy {name}: no answer.") from None
    finally:
        over.set()
        watcher.join()
        if is_main:
            signal.signal(signal.SIGALRM, previous)


def _policy_call(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """The frame from which the policy was called, and the innermost import since, or that frame."""
    loading = None
    while frame is not None and frame.f_code.co_filename != referee.__file__:
        if loading is None and frame.f_code.co_name == "_find_and_load":
            loading = frame
        frame = frame.f_back
    return frame, loading or frame
