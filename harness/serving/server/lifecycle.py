"""A server's life: take the port, warm up, serve, and drain on a signal."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

from harness.measuring.options import Options
from harness.serving.batcher import Replica
from harness.serving.server.connections import Connections
from harness.serving.server.recorder import AccessLog, Recorder
from harness.serving.server.routes import ROUTE, Routes
from harness.system.errors import InputError, MachineError
from harness.system.places import KEY_VARIABLE

_BACKLOG = 4096

Say = Callable[[str], None]


def _api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    # An empty one is more likely a secret that failed to load than a wish for an open server.
    if key is not None and not (key.strip() and key.strip().isprintable() and key.isascii()):
        raise InputError(f"{KEY_VARIABLE} is empty, or not plain ASCII. Set a key, or unset it.")
    return key and key.strip()


def serve(batcher: Replica, options: Options, on_ready: Say, remark: Say) -> signal.Signals:
    """Serve until a signal, and return that signal. `on_ready` is given the route's URL."""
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
        runner = stack.enter_context(asyncio.Runner())
        connections = Connections(options, batcher.conditions.workers, remark)
        routes = Routes(batcher, options, key, connections, recorder, access_log)
        loop, signals = runner.get_loop(), list[signal.Signals]()

        def on_signal(number: signal.Signals) -> None:
            connections.draining = True
            loop.run_in_executor(None, batcher.close, 0 if signals else None)
            if not signals:
                remark("Finishing the open calls. A second signal stops at once.")
            else:  # Nor is there patience left for those who do not read their replies.
                connections.timeout_s = min(connections.timeout_s, 1)
            signals.append(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal, number)
        _listen(listener)
        gc.freeze()  # A full collection of everything imported would stall every caller.
        on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}{ROUTE}")
        runner.run(_until_closed(batcher, connections, listener, routes))
        return signals[0]


async def _until_closed(
    batcher: Replica, connections: Connections, listener: socket.socket, routes: Routes
) -> None:
    serving = asyncio.create_task(connections.serve(listener, routes.app, routes.refuse_bytes))
    try:  # `serving` ends only by raising.
        await next(asyncio.as_completed([asyncio.create_task(batcher.wait_closed()), serving]))
    finally:
        connections.close()
        await asyncio.wait([serving], timeout=connections.timeout_s)


def _bind(host: str, port: int) -> socket.socket:
    """Take the port without listening, so that nobody connects before the workers are warm."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"--host {host} is unknown. Give an address of this machine.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
    listener = socket.socket(family, kind, protocol)
    # While SO_REUSEADDR is on, a second server can bind too. So it is on only to get past what
    # an earlier server's connections have left behind.
    for reuse in (False, True):
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            listener.bind(address)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
            return listener
        except OSError as error:
            refusal = _cannot_listen(host, port, error)
    listener.close()
    raise refusal


def _listen(listener: socket.socket) -> None:
    listener.setblocking(False)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: OSError) -> MachineError:
    return MachineError(
        f"cannot listen on {host}, port {port}: {error.strerror}. "
        "Check --host, or give another --port; 0 picks a free one."
    )
