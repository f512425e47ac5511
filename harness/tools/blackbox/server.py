"""A server behind a URL as a target, reached so that a mistake in its address shows at once.

There is no cap on connections, no retry and no redirect. Each would hide what the server did.
"""

import errno
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from harness.measuring.trials.fresh_texts import plain_text
from harness.system.errors import InputError, MachineError, missing_extra
from harness.system.messages import unheard
from harness.system.places import KEY_VARIABLE
from harness.system.processes import allow_many_files
from harness.tools.blackbox import target
from harness.tools.blackbox.protocols import TEXT, TEXTS, Route
from harness.tools.blackbox.record import TIMEOUT, Call
from harness.tools.blackbox.target import FIRST_TEXT, MALFORMED, Reply, Target, Timeouts, Traits

try:
    import aiohttp
except ModuleNotFoundError:
    raise missing_extra("--url", "http") from None

NO_CONNECTION = "no_connection"
TLS_FAILED = "tls_failed"
CONNECTION_LOST = "connection_lost"
_MOST_BYTES_AN_INPUT = 4 * 2**20
_DROPPED, _TOO_LATE = (NO_CONNECTION, CONNECTION_LOST), ("http_408", "http_504")
_FEW_CALLS, _FEW_TEXTS = 4, 8
"""Beyond these, to drop a connection or to give up on a call is to shed load."""
_IN_COMPANY_S, _CROWD = 5, 130
_DOWN = {
    NO_CONNECTION: "takes no connection. Start the server, and check the host and the port",
    TLS_FAILED: "fails the TLS handshake. Check the scheme; SSL_CERT_FILE names your own authority",
    CONNECTION_LOST: "closes the connection without a reply. Check the scheme and the server's log",
    TIMEOUT: "gives no reply within --timeout-ms. Wait until it is ready, or raise that",
    **{f"http_{n}": f"answers {n}. Wait until the server is ready" for n in (502, 503, 504)},
}
_NOT_UNDERSTOOD = (MALFORMED, "http_400", "http_404", "http_405", "http_422")
_ROUTES = (
    "Give the route's full URL: /v1/embeddings for most servers, /embed for Text Embeddings "
    "Inference, /api/embed for Ollama, or /embeddings for Infinity and llama.cpp"
)
_OWN_API = "For an API of your own, give --request and --response"
_CLIENT = '''\
def connect():
    url = urllib.parse.urlsplit(sys.argv[1] if sys.argv[1:] else {url!r})
    key, tls = os.environ.get({variable!r}), url.scheme == "https"

    async def embed(texts):
        """Cancelling it closes the connection."""
        body = {request!r}.replace({mark!r}, json.dumps({inputs}))
        head = f"POST {{url.path or '/'}}?{{url.query}}".rstrip("?") + " HTTP/1.1\\r\\n"
        head += f"Host: {{url.netloc}}\\r\\nConnection: close\\r\\n"
        head += f"Content-Length: {{len(body)}}\\r\\n"
        head += f"Authorization: Bearer {{key}}\\r\\n" if key else ""
        port = url.port or (443 if tls else 80)
        reader, writer = await asyncio.open_connection(url.hostname, port, ssl=tls)
        try:
            writer.write(f"{{head}}Content-Type: application/json\\r\\n\\r\\n{{body}}".encode())
            raw = io.BytesIO(await reader.read())
        finally:
            writer.close()
        response = http.client.HTTPResponse(types.SimpleNamespace(makefile=lambda mode: raw))
        response.begin()
        if response.status != 200:
            raise RuntimeError(f"status {{response.status}}")
        reply = json.loads(response.read())
        rows = {rows}
        return [array.array("f", base64.b64decode(r)) if isinstance(r, str) else r for r in rows]

    return [embed]
'''
_BY_INDEX = """reply["data"] if "data" in reply else reply
        rows = {row["index"]: row["embedding"] for row in rows}
        rows = [rows[n] for n in range(max(len(rows), len(texts)))]
        rows = [row[0] if len(row) == 1 else row for row in rows]"""


