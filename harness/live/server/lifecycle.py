"""A server's life: take the port, warm up, serve, and drain on a signal."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import uvloop

from harness.core.errors import InputError, MachineError
from harness.files.places import KEY_VARIABLE
from harness.live.batcher import Replica
from harness.live.server.access_log import AccessLog
from harness.live.server.connections import Door, connection_limit
from harness.live.server.http import Clients
from harness.live.server.recorder import Recorder
from harness.live.server.routes import ROUTE, Routes
from harness.options.declared import Options

_BACKLOG = 4096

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
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        clients = Clients(
            connection_limit(batcher.conditions.workers),
            options.max_body_bytes,
            options.client_timeout_ms / 1000,
            options.keep_alive_ms / 1000,
        )
        routes = Routes(batcher, options, key, clients, recorder, access_log)
        door = Door(listener, clients, routes.attend, remark)
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        return runner.run(_run(door, clients, batcher, lambda: on_ready(url), remark))


async def _run(
    door: Door, clients: Clients, batcher: Replica, on_ready: Callable[[], None], remark: Say
) -> signal.Signals:
    loop = asyncio.get_running_loop()
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        clients.draining = True
        loop.run_in_executor(None, batcher.close, 0 if signals else None)
        if not signals:
            remark("Draining. A second signal gives up the open calls.")
        else:  # Nor is there patience left for those who do not read their replies.
            clients.timeout_s = min(clients.timeout_s, 1)
        signals.append(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number)
    serving = asyncio.create_task(door.serve())
    closed = asyncio.create_task(batcher.wait_closed())
    try:
        gc.freeze()  # A full collection of everything imported would stall every caller.
        on_ready()
        await next(asyncio.as_completed([closed, serving]))  # `serving` ends only by raising.
    finally:
        door.close()
        await asyncio.wait([serving], timeout=clients.timeout_s)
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
