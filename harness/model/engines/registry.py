"""The engines by name. Each is imported only when it is asked for."""

from pkgutil import resolve_name
from typing import Any

from harness.model.engines.engine import Engine
from harness.model.engines.users import UsersCode
from harness.model.model import Model
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec, engine_name
from harness.system.errors import InputError, suggest

ENGINES = {
    "onnxruntime": "harness.model.engines.onnxruntime:OnnxRuntime",
    "openvino": "harness.model.engines.openvino.engine:OpenVino",
    "openvino-bf16": "harness.model.engines.openvino.engine:OpenVinoBfloat16",
    "sentence-transformers": "harness.model.engines.sentence_transformers:SentenceTransformers",
}


def open_engine(
    model: Model, threads: int | None = None, spec: EngineSpec = DEFAULT_ENGINE
) -> Engine[Any]:
    """Make the engine that `spec` names, for a model. `threads` overrides the manifest's."""
    name, threads = engine_name(spec), threads or model.manifest.threads
    if name in ENGINES:
        engine: Engine[Any] = resolve_name(ENGINES[name])(model, threads)
    elif callable(spec) or all(name.rpartition(":")):
        engine = UsersCode(spec).open(model, threads)
    elif name.endswith("()"):
        raise InputError(f"engine {name} was an object in Python. Give it again, as engine=.")
    elif name.rstrip(":").endswith(".py"):
        raise InputError(f"--engine {name} names no function. Write {name.rstrip(':')}:NAME.")
    else:
        raise InputError(
            f"there is no engine {name}. {suggest(name, ENGINES)} "
            "Your own is FILE.py:NAME or MODULE:NAME."
        )
    if model.manifest.counts_words and engine.applies_manifest:
        raise InputError(
            f"--manifest none names no model for engine {name} to run. "
            "Name a manifest, or your own function with --engine FILE.py:NAME."
        )
    if model.always_packed and "packed" not in engine.layouts:
        raise InputError(
            f"manifest {model.manifest.name} asks for the packed graph, which engine {name} "
            'does not have. Use a manifest without graph = "packed".'
        )
    return engine