def session(route: Route, *tracing: aiohttp.TraceConfig, **reuse: Any) -> aiohttp.ClientSession:
    allow_many_files()
    bearer = {"Authorization": f"Bearer {route.key}"} if route.key else {}
    return aiohttp.ClientSession(
        trace_configs=list(tracing),
        connector=aiohttp.TCPConnector(limit=0, **reuse),
        headers={"Content-Type": "application/json", **bearer},
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def post(
    connections: aiohttp.ClientSession, route: Route, texts: Sequence[str], sent: Any = None
) -> Reply:
    """Make one call. `sent` goes to the session's tracing."""
    try:
        async with connections.post(
            route.url, data=route.body(texts), allow_redirects=False, trace_request_ctx=sent
        ) as reply:
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES_AN_INPUT * len(texts):
                    return route.reply(reply.status, b"", len(texts))
            return route.reply(reply.status, bytes(body), len(texts))
    except aiohttp.ClientSSLError:
        return Reply("failed", TLS_FAILED)
    except aiohttp.ClientConnectorError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise MachineError(
                "the client ran out of open files, so its load would no longer be an open loop. "
                "Raise `ulimit -Hn`, or lower --load or --timeout-ms."
            ) from None
        return Reply("failed", NO_CONNECTION)
    except aiohttp.ClientResponseError:
        return Reply("answered", rows=[MALFORMED] * len(texts))
    except (aiohttp.ClientError, OSError):
        return Reply("failed", CONNECTION_LOST)


class UrlTarget(Target):
    def __init__(self, route: Route, timeout_s: float) -> None:
        super().__init__(Timeouts(timeout_s), unheard)
        self.route = route

    @property
    def traits(self) -> Traits:
        return Traits("api" if self.route.own else "protocol", self.route.api.one_text)

    def play_within(self, calls: Sequence[Call], patience_s: float) -> list[Reply]:
        loop = target.background_loop("client")
        replies = target.play(self._asking(), loop, calls, patience_s, self.tick)
        callers = Counter(call.step for call in calls)
        texts = Counter(call.step for call in calls for _ in call.texts)
        for call, reply in zip(calls, replies, strict=True):
            dropped = reply.error in _DROPPED and callers[call.step] > _FEW_CALLS
            too_late = reply.error in _TOO_LATE and texts[call.step] > _FEW_TEXTS
            if dropped or too_late or reply.error == "http_503":
                reply.ending = "busy"
        return replies

    def client(self) -> str:
        route, api = self.route, self.route.api
        rows = _BY_INDEX if route.protocol == "openai" else _in_python("reply", api.path)
        if api.one_text:
            rows = f"[row if isinstance(row := {rows}, str) or row[0] * 0 == 0 else row[0]]"
        return _CLIENT.format(
            url=route.url,
            variable=KEY_VARIABLE,
            request=api.request,
            mark=TEXT if api.one_text else TEXTS,
            inputs="texts if texts[1:] else texts[0]" if route.unwraps else "texts",
            rows=rows,
        )

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[target.Ask]:
        async def tell_of_sending(_session: object, context: Any, _chunk: object) -> None:
            context.trace_request_ctx()  # Or else a crowd would leave before the server saw it.

        tracing = aiohttp.TraceConfig()
        tracing.on_request_chunk_sent.append(tell_of_sending)
        # A server may close a connection after an error, and the next call must not pay for that.
        async with session(self.route, tracing, force_close=True) as connections:
            yield lambda call, sent: post(connections, self.route, call.texts, sent)


def _in_python(name: str, path: Sequence[str]) -> str:
    """Write the expression that follows a dotted path."""
    for place, part in enumerate(path):
        if part == "*":
            return f"[{_in_python('item', path[place + 1 :])} for item in {name}]"
        name += f"[{part if part.isdecimal() else repr(part)}]"
    return name


def reach(
    routes: Sequence[Route], timeout_s: float, *, verifying: bool
) -> tuple[UrlTarget, Reply, Reply]:
    """Find the first of one URL's `routes` that the server understands, or else raise an error.

    With it come its reply to one lone sentence, and the same or else its reply in company.
    """
    tried = []
    for server in map(partial(UrlTarget, timeout_s=timeout_s), routes):
        (alone,) = (answer,) = server.play([Call((FIRST_TEXT,))])
        if alone.ending == "lost" and verifying:  # It may be up, and waiting for a full batch.
            crowd = [Call((plain_text(8, n) if n % 2 else FIRST_TEXT,)) for n in range(_CROWD)]
            replies = server.play_within(crowd, min(timeout_s, _IN_COMPANY_S))[::2]
            answer = next((reply for reply in replies if reply.ending != "lost"), answer)
        tried.append((server, alone, answer))
        if answer.outcome()[1] not in _NOT_UNDERSTOOD:
            break
    else:
        server, alone, answer = tried[0]
    _check_address(server.route, answer)
    return server, alone, answer


def _check_address(route: Route, answer: Reply) -> None:
    """Raise an error if the answer shows a mistake of the user's. Other faults are findings."""
    reason = answer.outcome()[1] or ""
    status = reason.removeprefix("http_")
    if reason in _DOWN:
        raise MachineError(f"{route.url} {_DOWN[reason]}.")
    if route.own and reason == MALFORMED:
        cause = answer.words or "it does not lead to lists of numbers"
        path = f"--response {'.'.join(route.own.path)}" if route.own.path else "With no --response"
        raise InputError(
            f"{path}: in the reply of {route.url}, {cause}. Give the dotted path to the vectors, "
            "as in data.*.embedding."
        )
    if reason == MALFORMED:
        told = "answers a plain sentence with a reply that cannot be read as one vector. "
        told += f"{_ROUTES} (which needs a model that pools, or --pooling). {_OWN_API}"
    elif route.protocol == "ollama" and status == "404":
        told = "answers 404, as Ollama does for a model that it does not have. "
        told += "Give --model one of the names that `ollama list` shows"
    elif reason in _NOT_UNDERSTOOD:
        own = "Check the route, and that --request is the body that it takes"
        model = "If the route is right, check the model's name, which --model sets"
        told = f"answers {status} to a plain sentence. "
        told += own if route.own else f"{_ROUTES}. {model}. {_OWN_API}"
    elif status in ("401", "403"):
        told = f"answers {status}. Put a key that it accepts in {KEY_VARIABLE}"
    elif status in ("301", "302", "303", "307", "308"):
        told = f"redirects ({status}). Give the final URL"
    else:
        return
    raise InputError(f"--url {route.url} {told}.")
