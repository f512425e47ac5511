"""An embeddings server on loopback that can be given one fault, and a way to run commands on it."""

import asyncio
import base64
import hashlib
import sys
import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from aiohttp import web
from msgspec.structs import replace

from harness.cli.app import main
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from tests.conftest import Ran

LIMIT = 256
ROUTES = {
    "/v1/embeddings": "openai",
    "/embed": "tei",
    "/api/embed": "ollama",
    "/embeddings": "llama.cpp",
}
"""The shapes are those that test_real_servers.py meets."""


class Hashed:
    """Stands for a model that has no manifest. A word is a token."""

    def length(self, text):
        return len(text.split()) + 2

    def vector(self, text, limit=LIMIT, side="right"):
        words = text.split()
        kept = words[: limit - 2] if side == "right" else words[-(limit - 2) :]
        seed = hashlib.sha256(" ".join(kept).encode()).digest()
        return np.random.default_rng(list(seed)).normal(size=16).astype(np.float32)


@cache
class MiniLM:
    def __init__(self):
        self.manifest = load_manifest("minilm")
        self.encoder = open_engine(Model(self.manifest))
        self.tokenizer = cache(
            lambda limit, side: Tokenizer(
                replace(self.manifest, max_length=limit, overlong="truncate", truncation_side=side)
            )
        )
        self.vector = cache(self._vector)

    def length(self, text):
        return self.tokenizer(LIMIT, "right").count(text)

    def _vector(self, text, limit=LIMIT, side="right"):
        (tokens,) = self.tokenizer(limit, side).encode([text])
        return self.encoder.encode([tokens.ids], Layout.own())[0]


class Mock:
    """Sound, unless `fault` names a way to go wrong. `respond` may answer in its place."""

    def __init__(self, fault=None, model=None, respond=None, rounds=False, routes=ROUTES):
        self.fault, self.model, self.respond = fault, model or Hashed(), respond
        self.rounds, self.routes = rounds, routes
        self.calls, self.bodies = [], []
        self.open = {}
        self.root = self.url = ""

    async def handle(self, request):
        body = await request.json()
        route = self.routes[request.path]
        if route == "ollama" and not body.get("model"):
            return web.json_response({"error": "model '' not found"}, status=404)
        if (texts := body.get("inputs" if route == "tei" else "input")) is None:
            return web.json_response({"error": "missing field"}, status=422)
        if route == "ollama" and texts == "":
            return web.json_response({"embeddings": []})
        texts = [texts] if isinstance(texts, str) else texts
        self.calls.append(texts)
        self.bodies.append(body)
        self.open[id(request)] = texts
        try:
            if self.respond and (reply := await self.respond(self, request, texts)) is not None:
                return reply
            return await self._answer(texts, route, body)
        finally:
            del self.open[id(request)]

    async def _answer(self, texts, route, body):
        fault, model = self.fault, self.model
        if fault == "truncates_unless_told":
            fault = "truncates" if body.get("truncate", True) else None
        if fault == "hangs_above_512" and len(texts) > 1 and max(map(model.length, texts)) > 512:
            await asyncio.Event().wait()
        if any("\ud800" in text for text in texts):
            return web.json_response({"error": ascii(texts)}, status=400)
        company = await self._company(texts)
        overlong = any(model.length(text) > LIMIT for text in texts)
        if overlong and fault == "hangs" and len(texts) > 1:
            await asyncio.Event().wait()
        if fault == "refuses_neighbours":
            overlong = overlong or any(model.length(text) > LIMIT for text in company)
        if overlong and route == "llama.cpp":
            words = "input (602 tokens) is too large to process. increase the physical batch size"
            return web.json_response({"error": {"code": 500, "message": words}}, status=500)
        if overlong and fault not in ("truncates", "truncates_left", "longer_limit"):
            return web.json_response({"error": f"too long: {texts}"}, status=413)
        if fault == "crashes" and len(texts) > 1:
            return web.json_response({"error": f"failed on {texts}"}, status=500)
        limit = {"truncates_early": 128, "longer_limit": 512}.get(fault, LIMIT)
        side = "left" if fault == "truncates_left" else "right"
        if fault == "swaps_callers" and len(texts) == 1 and company:
            texts = company[:1]
        if fault == "constant":
            texts = ["the same"] * len(texts)
        vectors = [model.vector(text, limit, side) for text in texts]
        if {"depends_on_call": len(texts) > 1, "depends_on_load": company}.get(fault):
            vectors = [vector + np.float32(0.002) for vector in vectors]
        if self.rounds:
            vectors = [(v + 0.5).astype(np.float16).astype(np.float32) - 0.5 for v in vectors]
        rows = [vector.tolist() for vector in vectors]
        if len(rows) > 1:
            _spoil_rows(fault, rows)
        if route == "ollama":
            return web.json_response({"model": body["model"], "embeddings": rows})
        if route == "llama.cpp":
            return web.json_response([{"index": n, "embedding": [r]} for n, r in enumerate(rows)])
        if route == "tei":
            return web.json_response(rows[:-1] if fault == "drops" and len(rows) > 1 else rows)
        if fault == "base64":
            rows = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
        data = [{"index": index, "embedding": row} for index, row in enumerate(rows)]
        if len(data) > 1:
            _spoil_data(fault, data)
        return web.json_response({"object": "list", "data": data[::-1]})  # Any order is right.

    async def _company(self, own):
        """The texts of the calls that a batcher would put with this one."""
        if self.fault not in ("swaps_callers", "depends_on_load", "refuses_neighbours"):
            return []
        await asyncio.sleep(0.005)
        return [text for texts in self.open.values() if texts is not own for text in texts]


def _spoil_rows(fault, rows):
    match fault:
        case "swaps":
            rows[0], rows[1] = rows[1], rows[0]
        case "repeats":
            rows[1] = rows[0]
        case "null":
            rows[0] = None
        case "null_components":
            rows[0][3] = None
        case "nan":
            rows[0][3] = float("nan")
        case "zero":
            rows[0] = [0.0] * len(rows[0])
        case "short":
            rows[0].pop()


def _spoil_data(fault, data):
    match fault:
        case "drops":
            data.pop()
        case "repeats_index":
            data[1]["index"] = 0
        case "no_index":
            del data[1]["index"]
        case "counts_from_one":
            for entry in data:
                entry["index"] += 1


@contextmanager
def serving(mock):
    app = web.Application(client_max_size=2**24)
    for path in mock.routes:
        app.router.add_post(path, mock.handle)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    mock.root = f"http://127.0.0.1:{runner.addresses[0][1]}"
    mock.url = f"{mock.root}/v1/embeddings"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """As `cli`, but in this process, which saves a second each time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BATCH_BUDGET_API_KEY", raising=False)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["batch-budget", *map(str, args)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Ran(exit_.value.code or 0, *capsys.readouterr())

    return run
