"""One connection's HTTP/1.1: requests in, replies out, and whose turn it is. llhttp parses.

A call finds the caches cold, so each line of Python on its way is dear, and a web framework's
request and response objects cost more than the scheduler does.

Invariants:
- Requests are answered one at a time, in order. A client that leaves cancels its request.
- What is held for a client is bounded: one read of requests, one body, and one reply.
- Where more may still come, the server stops writing but reads on. Closing would reset the
  connection, and the client could lose its reply.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import httptools

from harness.live.server.body import too_large
from harness.live.server.errors import ApiError

_MOST_HEAD_BYTES = 65_536
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}

Reply = tuple[int, bytes, bytes]
"""The status, the header lines that describe the body, and the body."""
Attend = Callable[["Request"], Awaitable[Reply]]


@dataclass
class Clients:
    """What all connections share."""

    most: int
    max_body_bytes: int
    timeout_s: float
    keep_alive_s: float
    connections: set["Connection"] = field(default_factory=set)
    waiting: dict["Connection", None] = field(default_factory=dict)
    """Those on which it is the client's turn, with the longest wait first."""
    draining: bool = False
    date: bytes = b""


@dataclass(slots=True)
class Request:
    """It is attended to once its headers are here, so it can be refused before its body is."""

    connection: "Connection"
    method: bytes
    path: str
    headers: dict[bytes, bytes]
    """The names are in lower case."""
    keep_alive: bool
    body: bytearray = field(default_factory=bytearray)
    is_whole: bool = False
    error: ApiError | None = None
    """Why it will never be whole."""

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.strip(b" \t").decode(errors="surrogateescape")


