"""A Python function as a target, called in this process from many tasks or threads at once."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.measuring.metrics.equality import Vector
from harness.scheduling.request import QUEUE_FULL
from harness.system.errors import HarnessError, users_place
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.script import function_client
from harness.tools.blackbox.target import (
    MALFORMED,
    NULL,
    OVERWRITTEN,
    Ending,
    Reply,
    Target,
    Traits,
    background_loop,
    by_position,
    play,
)

Function = Callable[[list[str]], Any]
Kinds = dict[int, Literal["async", "future", "plain"]]
"""What each function has been seen to return: an awaitable, a thread's future, or vectors."""
TARGETS_LOOP = "target's loop"

_SWITCH_S = 1e-5
"""Threads take turns 500 times as often as usual, so that a missing lock shows."""
_FULL_QUEUES = ("Full", "QueueFull", "QueueFullError")
_STATUSES: dict[object, Ending] = {429: "busy", 503: "busy", 413: "refused"}
_HELD = 300


def traits_of(kinds: Kinds, functions: int) -> Traits:
    return Traits("async" if set(kinds.values()) - {"plain"} else "plain", functions=functions)


class FunctionTarget(Target):
    def __init__(
        self,
        functions: Sequence[Function],
        refusals: Sequence[str] = (),
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._functions, self._refusals, self._loop = functions, {*refusals, *_FULL_QUEUES}, loop
        self.kinds: Kinds = {
            number: "async"
            for number, function in enumerate(functions)
            if any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        }
        self.traits = traits_of(self.kinds, len(functions))
        self._returned: list[tuple[Reply, Any]] = []
        self._held: deque[tuple[Reply, Any]] = deque(maxlen=_HELD)
        """Results of earlier cases. A ring of buffers comes round to them much later."""

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        usual_s, self._returned = sys.getswitchinterval(), []
        if "plain" in self.kinds.values() and len(calls) > 1:
            sys.setswitchinterval(_SWITCH_S)
        try:
            self._loop = self._loop or background_loop(TARGETS_LOOP)
            replies = play(nullcontext(self._ask), self._loop, calls, patience_s, tick)
        finally:
            if usual_s > _SWITCH_S:  # Or else another verification has set it, and puts it back.
                sys.setswitchinterval(usual_s)
        self.traits = traits_of(self.kinds, len(self._functions))
        if len(calls) > 1 and (returned := list(self._returned)):
            for reply, result in returned:
                reply.changed = _first_change(reply, result)
            if any(_first_change(*each) is not None for each in self._held):
                returned[0][0].changed = 0
                self._held.clear()
            self._held += [each for each in returned[-1:] if each[0].changed is None]
        return replies

    def client(self) -> str:
        return function_client(list(map(address_of, self._functions)), self.kinds)

    async def _ask(self, call: Call) -> Reply:
        try:
            result = None
            if (kind := self.kinds.get(call.function)) != "async":
                result = await self._in_thread(call)
                # Until it has answered once, this may mean that it needs a running loop.
                if isinstance(result, Reply) and (kind or result.error != "RuntimeError"):
                    return result
            if result is None or isinstance(result, Reply):
                result = self._functions[call.function](list(call.texts))
            if isinstance(result, Future):
                self.kinds.setdefault(call.function, "future")
                result = await asyncio.wrap_future(result)
            elif inspect.isawaitable(result):
                self.kinds[call.function], result = "async", await result
            if isinstance(result, AsyncIterable):
                self.kinds[call.function], result = "async", [row async for row in result]
            return self._answered(result, call)
        except GeneratorExit:
            raise
        except BaseException as error:  # Also a cancellation that was meant for another caller.
            return self._raised(error)

    async def _in_thread(self, call: Call) -> Any:
        """Return a reply, or what is still to be awaited."""
        ended: Future[Any] = Future()
        ended.set_running_or_notify_cancel()
        together = threading.Event()

        def make() -> None:
            together.wait()
            try:
                result = self._functions[call.function](list(call.texts))
                if not (inspect.isawaitable(result) or isinstance(result, Future | AsyncIterable)):
                    self.kinds.setdefault(call.function, "plain")
                    result = self._answered(result, call)
                ended.set_result(result)
            except BaseException as error:
                ended.set_result(self._raised(error))

        threading.Thread(target=make, name="verify caller", daemon=True).start()
        asyncio.get_running_loop().call_soon(together.set)  # After the others have started too.
        return await asyncio.wrap_future(ended)

    def _answered(self, result: Any, call: Call) -> Reply:
        kept = isinstance(result, list | tuple | str | bytes | Mapping) or hasattr(result, "shape")
        if isinstance(result, Iterable) and not kept:  # It may be lazy, and give its rows once.
            result = list(result)
        for row in result if isinstance(result, list | tuple) else ():
            if isinstance(row, Exception):  # As asyncio.gather can return them.
                raise row
        reply = Reply("answered", rows=_rows(result, len(call.texts)))
        if not call.overwrites:
            self._returned += [(reply, result)] if reply.rows else []
        else:
            with suppress(Exception):  # What cannot be changed is safe to share.
                for row in result:
                    row[0] = OVERWRITTEN
        return reply

    def _raised(self, error: BaseException) -> Reply:
        frames = traceback.extract_tb(error.__traceback__)
        place = users_place((frame.filename, frame.lineno) for frame in frames)
        place = "" if str(Path(__file__).parent) in place or "asyncio" in place else place
        self.last_error = f"{type(error).__name__}: {error}{place}"
        return Reply(self._ending(error), type(error).__name__, place)

    def _ending(self, error: BaseException) -> Ending:
        """Tell a refusal from a failure by the error's type or status code, and nothing else."""
        if self._refusals & {kind.__name__ for kind in type(error).__mro__}:
            return "busy"
        if isinstance(error, HarnessError) and getattr(error, "reason", None) == QUEUE_FULL:
            return "busy"
        holders = error, getattr(error, "response", None)
        codes = (getattr(h, name, 0) for h in holders for name in ("status_code", "status", "code"))
        return next(
            (_STATUSES[c] for c in codes if isinstance(c, int) and c in _STATUSES), "failed"
        )


def _first_change(reply: Reply, result: Any) -> int | None:
    """Return the place of the first vector that is not as it was when it was returned."""
    for place, (then, now) in enumerate(
        zip(reply.rows, _rows(result, len(reply.rows)), strict=True)
    ):
        if not isinstance(then, str) and (isinstance(now, str) or then.tobytes() != now.tobytes()):
            return place
    return None


def _rows(result: Any, texts: int) -> list[Vector | str]:
    if result is None or isinstance(result, str | bytes | Mapping):
        return [NULL if result is None else MALFORMED] * texts
    try:
        rows = [_vector(row) for row in result]
    except TypeError:
        return [MALFORMED] * texts
    if rows and all(row is MALFORMED for row in rows):
        return [MALFORMED] * texts
    return by_position(rows, texts)


def _vector(row: Any) -> Vector | str:
    """A copy."""
    if row is None:
        return NULL
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        # A tensor of bfloat16, or on another device, has no other way to NumPy.
        plain = row if isinstance(row, np.ndarray) or not hasattr(row, "tolist") else row.tolist()
        if (vector := np.array(plain, np.float32)).ndim == 1:
            return vector
    return MALFORMED


def name_of(function: Function) -> str:
    function = function.func if isinstance(function, partial) else function
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    return name.rpartition("<locals>.")[2]


def address_of(function: Function) -> str | None:
    """FILE.py:NAME, if a module that can be imported holds it, or the object whose method it is."""
    holder = getattr(function, "__self__", function)
    method = "" if holder is function else f".{function.__name__}"
    module = sys.modules.get(getattr(holder, "__module__", ""))
    if module is None or module.__name__ == "__main__" or not getattr(module, "__file__", None):
        return None
    names = (name for name, value in vars(module).items() if value is holder)
    return next((f"{module.__file__}:{name}{method}" for name in names), None)
