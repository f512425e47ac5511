"""Which connections stay open, so that slow clients cannot shut others out.

Invariants:
- The server waits for no client without a time limit.
- Connections leave enough open files to replace a worker. At that limit, the connection that has
  kept the server waiting the longest makes room for a new one.
- A connection whose call is being worked on is never closed.
- When the server stops, each call that has reached it is answered first.
"""

import asyncio
import math
import socket
import time
from collections.abc import Callable
from email.utils import formatdate

import psutil

from harness.live.calls import CLOSED, NotServed
from harness.live.server.errors import api_error
from harness.live.server.http import Attend, Clients, Connection
from harness.machine.open_files import allow_many_files

_SPARE_FILES, _SPARE_FILES_A_WORKER = 16, 4
_GRACE_S = 0.5
"""A client has this long to send its call, however many others want its place."""
_LAST_CALL_S = 5
"""At closing, a busy client that has connected has this long to send its call."""
_RETRY_S = 0.02
_QUIET_S = 60


def connection_limit(workers: int) -> int:
    kept = psutil.Process().num_fds() + _SPARE_FILES + _SPARE_FILES_A_WORKER * workers
    return max(allow_many_files() - kept, 1)


class Door:
    def __init__(
        self, listener: socket.socket, clients: Clients, attend: Attend, warn: Callable[[str], None]
    ) -> None:
        self._listener, self._clients, self._attend = listener, clients, attend
        self._warn, self._warned_s = warn, -math.inf
        self._knock, self._closing = asyncio.Event(), False

    async def serve(self) -> None:
        """After `close`, it returns once every connection has had its answer and has ended."""
        clients = self._clients
        async with asyncio.TaskGroup() as tasks:
            clock = tasks.create_task(self._keep_time())
            while (accepted := await self._accept()) is not None:
                while len(clients.connections) >= clients.most:
                    await self._make_room()
                clients.connections.add(connection := Connection(clients, self._attend))
                tasks.create_task(self._attach(accepted, connection))
            self._listener.close()
            while clients.connections:
                await asyncio.sleep(_RETRY_S)
                for connection in list(clients.waiting):
                    if connection.awaits_body:
                        connection.give_up_body(api_error(NotServed(CLOSED)))
                    elif connection.is_spare(_GRACE_S, min(_LAST_CALL_S, clients.timeout_s)):
                        connection.drop()
            clock.cancel()

    def close(self) -> None:
        """Those who have connected already are still let in: the kernel would reset them."""
        self._closing = self._clients.draining = True
        self._knock.set()

    async def _accept(self) -> socket.socket | None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                return self._listener.accept()[0]
            except BlockingIOError:
                if self._closing:
                    return None
                self._knock.clear()
                loop.add_reader(self._listener.fileno(), self._knock.set)
                await self._knock.wait()
                loop.remove_reader(self._listener.fileno())
            except ConnectionError:
                continue
            except OSError:  # Something else has used up the open files.
                await self._make_room()
                await asyncio.sleep(_RETRY_S)

    async def _attach(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # The client has gone already.
            accepted.close()
            self._clients.connections.discard(connection)

    async def _make_room(self) -> None:
        if time.monotonic() > self._warned_s + _QUIET_S:
            self._warned_s = time.monotonic()
            self._warn(
                f"Warning: {len(self._clients.connections):,} connections are open, and no more "
                "files can be. Idle and slow ones are closed to make room. Raise the limit on "
                "open files (ulimit -n)."
            )
        oldest = next(iter(self._clients.waiting), None)
        if oldest is not None and oldest.waited_s() >= _GRACE_S:
            oldest.drop()
            await asyncio.sleep(0)
        else:
            await asyncio.sleep(_RETRY_S)

    async def _keep_time(self) -> None:
        clients = self._clients
        while True:
            clients.date = formatdate(usegmt=True).encode()
            await asyncio.sleep(min(1, clients.timeout_s / 4, clients.keep_alive_s / 4))
            for connection in list(clients.waiting):
                if connection.overdue():
                    connection.drop()
