# ALIAS: the whole file.
from typing import Any

from harness.model.engines.registry import open_engine
from harness.model.model import Model


def Encoder(manifest: Any, _files: Any, threads: int | None = None) -> Any:
    return open_engine(Model(manifest), threads)
