"""The real server in a child process, on loopback.

Run as a module, it is that server. Importing it needs the `http` extra.
"""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil

from harness.core.errors import HarnessError, MachineError
from harness.core.progress import Tick
from harness.files.places import KEY_VARIABLE
from harness.live.batcher import Replica
from harness.live.server.lifecycle import serve
from harness.machine.child import Child, serve_parent
from harness.machine.cpus import pin
from harness.machine.health import MB
from harness.model.manifest import NO_PROMPT, Manifest
from harness.options.declared import Options

_TICK_S = 0.5


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    front: psutil.Process

    @property
    def front_rss_mb(self) -> float:
        return round(float(self.front.memory_info().rss) / MB, 1)


def measured_prompt(manifest: Manifest) -> str | None:
    """Name the prompt that a replay has, where a server would ask for one: it has none."""
    return NO_PROMPT if manifest.needs_prompt_name else None


@contextmanager
def serving(make: Callable[[], Replica], cpus: list[int], tick: Tick) -> Iterator[Server]:
    """`make` is called in the child. The key keeps the machine's other users out."""
    child, key = Child(__name__), secrets.token_hex()
    try:
        child.connection.send((make, cpus, key))
        while not child.connection.poll(_TICK_S):
            tick()
        if isinstance(url := child.connection.recv(), HarnessError):
            raise url
        yield Server(url, key, psutil.Process(child.pid))
    except (EOFError, ConnectionError, psutil.NoSuchProcess):
        raise MachineError("the server ended unexpectedly. Check the free memory.") from None
    finally:
        child.kill()


def _serve(parent: Connection) -> None:
    make, cpus, os.environ[KEY_VARIABLE] = parent.recv()
    pin(os.getpid(), cpus)
    serve(make(), Options(port=0), parent.send, lambda _remark: None)


if __name__ == "__main__":
    serve_parent(_serve)
