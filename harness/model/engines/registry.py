"""The engines by name. Each is imported only when it is asked for."""

from pkgutil import resolve_name

from harness.core.engine import DEFAULT_ENGINE, EngineSpec, engine_name
from harness.core.errors import InputError, suggest
from harness.model.engines.engine import Engine
from harness.model.model import Model
from harness.model.pooling import Row

ENGINES = {
    "onnxruntime": "harness.model.engines.onnxruntime:OnnxRuntime",
}


def open_engine(
    model: Model, threads: int | None = None, spec: EngineSpec = DEFAULT_ENGINE
) -> Engine[Row]:
    """`threads` overrides the manifest's."""
    if (name := engine_name(spec)) not in ENGINES:
        raise InputError(f"there is no engine {name}. {suggest(name, ENGINES)}")
    kind: type[Engine[Row]] = resolve_name(ENGINES[name])
    return kind(model, threads or model.manifest.threads)
