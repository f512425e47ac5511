"""Child processes that cannot outlive their parent, however the parent ends.

Each child holds the reading end of a pipe to which nobody writes. When the parent goes, even by
SIGKILL, the pipe closes and the child exits. A child has a session of its own, so that Ctrl-C
reaches the parent alone. A grandchild has a process group in that session: if it is stopped when
its parent goes, the kernel then wakes it and hangs it up.
"""

import fcntl
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

from harness.system.errors import HarnessError

# BLAS and the tokenizer would otherwise start threads outside the manifest's budget.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# With small pages, a worker's speed depends on where its weights happen to lie, and two equal
# workers differ by several percent. The user's own setting, if any, wins.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_STDERR = 2
_GRACE_S = 2
SILENCE_S = 20
"""A child that takes or finishes no message for this long is given up."""
_joined = threading.Event()
_lifelines = weakref.WeakSet[IO[bytes]]()
_WANTED = 65_536


def _let_go() -> None:
    """Close the children's pipes in a fork of the parent, which must not keep them open."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_let_go)


class Child:
    """Runs `python -m module`, which calls `serve_parent` for its end of `connection`."""

    def __init__(
        self, module: str, pass_fds: Sequence[int] = (), env: Mapping[str, str] = {}
    ) -> None:
        ours, theirs = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # Raises BlockingIOError.
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE_S, 0))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                pass_fds=(theirs.fileno(), *pass_fds),
                env=_HUGE_PAGES
                | dict(os.environ)
                | _ONE_THREAD
                | dict(env)
                | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=not _joined.is_set(),
                process_group=0 if _joined.is_set() else None,
            )
        assert self._process.stdin is not None
        _lifelines.add(self._process.stdin)
        self.connection = Connection(ours.detach())
        self.pid = self._process.pid

    def stop(self) -> None:
        """Give it a moment to end its own children, then kill it."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        if not self.connection.closed:
            self._process.communicate()
        self.connection.close()


def _import_path() -> list[str]:
    return [entry or "." for entry in sys.path]


def serve_parent(serve: Callable[[Connection], object]) -> None:
    """Run `serve` as a child's main function. A `HarnessError` is sent to the parent."""
    _joined.set()
    die_with(0)
    parent = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        try:
            serve(parent)
        except HarnessError as error:
            parent.send(error)


def die_with(lifeline: int) -> None:
    """End this process when the pipe closes. Linux kills it, even if it is stuck or stopped."""

    def wait() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=wait, daemon=True).start()


def allow_many_files() -> int:
    """Raise the limit on open files as far as it may go, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return wanted if soft < 0 else soft
