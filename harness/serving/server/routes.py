"""The HTTP routes on a batcher."""

import asyncio
import hmac
import sys
import traceback
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, cast

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace
from prometheus_client import generate_latest

from harness.measuring.options import Options
from harness.scheduling.request import SMALL_CALL
from harness.serving.batcher import Replica
from harness.serving.calls import CLASS, BadInput, NotServed, check_values
from harness.serving.server import fields, protocols
from harness.serving.server.connections import Connection, Connections
from harness.serving.server.errors import ApiError, api_error, invalid
from harness.serving.server.metrics import Exporter, what_runs
from harness.serving.server.recorder import AccessLog, LogEntry, Recorder

ROUTE = "/v1/embeddings"
_TEI_ROUTES = ("/embed", "/", "/info", "/tokenize")
_JSON = {"Content-Type": "application/json"}
_METRICS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_OK = {"status": "ok"}
_ENTRY = web.RequestKey("entry", LogEntry)


class Routes:
    """The aiohttp application: each route's handler, and what every request goes through."""

    def __init__(
        self,
        batcher: Replica,
        limits: Options,
        api_key: str | None,
        connections: Connections,
        recorder: Recorder | None,
        access_log: AccessLog | None,
    ) -> None:
        self._batcher, self._limits = batcher, limits
        self._api_key, self._recorder, self._access_log = api_key, recorder, access_log
        self._metrics = Exporter(batcher, connections)
        manifest = batcher.contender.model.manifest
        names = list(dict.fromkeys([batcher.model, *limits.aliases]))
        prompts = manifest.prompts if batcher.contender.engine.applies_manifest else {}
        listed = [*names, *(f"{name}:{prompt}" for name in names for prompt in prompts)]
        models = {"object": "list", "data": list(map(protocols.openai_model, listed))}
        info = protocols.tei_info(manifest, limits.max_inputs, connections.most)
        self._names = list(dict.fromkeys([*names, manifest.model.repository or batcher.model]))
        self._manifest = replace(manifest, prefix=manifest.prompt(limits.prompt_name))
        self._tokenising = ThreadPoolExecutor(1, "tokenize")
        self._has_prompts = bool(manifest.prefix or manifest.prompts)
        monitoring = [web.get(path, self._health) for path in ("/health", "/", "/ping")]
        monitoring += [web.get("/live", _always(_OK)), web.get("/metrics", self._scrape)]
        self._monitoring = {route.handler for route in monitoring}
        """These need no key, and are not logged."""
        self.app = web.Application(middlewares=[self._attend])
        self.app.add_routes(
            [
                *(web.post(path, self._embed) for path in (ROUTE, "/embeddings", "/embed", "/")),
                web.post("/tokenize", self._tokenize),
                web.get("/v1/models", _always(models)),
                web.get("/v1/models/{id:.*}", self._model),
                web.get("/info", _always(info | what_runs(batcher))),
                *monitoring,
            ]
        )

    def refuse_bytes(self, request: web.BaseRequest, error: ApiError) -> web.Response:
        """Answer and log what could not be read as a request."""
        response = self._refuse(error, entry := LogEntry(request.remote, None))
        if self._access_log is not None:
            self._access_log.add(entry)
        return response

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = _connection(request)
        connection.begin(request)
        response = await self._answer(request, handler)
        await connection.send(request, response)
        response.body = None  # aiohttp keeps the response until the next request.
        return response

    async def _answer(self, request: web.Request, handler: Handler) -> web.Response:
        """Check the key, run the handler, give any error its shape, and log the call."""
        match = request.match_info
        route = match.route.resource.canonical if match.route.resource else None
        entry = request[_ENTRY] = LogEntry(request.remote, route)
        is_call = match.handler not in self._monitoring
        try:
            if match.http_exception is not None:
                raise _unknown_route(match.http_exception.headers.get("Allow"))
            if is_call and self._api_key is not None:
                _authorise(request, self._api_key)
            response = cast(web.Response, await handler(request))
            entry.status, entry.code = 200, "ok"
            return response
        except ApiError as error:
            return self._refuse(error, entry)
        except (BadInput, NotServed) as error:
            return self._refuse(api_error(error), entry)
        except ConnectionError:  # The client has gone, and this handler is being cancelled.
            return web.Response()
        except Exception:
            traceback.print_exc()
            return self._refuse(
                ApiError(500, "internal", "a bug in the server. See its log."), entry
            )
        finally:
            if self._access_log is not None and is_call:
                self._access_log.add(entry)

    def _refuse(self, error: ApiError, entry: LogEntry) -> web.Response:
        self._metrics.errors.labels(error.code).inc()
        entry.code = error.code
        entry.status, body = error.as_tei() if entry.route in _TEI_ROUTES else error.as_openai()
        return web.Response(status=entry.status, body=body, headers=_JSON | error.headers)

    async def _embed(self, request: web.Request) -> web.Response:
        entry, connection = request[_ENTRY], _connection(request)
        is_tei, max_inputs = entry.route in _TEI_ROUTES, self._limits.max_inputs
        body, key = await self._body(request), "inputs" if is_tei else "input"
        call = fields.read_call(body, key, self._names, max_inputs, self._has_prompts)
        del body
        connection.admit(sum(map(sys.getsizeof, call.texts)))
        options = call.options
        class_name = options.setdefault("class_name", request.headers.get("X-Request-Class"))
        check_values({"class": class_name}, {"class": CLASS})
        entry.class_name = class_name
        # A call may ask for less time than the server allows, and not for more.
        if asked_ms := options.get("deadline_ms"):
            most_ms = self._batcher.conditions.deadline_ms or asked_ms
            entry.deadline_ms = options["deadline_ms"] = min(asked_ms, most_ms)
        if is_tei and not self._manifest.normalize:  # As TEI does, whatever the manifest says.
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
        self._metrics.count_call(entry.class_name, "ok", entry.elapsed_s)
        used = sum(entry.lengths or ())
        pieces = (
            protocols.tei_reply(vectors) if is_tei else protocols.openai_reply(call, vectors, used)
        )
        if len(vectors) <= SMALL_CALL:
            return web.Response(body=b"".join(pieces), headers=_JSON)
        connection.hold(vectors.nbytes)
        return web.Response(body=connection.paced(_one_by_one(pieces)), headers=_JSON)

    async def _tokenize(self, request: web.Request) -> web.Response:
        connection, model = _connection(request), self._batcher.contender.model
        texts, prompt, special = fields.read_tokenize(
            await self._body(request), self._manifest, self._limits.max_inputs
        )
        # One text's tokens are held at a time: at most one for each byte, and a copy of the text.
        longest = max(len(text.encode()) for text in texts)
        connection.admit(sum(map(sys.getsizeof, texts)) + 17 * longest)

        async def pieces() -> AsyncIterator[bytes]:
            for index, text in enumerate(texts):
                yield b"," if index else b"["
                work = partial(protocols.tei_tokens, model.tokenizer, prompt + text, special)
                for piece in await asyncio.wrap_future(self._tokenising.submit(work)):
                    yield piece
            yield b"]"

        return web.Response(body=connection.paced(pieces()), headers=_JSON)

    async def _body(self, request: web.Request) -> bytes:
        if key := next(filter(None, map(fields.known_key, islice(request.query, 64))), None):
            raise invalid(key, "is not read from the URL. Put it in the body.")
        max_bytes = self._limits.max_body_bytes
        body = await _connection(request).receive(request, max_bytes)
        return fields.decode_body(body, request.headers.get("Content-Encoding", ""), max_bytes)

    async def _model(self, request: web.Request) -> web.Response:
        name = fields.served_name(request.match_info["id"], self._names)
        return web.json_response(protocols.openai_model(name))

    async def _health(self, _request: web.Request) -> web.Response:
        await self._batcher.embed([])  # Costs nothing, and raises if it is closing or broken.
        if not self._batcher.stats().ready_workers:
            raise ApiError(503, "no_worker", "no worker is ready, so calls wait. Try again later.")
        return web.json_response(_OK | {"model": self._batcher.model})

    async def _scrape(self, _request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers=_METRICS)


def _always(document: dict[str, Any]) -> Handler:
    async def handler(_request: web.Request) -> web.Response:
        return web.json_response(document)

    return handler


def _connection(request: web.Request) -> Connection:
    return cast(Connection, request.protocol)


async def _one_by_one(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


def _unknown_route(methods: str | None) -> ApiError:
    routes = (
        f"POST {ROUTE}, /embed or /tokenize, or GET /v1/models, /info, /health, /live or /metrics"
    )
    allow = {"Allow": methods} if methods else None
    cause = "this route takes another method" if allow else "no such route"
    return ApiError(
        405 if allow else 404, "unknown_route", f"{cause}. Use {routes}.", headers=allow
    )


def _authorise(request: web.Request, key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), key.encode())
    if scheme.lower() != "bearer" or not matches:
        raise ApiError(
            401,
            "invalid_api_key",
            "the key is missing or wrong. Send Authorization: Bearer KEY.",
            headers={"WWW-Authenticate": "Bearer"},
        )
