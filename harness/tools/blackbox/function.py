"""A Python function as a target, called from many tasks or threads at once.

FILE.py:NAME runs in a process of its own, which is this module. So it can be started afresh after
a fault, and nothing that it does can hang or end the command.
"""

import asyncio
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.scheduling.request import QUEUE_FULL
from harness.system.errors import HarnessError, InputError, users_place
from harness.system.processes import Child, serve_parent
from harness.system.users_code import load_named
from harness.tools.blackbox import target
from harness.tools.blackbox.record import DIED, TIMEOUT, Call
from harness.tools.blackbox.target import MALFORMED, NULL, Reply, Row, Target, Timeouts, Traits

Function = Callable[[list[str]], Any]
_LOOP = "target's loop"
_SWITCH_S = 1e-5
"""Threads take turns 500 times as often as usual, so that a missing lock shows."""
_FULL_QUEUES = ("Full", "QueueFull", "QueueFullError")
_STATUSES: dict[object, target.Ending] = {429: "busy", 503: "busy", 413: "refused"}
_HELD = 300
_HASH_SEED = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "1")}
"""The same in every process, so that a stand-in model which uses `hash` agrees with itself."""
NO_ADDRESS = "sys.exit('The function had no name in a file. Give it one, as FILE.py:NAME.')"
_CLIENT = '''\
def load(address):
    source, _, name = address.rpartition(":")
    sys.path.append(os.getcwd())
    if source.endswith(".py"):
        path = pathlib.Path(source).resolve()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        sys.path[:] = [str(root), *sys.path, str(path.parent)]
        source = ".".join(path.relative_to(root).with_suffix("").parts)
    return functools.reduce(getattr, name.split("."), importlib.import_module(source))


def connect():
    """Run this with FILE.py:NAME to try another function."""
    sys.setswitchinterval(1e-5)  # So that a missing lock shows.
    threads = concurrent.futures.ThreadPoolExecutor(512)

    async def embed(function, kind, texts):
        if kind == "async":
            result = function(texts)
        else:
            result = await asyncio.wrap_future(threads.submit(function, texts))
        if kind != "plain" and not hasattr(result, "__aiter__"):
            result = await (asyncio.wrap_future(result) if kind == "future" else result)
        if hasattr(result, "__aiter__"):
            return [row async for row in result]
        return result if hasattr(result, "__len__") else await asyncio.to_thread(list, result)

    addresses = sys.argv[1:] or {addresses}
    return [functools.partial(embed, load(a), kind) for a, kind in zip(addresses, {kinds})]
'''


class _Functions(Target):
    def __init__(self, addresses: Sequence[str | None], tick: Callable[[], None]) -> None:
        super().__init__(Timeouts(), tick)
        self._addresses = list(addresses)
        self.kinds: dict[int, Literal["async", "future", "plain"]] = {}
        """What each function has been seen to return: an awaitable, a future, or vectors."""

    @property
    def traits(self) -> Traits:
        awaited = any(kind != "plain" for kind in self.kinds.values())
        return Traits("async" if awaited else "plain", functions=len(self._addresses))

    def client(self) -> str:
        kinds = [self.kinds.get(number, "plain") for number in range(len(self._addresses))]
        addresses = NO_ADDRESS if None in self._addresses else ascii(self._addresses)
        return _CLIENT.format(addresses=addresses, kinds=kinds)


