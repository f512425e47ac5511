"""Texts in, vectors out, with no clock to meet."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

    from harness.core.engine import EngineSpec
    from harness.core.policy import Policy
    from harness.model.pooling import Floats


def embed(
    texts: Iterable[str],
    *,
    manifest: str | Path = "minilm",
    engine: EngineSpec = "onnxruntime",
    policy: str | Policy | None = None,
    threads: int | None = None,
    prompt_name: str | None = None,
) -> Floats:
    """A float32 row for each text, in order. Each call loads the model; `Batcher` keeps it."""
    from harness.embed.texts import embed_all

    return embed_all(
        texts, policy, manifest=manifest, threads=threads, prompt_name=prompt_name, engine=engine
    )
