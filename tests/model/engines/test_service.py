"""examples/service answers the same before and after it adopts the winner."""

import asyncio
import runpy
import sys
from types import SimpleNamespace

import numpy as np

import harness
from tests.conftest import ROOT


def test_a_passage_over_the_limit_is_still_answered(miniature, monkeypatch):
    def encode(texts):
        """Like the library, it reads 254 words and two special tokens."""
        return np.array([[len(text.split()[:254]), 1] for text in texts], np.float32)

    app = SimpleNamespace(post=lambda route: lambda function: function)
    fastapi = SimpleNamespace(FastAPI=lambda: app, HTTPException=RuntimeError)
    monkeypatch.setitem(sys.modules, "fastapi", fastapi)
    monkeypatch.setitem(sys.modules, "encoder", SimpleNamespace(encode=encode))
    with harness.Batcher("longest", miniature, engine=encode) as batcher:
        monkeypatch.setattr(harness.Batcher, "from_result", lambda *_, **__: batcher)
        before, after = (
            runpy.run_path(ROOT / f"examples/service/{name}.py")["embed"]
            for name in ("before", "after")
        )
        texts = ["pump " * 617, "a pump"]
        assert asyncio.run(after(texts)) == before(texts) == [[254, 1], [2, 1]]
