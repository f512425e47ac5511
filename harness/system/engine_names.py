"""Naming the engine that a user asks for. The engines themselves are in `model/engines`."""

from collections.abc import Callable
from typing import Any

DEFAULT_ENGINE = "onnxruntime"
EngineSpec = str | Callable[..., Any]
"""A name, FILE.py:NAME or MODULE:NAME; or a function of texts, or a subclass of `Engine`."""


def needs_our_graphs(spec: EngineSpec) -> bool:
    """Whether the engine runs our graphs. The others bring their own code for an architecture."""
    return engine_name(spec).startswith(("onnxruntime", "openvino")) and ":" not in str(spec)


def engine_name(spec: EngineSpec) -> str:
    """Name an engine. An object's name has no colon, so nothing will try to import it."""
    if isinstance(spec, str):
        return spec.strip()
    return f"{getattr(spec, '__qualname__', type(spec).__name__).rpartition('<locals>.')[2]}()"
