"""FILE.py:NAME as a target, in a process of its own.

So it can be started afresh after a fault, and nothing that it does can hang or end the command.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.core.blame import describe_exception
from harness.core.errors import InputError, suggest
from harness.machine.child import Child, serve_parent
from harness.records.verification import Call
from harness.targets.function import TARGETS_LOOP, Function, FunctionTarget
from harness.targets.playing import run_in_background
from harness.targets.script import function_client
from harness.targets.target import Reply, Traits

_LOADING_S = 120
_SLICE_S = 0.1


class ProcessTarget:
    def __init__(self, address: str, flag: str, tick: Callable[[], None]) -> None:
        source, _, name = address.rpartition(":")
        if not source or not name:
            raise InputError(f"{flag} {address} names no function. Write FILE.py:NAME.")
        self._address, self._flag, self._tick = address, flag, tick
        self._child: Child | None = None
        self.traits, self.last_error = Traits("plain"), ""
        self._start()

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        child, start_ns = self._child or self._start(), time.monotonic_ns()
        try:
            child.connection.send((calls, patience_s))
            # It falls silent only if a call holds the interpreter's lock.
            self.traits, self.last_error, replies = self._hear(child, patience_s + 1, tick)
        except (OSError, EOFError) as error:
            self.close()
            lost = Reply("silent" if isinstance(error, TimeoutError) else "died")
            lost.start_ns, lost.end_ns = start_ns, time.monotonic_ns()
            return [lost, *(Reply("unsent") for _ in calls[1:])]
        return list(replies)

    def another(self) -> "ProcessTarget | None":
        try:
            return ProcessTarget(self._address, self._flag, self._tick)
        except InputError:  # It may hold a port or a device.
            return None

    def restart(self) -> bool:
        self.close()
        return True

    def close(self) -> None:
        if self._child is not None:
            with suppress(OSError):  # With the workers that it has started.
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
        self._child = None

    def client(self) -> str:
        source, _, name = self._address.rpartition(":")
        source = str(Path(source).resolve()) if source.endswith(".py") else source
        return function_client(f"{source}:{name}", self.traits.kind == "async")

    def _start(self) -> Child:
        child = self._child = Child(__name__)
        try:
            child.connection.send(self._address)
            failure = self._hear(child, _LOADING_S, self._tick)
        except TimeoutError:
            failure = (
                f"it is still loading after {_LOADING_S} s. If the file starts a server, put that "
                'under `if __name__ == "__main__":`.'
            )
        except (OSError, EOFError):
            failure = "loading it ended the process. Run the file by itself to see why."
        except BaseException:
            self.close()
            raise
        if failure:
            self.close()
            raise InputError(f"{self._flag} {self._address}: {failure}")
        return child

    @staticmethod
    def _hear(child: Child, patience_s: float, tick: Callable[[], None]) -> Any:
        """Its next message that is more than a sign of life."""
        quiet_s = 0.0
        while quiet_s < patience_s:
            if not child.connection.poll(_SLICE_S):
                quiet_s += _SLICE_S
            elif (message := child.connection.recv()) is not None:
                return message
            else:
                quiet_s = 0
            tick()
        raise TimeoutError


def _load(address: str) -> Function:
    source, _, name = address.rpartition(":")
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise InputError(f"there is no file {source}. Check the path.")
    try:
        module = _run_file(path.resolve()) if source.endswith(".py") else _imported(source)
    except BaseException as error:
        raise InputError(f"loading it raised {describe_exception(error)}. Fix it there.") from None
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        remedy = suggest(name, own) if own else "Define it there."
        raise InputError(f"{source} has no {name}. {remedy}") from None
    if not callable(function) or isinstance(function, type):
        what = "a class" if isinstance(function, type) else f"a {type(function).__name__}"
        raise InputError(
            f"{name} is {what}. Name a function from a list of texts to their vectors, or an "
            "object's method, as in FILE.py:batcher.embed."
        )
    return function  # type: ignore[no-any-return]


def _imported(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return import_module(name)


def _run_file(path: Path) -> ModuleType:
    """It may import its neighbours, as a script does or as a package's module does."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    sys.path += [str(path.parent), str(Path.cwd())]
    *package, stem = path.relative_to(root).with_suffix("").parts
    module = ModuleType(".".join([*package, stem]))
    module.__file__, module.__package__ = str(path), ".".join(package)
    sys.modules.setdefault(module.__name__, module)
    # Compiled afresh: cached bytecode can hide an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def _serve(connection: Connection) -> None:
    loop = asyncio.new_event_loop()
    sys.argv, sys.dont_write_bytecode = sys.argv[:1], True
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    asyncio.set_event_loop(loop)  # A file may put its worker on the loop as it is loaded.
    target = FunctionTarget(_load(connection.recv()), loop)
    run_in_background(TARGETS_LOOP, loop)
    connection.send("")
    while True:
        calls, patience_s = connection.recv()
        replies = target.play(calls, patience_s, lambda: connection.send(None))
        connection.send((target.traits, target.last_error, replies))


if __name__ == "__main__":
    serve_parent(_serve)
    os._exit(0)  # Whatever threads the function has left.
