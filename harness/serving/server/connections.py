"""Which connections stay open, so that slow or greedy clients cannot shut others out.

aiohttp speaks HTTP. This module adds limits on time, open files and memory.

Invariants:
- The server waits for no client without a time limit.
- When open files or memory run short, the client that has kept the server waiting longest yields.
- A connection whose call is being worked on is never closed, unless its client sends more.
- When the server stops, each call that has reached it is answered first.
"""

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import psutil
from aiohttp import web
from aiohttp.http import HttpProcessingError

from harness.measuring.options import Options
from harness.scheduling.request import QUEUE_FULL
from harness.serving.calls import CLOSED, NotServed
from harness.serving.server.errors import ApiError, api_error, too_large
from harness.system.processes import allow_many_files

_SPARE_FILES, _SPARE_FILES_A_WORKER = 16, 4
_BODIES_HELD = 32
"""The memory that all connections share, in bodies of the largest size."""
_OWN_BYTES = 65_536
"""What a connection may hold besides, so that a small call never lacks memory."""
_READ_BUFFER = memoryview(bytearray(32_768))
"""Reads are small, since every connection may have one before any memory can be freed."""
_PART_BYTES = 64
"""What Python needs to keep a part of a body, however short."""
_GRACE_S = 0.5
"""A client has this long to send its call, however many others want its place."""
_LAST_CALL_S = 5
"""At closing, a busy client that has connected has this long to send its call."""
_RETRY_S = 0.02
_QUIET_S = 60
_NO_MEMORY = NotServed(QUEUE_FULL, "the server holds too many large calls. Try again later.")

Refuse = Callable[[web.BaseRequest, ApiError], web.Response]


class Connections:
    """Accepts clients, and keeps the limits that they share."""

    def __init__(self, options: Options, workers: int, warn: Callable[[str], None]) -> None:
        kept = psutil.Process().num_fds() + _SPARE_FILES + _SPARE_FILES_A_WORKER * workers
        self.most = max(allow_many_files() - kept, 1)
        self.most_bytes = _BODIES_HELD * max(options.max_body_bytes, Options.max_body_bytes)
        self.timeout_s = options.client_timeout_ms / 1000
        self.keep_alive_s = options.keep_alive_ms / 1000
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, None] = {}
        """Those on which it is the client's turn, with the longest wait first."""
        self.held_bytes = 0
        self.draining = self._closing = False
        self._warn, self._warned_s = warn, -math.inf
        self._wake = asyncio.Event()

    async def serve(self, listener: socket.socket, app: web.Application, refuse: Refuse) -> None:
        """Accept clients until `close`, and return once each has had its answer and has gone."""
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        assert runner.server is not None
        async with asyncio.TaskGroup() as tasks:
            clock = tasks.create_task(self._drop_overdue())
            while (accepted := await self._accept(listener)) is not None:
                while len(self.open) >= self.most:
                    await self._free_a_file()
                self.open.add(connection := Connection(self, runner.server, refuse))
                tasks.create_task(self._attach(accepted, connection))
            listener.close()
            while self.open:
                await asyncio.sleep(_RETRY_S)
                for connection in list(self.waiting):
                    connection.wind_up()
            clock.cancel()

    def close(self) -> None:
        """Stop accepting, after those who have connected already: the kernel would reset them."""
        self._closing = self.draining = True
        self._wake.set()

    def free_memory(self) -> None:
        while self.held_bytes > self.most_bytes:
            if (oldest := next((each for each in self.waiting if each.held_bytes), None)) is None:
                return
            oldest.evict()

    async def _accept(self, listener: socket.socket) -> socket.socket | None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                return listener.accept()[0]
            except BlockingIOError:
                if self._closing:
                    return None
                self._wake.clear()
                loop.add_reader(listener, self._wake.set)
                await self._wake.wait()
                loop.remove_reader(listener)
            except ConnectionError:
                continue
            except OSError:  # Something else has used up the open files.
                await self._free_a_file()
                await asyncio.sleep(_RETRY_S)

    async def _attach(self, accepted: socket.socket, connection: "Connection") -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # The client has gone already.
            accepted.close()
            self.open.discard(connection)

    async def _free_a_file(self) -> None:
        if time.monotonic() > self._warned_s + _QUIET_S:
            self._warned_s = time.monotonic()
            self._warn(
                f"Warning: {len(self.open):,} connections are open, and no more files can be. Idle "
                "and slow ones are closed to make room. Raise the limit on open files (ulimit -n)."
            )
        oldest = next(iter(self.waiting), None)
        if oldest is not None and oldest.waited_s() >= _GRACE_S:
            oldest.drop()
            await asyncio.sleep(0)
        else:
            await asyncio.sleep(_RETRY_S)

    async def _drop_overdue(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.timeout_s / 4, self.keep_alive_s / 4))
            for connection in list(self.waiting):
                if connection.waited_s() > connection.limit_s:
                    connection.drop()


