"""Watches a process that runs policies from outside it. The one sign of a hang is silence.

The process writes a beat to a pipe each second, unless a policy is still in the same call. If a C
call holds the GIL, or the process is stopped, it cannot beat either. After a silence the listener
sends a signal, and `faulthandler`, which needs no GIL, answers with every thread's stack.
"""

import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from harness.scheduling import watchdog
from harness.system import processes
from harness.system.errors import HarnessError, InputError, MachineError, PolicyError

LOOK_S = 0.25
GRACE_S = 2
"""The process's own watchdog has this long to end a stuck policy first."""
_SHOW_STACKS = signal.SIGURG  # It is ignored until there is a handler.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in ')


@contextmanager
def beating(descriptor: int) -> Iterator[None]:
    """Beat from now on. A beat holds the latest policy's name and, after the block, a status."""
    state: dict[str, Any] = {"policy": "", "status": None}
    in_order = threading.Lock()

    def beat(**news: object) -> None:
        with in_order, suppress(OSError):
            state.update(news)
            os.write(descriptor, b"\0%b\n" % json.dumps(state).encode())

    def keep_beating() -> None:
        watches: dict[int, watchdog.Stopwatch] = defaultdict(watchdog.Stopwatch)
        with suppress(InputError):  # The watchdog reports a bad limit.
            while True:
                if not sum(watches[n].waited_s(at) for n, at in sys._current_frames().items()):
                    beat()
                time.sleep(watchdog.look_every_s())

    faulthandler.register(_SHOW_STACKS, descriptor)
    watchdog.announce = lambda name: None if name == state["policy"] else beat(policy=name)
    threading.Thread(target=keep_beating, name="pulse", daemon=True).start()
    status = 1
    try:
        yield
    except SystemExit as ending:
        status = int(ending.code or 0)
        raise
    finally:
        beat(status=status)


class Pulse:
    """The listening end. The process is given `descriptor`, for `beating`."""

    def __init__(self) -> None:
        self._pipe, self.descriptor = os.pipe()
        os.set_blocking(self._pipe, False)
        self._policy, self._stacks, self._looked_s = "", b"", time.monotonic()
        self.silent_s = 0.0
        self.status: int | None = None
        """Its exit status, once it has left the block and so is ending of its own accord."""

    def fileno(self) -> int:
        return self._pipe

    def close(self) -> None:
        os.close(self._pipe)
        os.close(self.descriptor)

    def check(self, pid: int) -> None:
        """Raise PolicyError if a policy is stuck. A long gap between checks counts as a second."""
        before_s, self._looked_s = self._looked_s, time.monotonic()
        self.silent_s += min(self._looked_s - before_s, 1)
        if not self._read() and self._stacks:  # They have come whole.
            stacks, self._stacks = self._stacks.decode("unicode_escape", errors="replace"), b""
            for stack in stacks.split("\n\n"):
                frames = [(file, int(line)) for file, line in _FRAME.findall(stack)][::-1]
                if error := watchdog.stuck_error(self._policy, frames, "\n  ..." not in stack):
                    raise error
            self.silent_s = 0  # It is alive, and busy with work of our own.
        if not self._stacks and self.silent_s > GRACE_S and self.overdue_s > 0:
            os.kill(pid, _SHOW_STACKS)

    @property
    def overdue_s(self) -> float:
        """How much longer it has been silent than a policy may be."""
        return self.silent_s - watchdog.patience_s() - GRACE_S

    def check_ending(self, status: int) -> None:
        """Raise PolicyError if this status shows that a policy crashed or ended the process."""
        self._read()
        if -status in _CRASHES:
            raise PolicyError(
                f"the process crashed with {signal.Signals(-status).name}, most likely in policy "
                f"{self._policy}. To see where, set PYTHONFAULTHANDLER=1."
            )
        if status >= 0 and self.status is None and self._policy:
            raise PolicyError(
                f"policy {self._policy} ended the process, with status {status}. "
                "Take out its call of os._exit()."
            )

    def _read(self) -> bool:
        try:
            data = os.read(self._pipe, 1 << 20)
        except BlockingIOError:
            return False
        _, beat, self._stacks = (self._stacks + data).rpartition(b"\0")
        if beat:
            state, _, self._stacks = self._stacks.partition(b"\n")
            self._policy, self.status = json.loads(state).values()
            self.silent_s = 0
        return True


class WatchedChild(processes.Child):
    """A child that runs policies, within `beating(parent.recv())`. Errors call it `name`."""

    def __init__(self, module: str, name: str, pass_fds: Sequence[int] = ()) -> None:
        self.pulse, self._name = Pulse(), name
        super().__init__(module, [*pass_fds, self.pulse.descriptor])
        self.send(self.pulse.descriptor)

    def close(self) -> None:
        self.stop()
        self.pulse.close()

    def check(self) -> None:
        """Raise if it hangs. Call it every `LOOK_S` or so, while waiting for a message."""
        try:
            self.pulse.check(self.pid)
        except PolicyError:
            self.kill()
            raise
        if self.pulse.silent_s >= processes.SILENCE_S and self.pulse.overdue_s > GRACE_S:
            raise self._silent()

    def send(self, message: object) -> None:
        try:
            with suppress(ConnectionError):  # It has ended, and `receive` will say so.
                self.connection.send(message)
        except BlockingIOError:
            raise self._silent() from None

    def receive(self) -> Any:
        try:
            message = self.connection.recv()
        except BlockingIOError:
            raise self._silent() from None
        except (EOFError, ConnectionError):
            self.kill()
            self.pulse.check_ending(self._process.returncode)
            raise MachineError(
                f"{self._name} ended unexpectedly. If the system killed it for memory, shorten the "
                "trace."
            ) from None
        if isinstance(message, HarnessError):
            raise message
        return message

    def _silent(self) -> MachineError:
        self.kill()
        return MachineError(
            f"{self._name} gave no sign of life for {processes.SILENCE_S} s. Check that nothing "
            "stops its process."
        )
