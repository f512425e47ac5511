"""The HTTP routes on a batcher."""

import asyncio
import hmac
import json
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.core.request import SMALL_CALL
from harness.live.batcher import Replica
from harness.live.calls import BadInput, NotServed, check_class
from harness.live.server.access_log import AccessLog, LogEntry
from harness.live.server.body import decode_body
from harness.live.server.errors import ApiError, api_error
from harness.live.server.fields import read_call, served_name
from harness.live.server.http import Clients, Reply, Request
from harness.live.server.metrics import Exporter, what_runs
from harness.live.server.protocols import OPENAI, TEI, openai_model, tei_info
from harness.live.server.recorder import Recorder
from harness.live.server.tokenize import tokenize
from harness.options.declared import Options

ROUTE = "/v1/embeddings"
_EMBEDDING_ROUTES = {ROUTE: OPENAI, "/embeddings": OPENAI, "/embed": TEI, "/": TEI}
_DIALECTS = _EMBEDDING_ROUTES | {"/info": TEI, "/tokenize": TEI}
_ONE_MODEL = "/v1/models/{id}"
_JSON = b"Content-Type: application/json\r\n"
_METRICS = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"

Handler = Callable[[Request, LogEntry], Awaitable[Reply]]


class Routes:
    def __init__(
        self,
        batcher: Replica,
        limits: Options,
        api_key: str | None,
        clients: Clients,
        recorder: Recorder | None,
        access_log: AccessLog | None,
    ) -> None:
        self._batcher, self._limits = batcher, limits
        self._api_key, self._recorder, self._access_log = api_key, recorder, access_log
        self._metrics = Exporter(batcher, clients)
        manifest = batcher.contender.model.manifest
        self._listed = list(dict.fromkeys([batcher.model, *limits.aliases]))
        self._names = list(
            dict.fromkeys([*self._listed, manifest.model.repository or batcher.model])
        )
        self._info = tei_info(manifest, limits.max_inputs, clients.most) | what_runs(batcher)
        self._normalises = manifest.normalize
        self._tokenising = ThreadPoolExecutor(1, "tokenize")
        self._has_prompts = bool(manifest.prefix or manifest.prompts)
        posts: dict[str, Handler] = dict.fromkeys(_EMBEDDING_ROUTES, self._embed)
        posts["/tokenize"] = self._tokenize
        monitoring: dict[str, Handler] = dict.fromkeys(("/health", "/", "/ping"), self._health)
        monitoring |= {"/live": self._live, "/metrics": self._scrape}
        self._monitoring = set(monitoring.values())
        """These need no key, and are not logged."""
        gets = monitoring | {
            "/v1/models": self._models,
            _ONE_MODEL: self._model,
            "/info": self._describe,
        }
        self._handlers = {b"POST": posts, b"GET": gets, b"HEAD": gets}

    async def attend(self, request: Request) -> Reply:
        """What every request goes through: the key, an error's shape, and the log."""
        path = request.path
        route = _ONE_MODEL if path.startswith("/v1/models/") else path
        handler = self._handlers.get(request.method, {}).get(route)
        entry = LogEntry(request.connection.client, route if handler else None)
        is_call = handler not in self._monitoring
        try:
            if handler is None:
                methods = [method for method, known in self._handlers.items() if route in known]
                raise request.error or _unknown_route(b",".join(methods).decode())
            if is_call and self._api_key is not None:
                _authorise(request, self._api_key)
            reply = await handler(request, entry)
            entry.status, entry.code = 200, "ok"
            return reply
        except ApiError as error:
            return self._refuse(error, entry)
        except (BadInput, NotServed) as error:
            return self._refuse(api_error(error), entry)
        except Exception:
            traceback.print_exc()
            return self._refuse(
                ApiError(500, "internal", "a bug in the server. See its log."), entry
            )
        finally:
            if self._access_log is not None and is_call:
                self._access_log.add(entry)

    def _refuse(self, error: ApiError, entry: LogEntry) -> Reply:
        self._metrics.errors[error.code] += 1
        protocol = _DIALECTS.get(entry.route or "", OPENAI)
        entry.code = error.code
        entry.status, body = protocol.write_error(error)
        headers = "".join(f"{name}: {value}\r\n" for name, value in error.headers.items())
        return entry.status, _JSON + headers.encode(), body

    async def _embed(self, request: Request, entry: LogEntry) -> Reply:
        limits, protocol = self._limits, _EMBEDDING_ROUTES[request.path]
        body = await self._body(request)
        call = read_call(
            body, protocol.texts_key, self._names, limits.max_inputs, self._has_prompts
        )
        options = call.options
        entry.class_name = _class_of(request, options)
        # A call may ask for less time than the server allows, and not for more.
        if asked_ms := options.get("deadline_ms"):
            entry.deadline_ms = min(asked_ms, self._batcher.conditions.deadline_ms or asked_ms)
        options["class_name"], options["deadline_ms"] = entry.class_name, entry.deadline_ms
        if protocol.normalize and not self._normalises:
            options.setdefault("normalize", True)

        def on_lengths(lengths: list[int]) -> None:
            entry.lengths = lengths
            if self._recorder is not None:
                self._recorder.add(lengths, entry.class_name, entry.deadline_ms)

        try:
            vectors = await self._batcher.embed(call.texts, on_lengths=on_lengths, **options)
        except (BadInput, NotServed) as error:
            self._metrics.count_call(entry.class_name, error.reason)
            raise
        tokens = sum(entry.lengths or ())
        if len(vectors) > SMALL_CALL:
            reply = await asyncio.to_thread(protocol.write_reply, call, vectors, tokens)
        else:
            reply = protocol.write_reply(call, vectors, tokens)
        self._metrics.count_call(entry.class_name, "ok", entry.elapsed_s)
        return 200, _JSON, reply

    async def _tokenize(self, request: Request, _entry: LogEntry) -> Reply:
        body, model = await self._body(request), self._batcher.contender.model
        reply = self._tokenising.submit(tokenize, body, model, self._limits.max_inputs)
        return 200, _JSON, await asyncio.wrap_future(reply)

    async def _body(self, request: Request) -> bytes:
        if not request.is_whole:  # It has nearly always arrived with its headers.
            await request.connection.await_body(request)
        if encoding := request.header(b"content-encoding"):
            return decode_body(bytes(request.body), encoding.lower(), self._limits.max_body_bytes)
        return bytes(request.body)

    async def _models(self, _request: Request, _entry: LogEntry) -> Reply:
        return _json({"object": "list", "data": list(map(openai_model, self._listed))})

    async def _model(self, request: Request, _entry: LogEntry) -> Reply:
        name = served_name(request.path.removeprefix("/v1/models/"), self._names)
        return _json(openai_model(name))

    async def _describe(self, _request: Request, _entry: LogEntry) -> Reply:
        return _json(self._info)

    async def _health(self, _request: Request, _entry: LogEntry) -> Reply:
        await self._batcher.embed([])  # Costs nothing, and raises if it is closing or broken.
        if not self._batcher.stats().ready_workers:
            raise ApiError(503, "no_worker", "no worker is ready, so calls wait. Try again later.")
        return _json({"status": "ok", "model": self._batcher.model})

    async def _live(self, _request: Request, _entry: LogEntry) -> Reply:
        return _json({"status": "ok"})

    async def _scrape(self, _request: Request, _entry: LogEntry) -> Reply:
        return 200, _METRICS, self._metrics.page()


def _class_of(request: Request, options: dict[str, Any]) -> str | None:
    name: str | None = options.get("class_name", request.header(b"x-request-class"))
    if name is not None:
        check_class(name)
    return name


def _json(value: object) -> Reply:
    return 200, _JSON, json.dumps(value).encode()


def _unknown_route(methods: str) -> ApiError:
    routes = (
        f"POST {ROUTE}, /embed or /tokenize, or GET /v1/models, /info, /health, /live or /metrics"
    )
    allow = {"Allow": methods} if methods else None
    cause = "this route takes another method" if allow else "no such route"
    return ApiError(
        405 if allow else 404, "unknown_route", f"{cause}. Use {routes}.", headers=allow
    )


def _authorise(request: Request, key: str) -> None:
    scheme, _, given = (request.header(b"authorization") or "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    if scheme.lower() != "bearer" or not matches:
        raise ApiError(
            401,
            "invalid_api_key",
            "the key is missing or wrong. Send Authorization: Bearer KEY.",
            headers={"WWW-Authenticate": "Bearer"},
        )