class Connection(web.RequestHandler, asyncio.BufferedProtocol):
    """aiohttp's connection, which also knows whose turn it is and how much memory it holds."""

    def __init__(self, shared: Connections, server: web.Server, refuse: Refuse) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # It would go on inflating a body that was refused.
            keepalive_timeout=1e9,  # `shared` keeps the time.
            lingering_time=shared.timeout_s,
            read_bufsize=len(_READ_BUFFER),
            max_line_size=_OWN_BYTES,
            max_field_size=_OWN_BYTES,
        )
        self._shared, self._refuse = shared, refuse
        self.held_bytes = self._received_bytes = self._call_bytes = self._unsent_bytes = 0
        self._idle = self._in_call = self._half_closed = self._finished = False
        self._body_timer: asyncio.Timeout | None = None
        self._body_error: ApiError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert self.transport is not None
        self._stream = self.transport
        self._stream.set_write_buffer_limits(0)  # A reply is counted until the kernel has it all.
        self._wait(self._shared.timeout_s)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._shared.open.discard(self)
        self._shared.waiting.pop(self, None)
        self._finish()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_READ_BUFFER[:nbytes]))
        if self._idle:  # Further bytes buy no time, or a trickle could last for ever.
            self._wait(self._shared.timeout_s)
        elif self not in self._shared.waiting:  # It sends ahead of its turn.
            self._wait(math.inf)
        self._received_bytes += nbytes
        self.hold(0)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open only to answer a GET. A caller who half-closes looks like one who has left."""
        self._half_closed = True
        self._wait(_GRACE_S)
        return self._received_bytes > 0 and not (self._in_call or self._finished)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Refuse bad HTTP in the usual shape. aiohttp's own log and reply quote the caller."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        response = self._refuse(request, _invalid_http())
        response.force_close()
        return response

    def begin(self, request: web.BaseRequest) -> None:
        """Take the turn, now that a request's headers are here."""
        self._idle, self._in_call = False, request.method == "POST"
        self._shared.waiting.pop(self, None)
        if self._in_call and self._half_closed:
            self.drop()

    async def receive(self, request: web.BaseRequest, max_bytes: int) -> bytes:
        """Read a request's body, within the limits on its size, its time and the shared memory."""
        if (request.content_length or 0) > max_bytes:
            raise too_large(max_bytes)
        parts, timeout_s = list[bytes](), self._shared.timeout_s
        self._wait(math.inf)  # The time is kept here, since a 408 can be sent.
        try:
            async with asyncio.timeout(timeout_s) as self._body_timer:
                async for part in request.content.iter_any():
                    if request.content.total_bytes > max_bytes:
                        raise too_large(max_bytes)
                    parts.append(part)  # One growing buffer would leave as much again in holes.
                    self.hold(_PART_BYTES)
            if self._body_error is not None:  # It was refused just as its last part came.
                raise TimeoutError
            return b"".join(parts)
        except TimeoutError:
            late = f"the body did not arrive in {timeout_s:g} s. Send it again."
            raise self._body_error or ApiError(408, "body_timeout", late) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise _invalid_http() from None
        finally:
            parts.clear()  # An error's traceback would keep it.
            self._body_timer = self._body_error = None
            self._shared.waiting.pop(self, None)

    def admit(self, size: int) -> None:
        """Hold a call's bytes, or refuse a large one while others' work takes half the memory."""
        shared = self._shared
        if self._received_bytes + size > _OWN_BYTES:
            others = shared.open.difference(shared.waiting, [self])
            if sum(each.held_bytes for each in others) > shared.most_bytes / 2:
                raise api_error(_NO_MEMORY)
        self.hold(size)

    def hold(self, size: int) -> None:
        """Count so many more bytes as this connection's, until its reply is sent."""
        self._call_bytes += size
        total = 0 if self._finished else self._received_bytes + self._call_bytes
        before, self.held_bytes = self.held_bytes, max(total - _OWN_BYTES, 0)
        self._shared.held_bytes += self.held_bytes - before
        if self.held_bytes > before:
            self._shared.free_memory()

    async def send(self, request: web.BaseRequest, response: web.Response) -> None:
        """Send a reply, and give the turn back to the client."""
        shared, is_whole, head_bytes = self._shared, request.content.is_eof(), _head_bytes(request)
        if (
            shared.draining
            or self._half_closed
            or self._finished
            or not is_whole  # What is left of the body may never end.
            or len(shared.open) >= shared.most  # Others wait for a place.
            or head_bytes > _OWN_BYTES  # aiohttp would keep the headers until the next request.
            or request.version < (1, 1)  # Nothing else would end a reply of unknown length.
        ):
            response.force_close()
        self._wait(shared.timeout_s)
        self.hold(2 * (response.content_length or 0))
        with suppress(OSError):  # The client has gone.
            await response.prepare(request)
            await response.write_eof()
            if not is_whole:  # aiohttp reads on and discards: closing could lose the reply.
                self._finish()
                self._stream.write_eof()
        # What came beyond this request's bytes is the next one's.
        self._received_bytes -= min(head_bytes + request.content.total_bytes, self._received_bytes)
        self.hold(-self._call_bytes)
        self._wait(shared.keep_alive_s if is_whole else shared.timeout_s)
        self._idle, self._in_call = is_whole, False

    async def paced(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Take turns with the client over a long reply, so that one piece is held at a time."""
        self._shared.waiting.pop(self, None)
        async for piece in pieces:
            self.hold(2 * len(piece))  # The transport keeps a copy.
            self._wait(self._shared.timeout_s)
            yield piece
            self.hold(-2 * len(piece))
            self._shared.waiting.pop(self, None)
            await asyncio.sleep(0)
        self._wait(self._shared.timeout_s)

    def waited_s(self) -> float:
        """How long it has been the client's turn. Taking more of a reply starts that afresh."""
        if (unsent := self._stream.get_write_buffer_size()) != self._unsent_bytes:
            self._unsent_bytes = unsent
            self._wait(self.limit_s)
        return time.monotonic() - self._since_s

    def evict(self) -> None:
        """Give up this connection's memory, with a 429 if its body is still arriving."""
        self._finish()
        if not self._stop_body(_NO_MEMORY):
            self.drop()

    def wind_up(self) -> None:
        """End a wait as the server closes. Whoever has just connected still means to call."""
        waited_s = self.waited_s()
        patience_s = _GRACE_S if self._idle or self._finished else _LAST_CALL_S
        is_spare = waited_s > patience_s and not self._unsent_bytes
        if not self._stop_body(NotServed(CLOSED)) and (
            is_spare or waited_s > self._shared.timeout_s
        ):
            self.drop()

    def drop(self) -> None:
        self._shared.waiting.pop(self, None)
        self._stream.abort()

    def _stop_body(self, cause: NotServed) -> bool:
        """Refuse the call whose body is arriving. Returns whether there is one."""
        if self._body_timer is not None and not self._body_timer.expired():
            self._body_error = api_error(cause)
            self._body_timer.reschedule(0)
        return self._body_timer is not None

    def _finish(self) -> None:
        self._finished = True
        self.hold(0)

    def _wait(self, limit_s: float) -> None:
        """Start the client's turn."""
        self._since_s, self.limit_s, self._idle = time.monotonic(), limit_s, False
        self._shared.waiting.pop(self, None)
        if not self._stream.is_closing() or self._stream.get_write_buffer_size():
            self._shared.waiting[self] = None


def _head_bytes(request: web.BaseRequest) -> int:
    """Estimate, a little high, the size of a request's first line and headers."""
    headers = sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
    return 32 + len(request.raw_path) + headers


def _invalid_http() -> ApiError:
    return ApiError(
        400,
        "invalid_http",
        "the request is not valid HTTP/1.1. Send a Host header, and see that the headers are not "
        "over 128 lines of 64 KiB. If it is HTTPS, use http://.",
    )