class FunctionTarget(_Functions):
    def __init__(
        self,
        functions: Sequence[Function],
        refusals: Sequence[str],
        loop: asyncio.AbstractEventLoop | None,
        tick: Callable[[], None],
    ) -> None:
        super().__init__([*map(_address_of, functions)], tick)
        self._functions, self._refusals, self._loop = functions, {*refusals, *_FULL_QUEUES}, loop
        for number, function in enumerate(functions):
            if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
                self.kinds[number] = "async"
        self._returned: list[tuple[Reply, Any]] = []
        self._held: deque[tuple[Reply, Any]] = deque(maxlen=_HELD)
        """Results of earlier cases. A ring of buffers comes round to them much later."""

    def play_within(self, calls: Sequence[Call], patience_s: float) -> list[Reply]:
        usual_s, self._returned = sys.getswitchinterval(), []
        if "plain" in self.kinds.values() and len(calls) > 1:
            sys.setswitchinterval(_SWITCH_S)
        try:
            self._loop = self._loop or target.background_loop(_LOOP)
            replies = target.play(nullcontext(self._ask), self._loop, calls, patience_s, self.tick)
        finally:
            if usual_s > _SWITCH_S:  # Or else another verification has set it, and puts it back.
                sys.setswitchinterval(usual_s)
        if len(calls) > 1 and (returned := list(self._returned)):
            for reply, result in returned:
                reply.changed = _first_change(reply, result)
            if any(_first_change(*each) is not None for each in self._held):
                returned[0][0].changed = 0
                self._held.clear()
            self._held += [each for each in returned[-1:] if each[0].changed is None]
        return replies

    async def _ask(self, call: Call, sent: Callable[[], None]) -> Reply:
        sent()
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
        if call.overwrites:
            with suppress(Exception):  # What cannot be changed is safe to share.
                for row in result:
                    row[0] = target.OVERWRITTEN
        elif reply.rows:
            self._returned.append((reply, result))
        return reply

    def _raised(self, error: BaseException) -> Reply:
        """Tell a refusal from a failure by the error's type or status code, and nothing else."""
        frames = traceback.extract_tb(error.__traceback__)
        place = users_place((frame.filename, frame.lineno) for frame in frames)
        place = "" if str(Path(__file__).parent) in place or "asyncio" in place else place
        holders = error, getattr(error, "response", None)
        codes = (getattr(h, name, 0) for h in holders for name in ("status_code", "status", "code"))
        ending = next((_STATUSES[c] for c in codes if isinstance(c, int) and c in _STATUSES), None)
        is_full = isinstance(error, HarnessError) and getattr(error, "reason", None) == QUEUE_FULL
        if is_full or self._refusals & {kind.__name__ for kind in type(error).__mro__}:
            ending = "busy"
        return Reply(ending or "failed", type(error).__name__, place, str(error))


def _first_change(reply: Reply, result: Any) -> int | None:
    """Return the place of the first vector that is not as it was when it was returned."""
    rows = zip(reply.rows, _rows(result, len(reply.rows)), strict=True)
    for place, (then, now) in enumerate(rows):
        if not isinstance(then, str) and (isinstance(now, str) or then.tobytes() != now.tobytes()):
            return place
    return None


def _rows(result: Any, texts: int) -> list[Row]:
    if not isinstance(result, str | bytes | Mapping):
        with suppress(TypeError):
            rows = [_copy(row) for row in result]
            if not rows or any(row is not MALFORMED for row in rows):
                return target.by_position(rows, texts)
    return [NULL if result is None else MALFORMED] * texts


def _copy(row: Any) -> Row:
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        # A tensor of bfloat16, or on another device, has no other way to NumPy.
        plain = row if isinstance(row, np.ndarray) or not hasattr(row, "tolist") else row.tolist()
        if (vector := np.array(plain, np.float32)).ndim == 1:
            return vector
    return NULL if row is None else MALFORMED


def name_of(function: Function) -> str:
    function = function.func if isinstance(function, partial) else function
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    return name.rpartition("<locals>.")[2]


def _address_of(function: Function) -> str | None:
    """FILE.py:NAME, if a module that can be imported holds it, or the object whose method it is."""
    holder = getattr(function, "__self__", function)
    method = "" if holder is function else f".{function.__name__}"
    module = sys.modules.get(getattr(holder, "__module__", ""))
    if module is None or module.__name__ == "__main__" or not getattr(module, "__file__", None):
        return None
    names = (name for name, value in list(vars(module).items()) if value is holder)
    return next((f"{module.__file__}:{name}{method}" for name in names), None)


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
        thread.join(target.STUCK_S)
        returned.set()
        inner["_thread_id"] = owner
        if (stuck := asyncio.current_task(loop)) is not None:
            asyncio._leave_task(loop, stuck)
            asyncio._unregister_task(stuck)  # Or `asyncio.run` would wait for it at its end.
        if task is not None:
            asyncio._enter_task(loop, task)
        for _ in range(due):  # The turn that was held up still expects so many callbacks.
            loop.call_soon(int)


