"""A server's life: take the port, warm up, serve, and drain on a signal."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

from aiohttp import web
from aiohttp.http import HttpProcessingError

from harness.core.errors import InputError, MachineError
from harness.files.places import KEY_VARIABLE
from harness.live.batcher import Replica
from harness.live.server.access_log import AccessLog
from harness.live.server.connections import Connections, connection_limit
from harness.live.server.recorder import Recorder
from harness.live.server.routes import ROUTE, Routes
from harness.options.declared import Options

_BACKLOG = 4096
_LAST_REPLIES_S = 2
_NEVER_S = 1e9

Say = Callable[[str], None]


def _api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    # An empty one is more likely a secret that failed to load than a wish for an open server.
    if key is not None and not (key.strip() and key.strip().isprintable() and key.isascii()):
        raise InputError(f"{KEY_VARIABLE} is empty, or not plain ASCII. Set a key, or unset it.")
    return key and key.strip()


def serve(batcher: Replica, options: Options, on_ready: Say, remark: Say) -> signal.Signals:
    """Returns the signal that ended it. `on_ready` is given the route's URL."""
    with ExitStack() as stack:
        # First what fails the soonest.
        key = _api_key()
        listener = stack.enter_context(_bind(options.host, options.port))
        log = options.access_log
        access_log = stack.enter_context(closing(AccessLog(log, remark))) if log else None
        address, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(address).is_loopback:
            remark(f"Anyone who can reach {address} may call. Set {KEY_VARIABLE} to ask for a key.")
        stack.enter_context(batcher)
        record = options.record
        recorder = stack.enter_context(closing(Recorder(record, remark))) if record else None
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}{ROUTE}"
        connections = Connections(
            connection_limit(batcher.conditions.workers),
            options.client_timeout_ms / 1000,
            options.keep_alive_ms / 1000,
            remark,
        )
        app = Routes(batcher, options, key, connections, recorder, access_log).app()
        return asyncio.run(_run(app, listener, connections, batcher, lambda: on_ready(url), remark))


async def _run(
    app: web.Application,
    listener: socket.socket,
    connections: Connections,
    batcher: Replica,
    on_ready: Callable[[], None],
    remark: Say,
) -> signal.Signals:
    loop = asyncio.get_running_loop()
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        loop.run_in_executor(None, batcher.close, 0 if signals else None)
        if not signals:
            remark("Draining. A second signal gives up the open calls.")
        signals.append(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=_LAST_REPLIES_S,
        auto_decompress=False,
        keepalive_timeout=_NEVER_S,  # `connections` keeps the time.
    )
    await runner.setup()
    assert runner.server is not None
    listener.setblocking(False)
    listener.listen(_BACKLOG)
    accepting = asyncio.create_task(connections.serve(listener, runner.server))
    closed = asyncio.create_task(batcher.wait_closed())
    try:
        gc.freeze()  # A full collection of everything imported would stall every caller.
        on_ready()
        await next(asyncio.as_completed([closed, accepting]))  # `accepting` ends only by raising.
    finally:
        accepting.cancel()
        await runner.cleanup()
    return signals[0]


def _bind(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that nobody connects before the workers are warm."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"--host {host} is unknown. Give an address of this machine.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise MachineError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Check --host, or give another --port; 0 picks a free one."
        ) from error
    return listener


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Bad HTTP gets its 400. Its traceback would fill the log, and may quote a caller's text."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
