"""An open loop over HTTP: each call leaves at its own time, whatever became of the others.

There is no cap on connections, no retry and no redirect. Each would hide what the server did.
"""

import asyncio
import errno
import gc
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from harness.scheduling.request import NS_PER_S, Outcome
from harness.system.errors import MachineError, missing_extra
from harness.system.processes import allow_many_files, usual_ctrl_c
from harness.tools.blackbox.protocols import Route, TextResult
from harness.tools.blackbox.record import TIMEOUT
from harness.tools.blackbox.target import MALFORMED

try:
    import aiohttp
except ModuleNotFoundError:
    raise missing_extra("--url", "http") from None

NO_CONNECTION = "no_connection"
TLS_FAILED = "tls_failed"
CONNECTION_LOST = "connection_lost"
TIMED_OUT = TextResult(Outcome.FAILED, TIMEOUT)

_MOST_BYTES_AN_INPUT = 4 * 2**20
_KEEP_ALIVE_S = 1.5
"""Below servers' usual 2 to 75, so that no call goes down a connection that is being closed."""
_TICK_S = 0.5
_BLOCK_NS = NS_PER_S // 2

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Post:
    """Times count from the start of the replay."""

    texts: Sequence[str]
    at_ns: int
    give_up_ns: int
    given_up: TextResult = TIMED_OUT
    """What its inputs come to if no reply is in by `give_up_ns`. The connection is then closed."""


Deliver = Callable[[int, list[TextResult], int], None]
"""Takes a call's number, its answers, and the time at which it ended."""


def play_in_blocks(
    replays: Sequence[tuple[Route, Sequence[Post], Deliver]], tick: Callable[[], None]
) -> list[list[int]]:
    """One server at a time, each on a clock that stands still during the others' blocks.

    Calls are in order of time. Returns how late each one left, in nanoseconds.

    A server cannot be paused, so its block ends only when it has no call open. Cutting a backlog
    short would make overload look fast.
    """

    async def keep_ticking() -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            tick()

    async def play_all() -> list[list[int]]:
        ticking, turn = asyncio.create_task(keep_ticking()), asyncio.Lock()
        block_ns = _BLOCK_NS if len(replays) > 1 else math.inf
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_play(*each, turn, block_ns)) for each in replays]
        ticking.cancel()
        return [task.result() for task in tasks]

    allow_many_files()
    gc.freeze()  # A full collection would stall the sender for tens of milliseconds.
    try:
        with usual_ctrl_c():
            return _run(play_all())
    except ExceptionGroup as group:
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None
    finally:
        gc.unfreeze()


def _run(main: Coroutine[Any, Any, T]) -> T:
    """A notebook's thread already runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, main).result()
    return asyncio.run(main)


async def _play(
    route: Route, calls: Sequence[Post], deliver: Deliver, turn: asyncio.Lock, block_ns: float
) -> list[int]:
    lateness_ns: list[int] = []

    def now_ns() -> int:
        return time.monotonic_ns() - started_ns

    async def send(number: int, call: Post) -> None:
        lateness_ns.append(now_ns() - call.at_ns)
        answers = None
        with suppress(TimeoutError):
            async with asyncio.timeout((call.give_up_ns - now_ns()) / NS_PER_S):
                answers = await post(connections, route, call.texts)
        end_ns = now_ns()
        if answers is None or end_ns > call.give_up_ns:  # A late wake-up must not beat a deadline.
            answers, end_ns = [call.given_up] * len(call.texts), call.give_up_ns
        deliver(number, answers, end_ns)

    async with session(route) as connections, turn, asyncio.TaskGroup() as group:
        started_ns, block_ends_ns = time.monotonic_ns(), block_ns
        open_calls: set[asyncio.Task[None]] = set()
        for number, call in enumerate(calls):
            if call.at_ns > block_ends_ns and open_calls and call.at_ns > now_ns():
                await asyncio.wait(open_calls, timeout=(call.at_ns - now_ns()) / NS_PER_S)
            if call.at_ns > block_ends_ns and all(task.done() for task in open_calls):
                left_ns = time.monotonic_ns()
                turn.release()
                await turn.acquire()
                started_ns += time.monotonic_ns() - left_ns
                block_ends_ns = call.at_ns + block_ns
            while (wait_ns := call.at_ns - now_ns()) > 0:
                await asyncio.sleep(wait_ns / NS_PER_S)
            open_calls.add(task := group.create_task(send(number, call)))
            task.add_done_callback(open_calls.discard)
    return lateness_ns


async def _tell_of_sending(_session: object, context: Any, _chunk: object) -> None:
    context.trace_request_ctx()


def session(route: Route, *, reusing: bool = True) -> aiohttp.ClientSession:
    kept: dict[str, Any] = (
        {"keepalive_timeout": _KEEP_ALIVE_S} if reusing else {"force_close": True}
    )
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(_tell_of_sending)
    return aiohttp.ClientSession(
        trace_configs=[] if reusing else [tracing],
        connector=aiohttp.TCPConnector(limit=0, **kept),
        headers=route.headers,
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def post(
    connections: aiohttp.ClientSession,
    route: Route,
    texts: Sequence[str],
    on_sending: Callable[[], None] | None = None,
) -> list[TextResult]:
    try:
        sent = connections.post(
            route.url, data=route.body(texts), allow_redirects=False, trace_request_ctx=on_sending
        )
        async with sent as reply:
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES_AN_INPUT * len(texts):
                    return route.answers(reply.status, b"", len(texts))
            return route.answers(reply.status, bytes(body), len(texts))
    except aiohttp.ClientSSLError:
        reason = TLS_FAILED
    except aiohttp.ClientConnectorError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise MachineError(
                "the client ran out of open files, so its load would no longer be an open loop. "
                "Raise `ulimit -Hn`, or lower --load or --timeout-ms."
            ) from None
        reason = NO_CONNECTION
    except aiohttp.ClientResponseError:
        reason = MALFORMED
    except (aiohttp.ClientError, OSError):
        reason = CONNECTION_LOST
    return [TextResult(Outcome.FAILED, reason)] * len(texts)