class ProcessTarget(_Functions):
    restarts = True

    def __init__(
        self, given: Sequence[str], refusals: Sequence[str], flag: str, tick: Callable[[], None]
    ) -> None:
        super().__init__([_absolute(address, flag) for address in given], tick)
        self._given, self._refusals, self._flag = given, refusals, flag
        self._child: Child | None = None
        self._start()

    def play_within(self, calls: Sequence[Call], patience_s: float) -> list[Reply]:
        child, start_ns = self._child or self._start(), time.monotonic_ns()
        try:
            # It falls silent only if a call holds the interpreter's lock.
            self.kinds, replies = self._ask(child, (calls, patience_s, self.kinds), patience_s + 1)
        except (OSError, EOFError) as error:
            self.close()
            loss = TIMEOUT if isinstance(error, TimeoutError) else DIED
            lost = Reply("lost", loss, start_ns=start_ns, end_ns=time.monotonic_ns())
            return [lost, *(Reply("unsent") for _ in calls[1:])]
        return list(replies)

    def another(self) -> "ProcessTarget | None":
        try:
            return ProcessTarget(self._given, self._refusals, self._flag, self.tick)
        except InputError:  # It may hold a port or a device.
            return None

    def close(self) -> None:
        if self._child is not None:
            with suppress(OSError):  # With the workers that it has started.
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
        self._child = None

    def _start(self) -> Child:
        child = self._child = Child(__name__, env=_HASH_SEED)
        try:
            failure = self._ask(child, (self._given, self._refusals), target.LOADING_S)
        except TimeoutError:
            failure = (
                f"it is still loading after {target.LOADING_S} s. If the file starts a server, put "
                'that under `if __name__ == "__main__":`.'
            )
        except (OSError, EOFError):
            failure = "loading it ended the process. Run the file by itself to see why."
        except BaseException:
            self.close()
            raise
        if failure:
            self.close()
            raise InputError(f"{self._flag} {' '.join(self._given)}: {failure}")
        return child

    def _ask(self, child: Child, message: object, patience_s: float) -> Any:
        """Send a message, and return the next one that is more than a sign of life."""
        child.connection.send(message)
        quiet_s = 0.0
        while quiet_s < patience_s:
            if not child.connection.poll(target.SLICE_S):
                quiet_s += target.SLICE_S
            elif (answer := child.connection.recv()) is not None:
                return answer
            else:
                quiet_s = 0
            self.tick()
        raise TimeoutError


def _absolute(address: str, flag: str) -> str:
    source, _, name = address.rpartition(":")
    if not (source and name):
        raise InputError(f"{flag} {address} names no function. Write FILE.py:NAME.")
    return f"{Path(source).resolve()}:{name}" if source.endswith(".py") else address


def _load(address: str, modules: dict[str, str]) -> Function:
    source, _, name = address.rpartition(":")
    function = load_named(modules.get(source, source), name, own_process=True)
    if not callable(function) or isinstance(function, type):
        what = "a class" if isinstance(function, type) else f"a {type(function).__name__}"
        raise InputError(
            f"{name} is {what}. Name a function from a list of texts to their vectors, or an "
            "object's method, as in FILE.py:batcher.embed."
        )
    return function  # type: ignore[no-any-return]


def _serve(connection: Connection) -> None:
    loop = asyncio.new_event_loop()
    sys.argv, sys.dont_write_bytecode = sys.argv[:1], True
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    asyncio.set_event_loop(loop)  # A file may put its worker on the loop as it is loaded.
    addresses, refusals = connection.recv()
    sources = Counter(address.rpartition(":")[0] for address in addresses)
    # A file is loaded once, so that its functions share its batcher.
    modules = {s: load_named(s, "__name__", own_process=True) for s in sources if sources[s] > 1}
    functions = [_load(each, modules) for each in addresses]
    own = FunctionTarget(functions, refusals, loop, lambda: connection.send(None))
    target.run_in_background(_LOOP, loop)
    connection.send("")
    while True:
        calls, patience_s, kinds = connection.recv()
        own.kinds |= kinds
        connection.send((own.kinds, own.play_within(calls, patience_s)))


if __name__ == "__main__":
    serve_parent(_serve)
    os._exit(0)  # Whatever threads the function has left.
