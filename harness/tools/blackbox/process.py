"""FILE.py:NAME as a target, in a process of its own.

So it can be started afresh after a fault, and nothing that it does can hang or end the command.
"""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.system.errors import InputError
from harness.system.processes import Child, serve_parent
from harness.system.users_code import load_named
from harness.tools.blackbox.function import TARGETS_LOOP, Function, FunctionTarget, Kinds, traits_of
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.script import function_client
from harness.tools.blackbox.target import LOADING_S, Reply, Target, run_in_background

_SLICE_S = 0.1
_HASH_SEED = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "1")}
"""The same in every process, so that a stand-in model which uses `hash` agrees with itself."""


class ProcessTarget(Target):
    restarts = True

    def __init__(
        self,
        addresses: Sequence[str],
        flag: str,
        tick: Callable[[], None],
        refusals: Sequence[str] = (),
    ) -> None:
        for address in addresses:
            if not all(address.rpartition(":")[::2]):
                raise InputError(f"{flag} {address} names no function. Write FILE.py:NAME.")
        self._addresses, self._flag, self._tick, self._refusals = addresses, flag, tick, refusals
        self._child: Child | None = None
        self._kinds: Kinds = {}
        self.traits = traits_of(self._kinds, len(addresses))
        self._start()

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        child, start_ns = self._child or self._start(), time.monotonic_ns()
        try:
            child.connection.send((calls, patience_s, self._kinds))
            # It falls silent only if a call holds the interpreter's lock.
            self._kinds, self.last_error, replies = self._hear(child, patience_s + 1, tick)
        except (OSError, EOFError) as error:
            self.close()
            lost = Reply("silent" if isinstance(error, TimeoutError) else "died")
            lost.start_ns, lost.end_ns = start_ns, time.monotonic_ns()
            return [lost, *(Reply("unsent") for _ in calls[1:])]
        self.traits = traits_of(self._kinds, len(self._addresses))
        return list(replies)

    def another(self) -> "ProcessTarget | None":
        try:
            return ProcessTarget(self._addresses, self._flag, self._tick, self._refusals)
        except InputError:  # It may hold a port or a device.
            return None

    def close(self) -> None:
        if self._child is not None:
            with suppress(OSError):  # With the workers that it has started.
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
        self._child = None

    def client(self) -> str:
        return function_client(list(map(_absolute, self._addresses)), self._kinds)

    def _start(self) -> Child:
        child = self._child = Child(__name__, env=_HASH_SEED)
        try:
            child.connection.send((self._addresses, self._refusals))
            failure = self._hear(child, LOADING_S, self._tick)
        except TimeoutError:
            failure = (
                f"it is still loading after {LOADING_S} s. If the file starts a server, put that "
                'under `if __name__ == "__main__":`.'
            )
        except (OSError, EOFError):
            failure = "loading it ended the process. Run the file by itself to see why."
        except BaseException:
            self.close()
            raise
        if failure:
            self.close()
            raise InputError(f"{self._flag} {' '.join(self._addresses)}: {failure}")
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


def _absolute(address: str) -> str:
    source, _, name = address.rpartition(":")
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
    target = FunctionTarget([_load(each, modules) for each in addresses], refusals, loop)
    run_in_background(TARGETS_LOOP, loop)
    connection.send("")
    while True:
        calls, patience_s, kinds = connection.recv()
        target.kinds |= kinds
        replies = target.play(calls, patience_s, lambda: connection.send(None))
        connection.send((target.kinds, target.last_error, replies))


if __name__ == "__main__":
    serve_parent(_serve)
    os._exit(0)  # Whatever threads the function has left.