class Connection(asyncio.Protocol):
    def __init__(self, clients: Clients, attend: Attend) -> None:
        self.client: str | None = None
        self._clients, self._attend = clients, attend
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._head_bytes = b"", dict[bytes, bytes](), 0
        self._arriving: Request | None = None
        self._requests: deque[Request] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._body_ended = asyncio.Event()
        self._between_calls = self._deaf = self._clogged = self._held_back = False
        self._unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self.client = (transport.get_extra_info("peername") or [None])[0]
        self._wait(self._clients.timeout_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.connections.discard(self)
        self._clients.waiting.pop(self, None)
        self._requests.clear()
        del self._parser  # It refers to this object, which would then wait for the collector.
        if self._answering is not None:
            self._answering.cancel()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._head_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._refuse_bytes(
                    "the request is not valid HTTP/1.1. If it is HTTPS, use http://."
                )
                break
        if self._head_bytes > _MOST_HEAD_BYTES:
            self._refuse_bytes(f"the headers are over {_MOST_HEAD_BYTES:,} bytes. Send fewer.")
        self._answer_next()
        if self._between_calls:  # Further bytes buy no time, or a trickle could last for ever.
            self._between_calls = False
            self._wait(self._clients.timeout_s)
        if self._requests:
            self._held_back = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._clogged = True

    def resume_writing(self) -> None:
        self._clogged = False
        self._answer_next()

    # The parser calls these.

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        parser, self._head_bytes = self._parser, 0
        path = (httptools.parse_url(self._url).path or b"/").decode("latin-1")
        if not parser.should_upgrade():
            path = unquote(path) if "%" in path else path
            headers, self._headers = self._headers, {}
            request = Request(self, parser.get_method(), path, headers, parser.should_keep_alive())
            self._arriving = request
            self._requests.append(request)

    def on_body(self, part: bytes) -> None:
        request, self._head_bytes = self._arriving, 0
        assert request is not None
        if len(request.body) + len(part) > self._clients.max_body_bytes:
            self.give_up_body(too_large(self._clients.max_body_bytes))
        else:
            request.body += part

    def on_message_complete(self) -> None:
        if (request := self._arriving) is not None:
            request.is_whole = request.error is None
            self._url, self._headers, self._arriving = b"", {}, None
            self._body_ended.set()

    async def await_body(self, request: Request) -> None:
        """For a request that is not whole yet. Raises ApiError if it never will be."""
        clients = self._clients
        if float(request.headers.get(b"content-length", 0)) > clients.max_body_bytes:
            raise too_large(clients.max_body_bytes)
        asks_first = (request.header(b"expect") or "").lower() == "100-continue"
        if asks_first and self._parser.get_http_version() == "1.1":
            self._transport.write(_STATUS_LINES[100] + b"\r\n")
        if request.error is None:
            self._wait(math.inf)  # The time is kept here, since a 408 can be sent.
            self._body_ended.clear()
            try:
                await asyncio.wait_for(self._body_ended.wait(), clients.timeout_s)
            except TimeoutError:
                late = f"the body did not arrive in {clients.timeout_s:g} s. Send it again."
                raise ApiError(408, "body_timeout", late) from None
            clients.waiting.pop(self, None)
        if request.error is not None:
            raise request.error

    @property
    def awaits_body(self) -> bool:
        return self._arriving is not None and self._answering is not None

    def give_up_body(self, error: ApiError) -> None:
        if self._arriving is not None:
            self._arriving.error = self._arriving.error or error
            self._body_ended.set()

    def waited_s(self) -> float:
        """A client that takes more of its reply starts the wait afresh."""
        if (unsent := self._transport.get_write_buffer_size()) != self._unsent:
            self._unsent = unsent
            self._wait(self._limit_s)
        return time.monotonic() - self._since_s

    def overdue(self) -> bool:
        return self.waited_s() > (self._clients.timeout_s if self._unsent else self._limit_s)

    def is_spare(self, idle_s: float, call_s: float) -> bool:
        """At closing. Whoever has just connected, or has begun a request, means to call."""
        return self.waited_s() > (idle_s if self._between_calls else call_s) and not self._unsent

    def drop(self) -> None:
        self._clients.waiting.pop(self, None)
        self._transport.abort()

    def _answer_next(self) -> None:
        if self._requests and self._answering is None and not self._clogged:
            self._between_calls = False
            self._clients.waiting.pop(self, None)
            self._answering = self._loop.create_task(self._answer(self._requests.popleft()))
            if self._held_back and not self._requests:
                self._held_back = False
                self._transport.resume_reading()

    async def _answer(self, request: Request) -> None:
        status, headers, body = await self._attend(request)
        clients, transport, self._answering = self._clients, self._transport, None
        if transport.is_closing():
            return
        # What is left of a body may never end. And when others wait for a place, this one yields.
        yields = clients.draining or len(clients.connections) >= clients.most
        stays = request.keep_alive and request.is_whole and not yields
        transport.write(
            b"%b%bContent-Length: %d\r\nDate: %b\r\nConnection: %b\r\n\r\n%b"
            % (
                _STATUS_LINES[status],
                headers,
                len(body),
                clients.date,
                b"keep-alive" if stays else b"close",
                b"" if request.method == b"HEAD" else body,
            )
        )
        if not stays:
            self._hang_up(lingering=bool(self._requests) or not request.is_whole)
            return
        self._between_calls = True
        self._wait(clients.keep_alive_s)
        self._answer_next()

    def _hang_up(self, lingering: bool) -> None:
        self._deaf = True
        self._requests.clear()
        if lingering and not self._transport.is_closing():
            self._transport.write_eof()
            self._transport.resume_reading()
        else:
            self._transport.close()
        self._wait(self._clients.timeout_s)

    def _decline_upgrade(self) -> bytes:
        """The same head without the offer, for a new parser: the old one would skip the body.

        Java's client offers HTTP/2 with every call.
        """
        old, self._parser = self._parser, httptools.HttpRequestParser(self)
        if self._headers.pop(b"upgrade", None) is None:  # CONNECT, which is then refused.
            return b"\0"
        first = b"%b %b HTTP/%b" % (old.get_method(), self._url, old.get_http_version().encode())
        lines = [first, *map(b": ".join, self._headers.items()), b"", b""]
        self._url, self._headers = b"", {}
        return b"\r\n".join(lines)

    def _refuse_bytes(self, message: str) -> None:
        if self._arriving is None:
            self._arriving = Request(self, b"", "", {}, keep_alive=False)
            self._requests.append(self._arriving)
        self._deaf = True
        self.give_up_body(ApiError(400, "invalid_http", message))

    def _wait(self, limit_s: float) -> None:
        self._since_s, self._limit_s = time.monotonic(), limit_s
        self._clients.waiting.pop(self, None)
        if not self._transport.is_closing() or self._transport.get_write_buffer_size():
            self._clients.waiting[self] = None
