"""The HTTP routes on a batcher."""

import asyncio
import hmac
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from harness.core.request import SMALL_CALL
from harness.live.batcher import Replica
from harness.live.calls import BadInput, NotServed, check_class
from harness.live.server.access_log import AccessLog, LogEntry
from harness.live.server.body import read_body
from harness.live.server.connections import Connection, Connections
from harness.live.server.errors import ApiError, api_error
from harness.live.server.fields import read_call, served_name
from harness.live.server.metrics import Exporter
from harness.live.server.protocols import OPENAI, TEI, Dialect, openai_model, tei_info
from harness.live.server.recorder import Recorder
from harness.options.declared import Options

ROUTE = "/v1/embeddings"
_EMBEDDING_ROUTES = {ROUTE: OPENAI, "/embeddings": OPENAI, "/embed": TEI, "/": TEI}
_MONITORING = ("/health", "/live", "/metrics")
"""These need no key, and are not logged."""


class Routes:
    def __init__(
        self,
        batcher: Replica,
        limits: Options,
        api_key: str | None,
        connections: Connections,
        recorder: Recorder | None,
        access_log: AccessLog | None,
    ) -> None:
        self._batcher, self._limits, self._connections = batcher, limits, connections
        self._api_key, self._recorder, self._access_log = api_key, recorder, access_log
        self._metrics = Exporter(batcher, connections)
        self._names = list(dict.fromkeys([batcher.model, *limits.aliases]))
        manifest = batcher.contender.model.manifest
        self._info = tei_info(manifest, limits.max_inputs, connections.most)
        self._has_prompts = bool(manifest.prefix or manifest.prompts)
        self._entries: dict[Connection, LogEntry] = {}

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._attend], client_max_size=self._limits.max_body_bytes
        )
        app.add_routes(web.post(route, self._embed) for route in _EMBEDDING_ROUTES)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{id:.+}", self._model)
        app.router.add_get("/info", self._describe)
        app.router.add_get("/health", self._health)
        app.router.add_get("/live", self._live)
        app.router.add_get("/metrics", self._scrape)
        return app

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """What every request goes through: the key, an error's shape, and the log."""
        resource = request.match_info.route.resource
        route = resource.canonical if resource is not None else None
        connection = _connection(request)
        entry = self._entries[connection] = LogEntry(request.remote, route)
        connection.headers_arrived()
        try:
            if route is not None and route not in _MONITORING:
                _authorise(request, self._api_key)
            response = await handler(request)
            entry.status, entry.code = response.status, "ok"
        except ApiError as error:
            response = self._refuse(error, entry)
        except (BadInput, NotServed) as error:
            response = self._refuse(api_error(error), entry)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            response = self._refuse(_unknown_route(error), entry)
        except Exception:  # aiohttp answers it, and prints the traceback.
            entry.status, entry.code = 500, "internal"
            raise
        finally:
            del self._entries[connection]
            connection.answered()
            if self._access_log is not None and route not in _MONITORING:
                self._access_log.add(entry)
        # What is left of a body may never end. And when others wait for a place, this one yields.
        if not request.content.is_eof() or self._connections.full:
            response.force_close()
        return response

    def _refuse(self, error: ApiError, entry: LogEntry) -> web.StreamResponse:
        self._metrics.errors.labels(error.code).inc()
        protocol = TEI if entry.route == "/info" else _protocol(entry)
        entry.code = error.code
        entry.status, body = protocol.write_error(error)
        return web.Response(
            body=body, status=entry.status, headers=error.headers, content_type="application/json"
        )

    async def _embed(self, request: web.Request) -> web.Response:
        limits, connection = self._limits, _connection(request)
        entry = self._entries[connection]
        protocol = _protocol(entry)
        body = await read_body(request, limits.max_body_bytes, self._connections.client_timeout_s)
        connection.body_arrived()
        call = read_call(
            body, protocol.texts_key, self._names, limits.max_inputs, self._has_prompts
        )
        options = call.options
        if options["class_name"] is None:
            options["class_name"] = request.headers.get("X-Request-Class")
        check_class(options["class_name"])
        # A call may ask for less time than the server allows, and not for more.
        if options["deadline_ms"] and (most_ms := self._batcher.conditions.deadline_ms):
            options["deadline_ms"] = min(options["deadline_ms"], most_ms)
        if options["normalize"] is None:
            options["normalize"] = protocol.normalize
        entry.class_name, entry.deadline_ms = options["class_name"], options["deadline_ms"]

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
        return web.Response(body=reply, content_type="application/json")

    async def _models(self, _request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(openai_model, self._names))})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(openai_model(served_name(request.match_info["id"], self._names)))

    async def _describe(self, _request: web.Request) -> web.Response:
        return web.json_response(self._info)

    async def _health(self, _request: web.Request) -> web.Response:
        await self._batcher.embed([])  # Costs nothing, and raises if it is closing or broken.
        if not self._batcher.stats().ready_workers:
            raise ApiError(503, "no_worker", "no worker is ready, so calls wait. Try again later.")
        return web.json_response({"status": "ok", "model": self._batcher.model})

    async def _live(self, _request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _scrape(self, _request: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._metrics.page(), headers={"Content-Type": content_type})


def _connection(request: web.Request) -> Connection:
    protocol = request.transport.get_protocol() if request.transport is not None else None
    if protocol is None:
        raise ConnectionResetError
    return cast(Connection, protocol)


def _protocol(entry: LogEntry) -> Dialect:
    return _EMBEDDING_ROUTES.get(entry.route or "", OPENAI)


def _unknown_route(error: web.HTTPException) -> ApiError:
    routes = f"POST {ROUTE} or /embed, or GET /v1/models, /info, /health, /live or /metrics"
    allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    cause = "this route takes another method" if allow else "no such route"
    return ApiError(error.status, "unknown_route", f"{cause}. Use {routes}.", headers=allow)


def _authorise(request: web.Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    if scheme.lower() != "bearer" or not matches:
        raise ApiError(
            401,
            "invalid_api_key",
            "the key is missing or wrong. Send Authorization: Bearer KEY.",
            headers={"WWW-Authenticate": "Bearer"},
        )
