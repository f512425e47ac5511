"""A command that may run a user's policy carries on in a child, and this process watches it.

Invariants:
- The child dies with this process, and gets the signals that are sent to it. It has a session of
  its own, so a signal to the whole group, such as Ctrl-C, reaches it only once.
- This process ends as the child did, unless a policy hung the child or ended it.
"""

import math
import os
import select
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.scheduling.pulse import LOOK_S, Pulse, beating
from harness.system.errors import HarnessError
from harness.system.messages import flag_values
from harness.system.processes import die_with

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_LEAVING_S = 3
_SHOW_CURSOR = "\x1b[?25h\n"


def names_users_policy(words: Sequence[str]) -> bool:
    """Tell from the raw words whether a command runs a user's policy.

    No thread may exist yet, or the process could not fork.
    """
    specs = flag_values(words, "--policy")
    resumed = flag_values(words, "--out") if "--resume" in words else []
    for stored in flag_values(words, "--from") + [out for out in resumed if Path(out).is_dir()]:
        from harness.measuring.records.store import read_result

        with suppress(HarnessError):
            specs += [policy.spec for policy in read_result(Path(stored)).plan.policies]
    if not specs and list(words[:1]) != ["policies"]:
        return False
    from harness.scheduling.specs import BUILT_IN, named_policies, split_spec

    with suppress(HarnessError):
        names = {split_spec(spec)[0] for spec in specs} or named_policies().keys()
        return not names <= BUILT_IN.keys()
    return False


@contextmanager
def supervised(words: Sequence[str]) -> Iterator[None]:
    """Run the block in a watched child, if these words name a user's policy."""
    if not names_users_policy(words):
        yield
        return
    pulse, (lifeline, held) = Pulse(), os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    if child := os.fork():
        try:
            os._exit(_supervise(child, pulse))
        except HarnessError as error:
            from harness.cli.app import fail

            print(_SHOW_CURSOR if sys.stderr.isatty() else "", end="", file=sys.stderr)
            fail(error)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    os.close(held)
    die_with(lifeline)
    with beating(pulse.descriptor):
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()


def _pass_on(child: int, number: int) -> None:
    with suppress(ProcessLookupError):  # It has just ended.
        os.kill(child, number)


def _stop_together(child: int) -> None:
    _pass_on(child, signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    _pass_on(child, signal.SIGCONT)


def _supervise(child: int, pulse: Pulse) -> int:
    """Wait for the child's exit status. Raises PolicyError if a policy is at fault."""
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _frame: _pass_on(child, number))
    signal.signal(signal.SIGTSTP, lambda _number, _frame: _stop_together(child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    leaves_by_s = math.inf
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if pulse.status is not None:
            leaves_by_s = min(leaves_by_s, time.monotonic() + _LEAVING_S)
            if time.monotonic() > leaves_by_s:  # A policy's own thread keeps it alive.
                return pulse.status
        select.select([pulse], [], [], LOOK_S if pulse.status is None else 0.01)
        try:
            pulse.check(child)
        except HarnessError:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
    for number in _PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
    pulse.check_ending(status := os.waitstatus_to_exitcode(ended[1]))
    if status < 0:
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
