"""A process that runs policies tells another, through a pipe, that it is well or where it is not.

Each second a thread writes a beat. While a policy is overdue it writes every thread's stack
instead. If one C call holds the GIL that thread cannot run, and then `faulthandler`, whose timer
needs no GIL, writes the stacks. Several sets of stacks with no beat between them are the end.
"""

import faulthandler
import math
import os
import re
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

from harness.core.errors import InputError, PolicyError
from harness.machine import watchdog

_BEAT, _FAREWELL, _NAME = b"\0", b"\1", b"\2"
_OVERDUE = "overdue"
"""It stands where `faulthandler` writes a time."""
HELD_S = 2
_FRAME = re.compile(r'File "(.*)", line (\d+) in ')


def start_pulse(descriptor: int) -> None:
    def announce(name: str) -> None:
        os.write(descriptor, _NAME + name.encode(errors="replace") + _BEAT)

    watchdog.announce = announce
    threading.Thread(target=_beat, args=[descriptor], name="pulse", daemon=True).start()


def say_farewell(descriptor: int, status: int) -> None:
    """This process is ending of our own accord."""
    os.write(descriptor, _FAREWELL + b"%03d" % status)


def _beat(descriptor: int) -> None:
    stopwatches: dict[int, watchdog.Stopwatch] = defaultdict(watchdog.Stopwatch)
    with suppress(OSError, InputError):
        every_s = watchdog.Stopwatch().every_s
        while True:
            faulthandler.dump_traceback_later(HELD_S, repeat=True, file=descriptor)
            if sum(stopwatches[n].overdue(frame) for n, frame in sys._current_frames().items()):
                os.write(descriptor, f"Timeout ({_OVERDUE})!\n".encode())
                faulthandler.dump_traceback(descriptor)
            else:
                os.write(descriptor, _BEAT)
            time.sleep(every_s)


class Pulse:
    """The listening end. It closes `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._heard = descriptor, b""
        self.ended, self.policy = False, ""
        self.farewell_status: int | None = None

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def listen(self) -> PolicyError | None:
        """Once the pipe is readable. Returns an error if a policy is stuck for good."""
        data = os.read(self._descriptor, 1 << 16)
        self.ended = not data
        if _FAREWELL in data:
            self.farewell_status = int(data.partition(_FAREWELL)[2][:3])
        before, _, self._heard = (self._heard[-(1 << 20) :] + data).rpartition(_BEAT)
        if _NAME in before:
            self.policy = before.rpartition(_NAME)[2].partition(_BEAT)[0].decode(errors="replace")
        # The last set may not have come whole yet.
        sets = self._heard.decode("unicode_escape", errors="replace").split("Timeout (")[1:]
        for thread in sets[-2].split("\n\n") if sets and len(sets) >= _last_stacks(sets) else ():
            frames = [(file, int(line)) for file, line in _FRAME.findall(thread)]
            if error := watchdog.stuck_error(self.policy, frames[::-1], "\n  ..." not in thread):
                return error
        return None


def _last_stacks(sets: list[str]) -> int:
    """An overdue policy has had its time. A C call is given as long."""
    if sets[0].startswith(_OVERDUE):
        return 3
    return max(math.ceil(watchdog.patience_s() / HELD_S), 3)
