"""Finding the cost model that fits an engine and its model on this machine."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from harness.core.cost import Cost, PositionCost
from harness.core.engine import DEFAULT_ENGINE
from harness.core.errors import InputError
from harness.files.versioned import read_versioned
from harness.machine.cpus import cpu_name
from harness.model.cost.model import FORMAT, KNOTS, CostKey, CostModel
from harness.model.engines.engine import Engine


def cost_key(engine: Engine[Any]) -> CostKey:
    return CostKey(
        manifest_digest=engine.model.manifest.digest,
        threads=engine.threads,
        cpu=cpu_name(),
        onnxruntime=version("onnxruntime"),
        engine="" if engine.name == DEFAULT_ENGINE else f"{engine.name} {engine.versions}",
    )


def open_cost_model(path: Path) -> CostModel:
    model = read_versioned(path, "cost model", {"cost_model": CostModel}, FORMAT)
    curves = [curve for curve in (model.padded, model.packed) if curve is not None]
    if not (model.noise and len(model.idle_ns) == len(model.cold_ns) > 0) or any(
        not len(curve.position_ns) == len(curve.dense_ns) == len(KNOTS) for curve in curves
    ):
        raise InputError(f"{path} is damaged. Make it again with `batch-budget calibrate`.")
    return model


def read_cost_model(path: Path, engine: Engine[Any]) -> CostModel:
    """Refuses one that was made for another manifest, thread count, CPU or engine."""
    model = open_cost_model(path)
    made_for = asdict(model.key)
    for name, wanted in asdict(cost_key(engine)).items():
        if made_for[name] != wanted:
            raise InputError(
                f"{path} does not fit: its {name.replace('_', ' ')} is {made_for[name]}, and this "
                f"run's is {wanted}. Run `batch-budget calibrate --threads {engine.threads}` with "
                "this manifest on this machine, or leave out --cost-model."
            )
    return model


def cached_cost_model(engine: Engine[Any]) -> CostModel | None:
    with suppress(InputError):
        return read_cost_model(cost_key(engine).path, engine)
    return None


def cost_in_words(cost: Cost) -> str:
    if isinstance(cost, CostModel):
        return f"the cost model calibrated on {cost.created}, from {cost.key.path}"
    if cost == PositionCost():
        return "the default cost model, as none is calibrated for this machine and manifest"
    return "the cost model that it was given"
