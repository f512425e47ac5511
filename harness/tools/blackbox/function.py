"""A Python function as a target, called in this process from many tasks or threads at once."""

import asyncio
import dis
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.measuring.metrics.equality import Vector
from harness.system.errors import users_place
from harness.tools.blackbox.playing import background_loop, play
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.script import function_client
from harness.tools.blackbox.target import (
    MALFORMED,
    NULL,
    Ending,
    Reply,
    Target,
    Traits,
    by_position,
)

Function = Callable[[list[str]], Any]
TARGETS_LOOP = "target's loop"

_SWITCH_S = 1e-5
"""Threads take turns 500 times as often as usual, so that a missing lock shows."""
_BUSY = re.compile(
    r"full\b|busy|overload|capacity|shed|back.?pressure|try again|unavailable|rate.?limit"
    r"|too.?many.?(requests|calls|callers)|\b(429|503)\b",
    re.IGNORECASE,
)
_ACCIDENTS = (
    *(LookupError, AttributeError, NameError, ArithmeticError, StopIteration, RecursionError),
    *(asyncio.InvalidStateError, InvalidStateError),
)
_OPERATIONS = ("CALL", "PRECALL", "BINARY", "STORE", "UNPACK", "FOR_ITER")


class FunctionTarget(Target):
    def __init__(self, function: Function, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._function, self._loop = function, loop
        awaited = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.traits = Traits("async" if awaited else "plain")

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        usual_s = sys.getswitchinterval()
        if self.traits.kind == "plain":
            sys.setswitchinterval(_SWITCH_S)
        try:
            self._loop = self._loop or background_loop(TARGETS_LOOP)
            return play(nullcontext(self._ask), self._loop, calls, patience_s, tick)
        finally:
            if usual_s > _SWITCH_S:  # Or else another verification has set it, and puts it back.
                sys.setswitchinterval(usual_s)

    def client(self) -> str:
        return function_client(address_of(self._function), self.traits.kind == "async")

    async def _ask(self, texts: Sequence[str]) -> Reply:
        result = None
        try:
            if self.traits.kind == "plain":
                result = await self._in_thread(texts)
                if isinstance(result, Reply):
                    return result
                self.traits = Traits("async")  # Such as a lambda around a coroutine function.
            if result is None:
                result = self._function(list(texts))
            result = await (asyncio.wrap_future(result) if isinstance(result, Future) else result)
            return _answered(result, len(texts))
        except GeneratorExit:
            raise
        except BaseException as error:  # Also a cancellation that was meant for another caller.
            return self._raised(error)

    async def _in_thread(self, texts: Sequence[str]) -> Any:
        """A reply; or what is still to be awaited; or None if it must be called on a loop."""
        ended: Future[Any] = Future()
        ended.set_running_or_notify_cancel()
        together = threading.Event()

        def call() -> None:
            together.wait()
            try:
                result = self._function(list(texts))
                later = inspect.isawaitable(result) or isinstance(result, Future)
                ended.set_result(result if later else _answered(result, len(texts)))
            except BaseException as error:
                needs_loop = isinstance(error, RuntimeError) and "no running event" in str(error)
                ended.set_result(None if needs_loop else self._raised(error))

        threading.Thread(target=call, name="verify caller", daemon=True).start()
        asyncio.get_running_loop().call_soon(together.set)  # After the others have started too.
        return await asyncio.wrap_future(ended)

    def _raised(self, error: BaseException) -> Reply:
        frames = traceback.extract_tb(error.__traceback__)
        place = users_place((frame.filename, frame.lineno) for frame in frames)
        place = "" if str(Path(__file__).parent) in place or "asyncio" in place else place
        self.last_error = f"{type(error).__name__}: {error}{place}"
        return Reply(_ending_of(error), type(error).__name__, place)


def _ending_of(error: BaseException) -> Ending:
    """A function has no status codes, so what it meant is read from what it raised, and how."""
    if not isinstance(error, Exception) or type(error) in (KeyError, IndexError):
        return "failed"
    if _BUSY.search(f"{type(error).__name__} {error}"):
        return "busy"
    if type(error).__module__.partition(".")[0] not in ("builtins", "asyncio", "concurrent"):
        return "refused"
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if isinstance(error, _ACCIDENTS) or last is None:
        return "failed"
    operation = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    library = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    by_accident = operation.startswith(_OPERATIONS) or library in ("numpy", "torch")
    return "failed" if by_accident else "refused"


def _answered(result: Any, texts: int) -> Reply:
    if inspect.isgenerator(result) or isinstance(result, map):
        result = list(result)
    if isinstance(result, list | tuple):
        for row in result:
            if isinstance(row, Exception):  # As asyncio.gather can return them.
                raise row
    return Reply("answered", rows=_rows(result, texts), read_again=partial(_rows, result, texts))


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
