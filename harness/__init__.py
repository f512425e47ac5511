"""Measure, verify and choose batching policies for text embeddings on CPUs.

The names exported here are the whole public Python interface. Submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BadInput",
    "Batch",
    "Batcher",
    "Cost",
    "Decision",
    "Engine",
    "HarnessError",
    "Layout",
    "Limits",
    "NotServed",
    "Policy",
    "PositionCost",
    "Request",
    "Started",
    "Waiting",
    "embed",
    "load_result",
    "play",
    "run",
    "simulate",
    "verify",
]

if TYPE_CHECKING:
    from harness.measuring.commands.result import load_result
    from harness.measuring.commands.run import run
    from harness.measuring.commands.verify import verify
    from harness.model.engines.engine import Engine
    from harness.scheduling.batch import Batch, Layout, Started
    from harness.scheduling.cost import Cost, PositionCost
    from harness.scheduling.limits import Limits
    from harness.scheduling.play import play
    from harness.scheduling.policy import Decision, Policy
    from harness.scheduling.request import Request
    from harness.scheduling.waiting import Waiting
    from harness.serving.batcher import Batcher
    from harness.serving.calls import BadInput, NotServed
    from harness.serving.embedding.texts import embed
    from harness.system.errors import HarnessError
    from harness.tools.predict.simulate import simulate
else:
    # Loaded on first use: a worker and `--help` need few of them, and Ctrl-C must work at once.
    _LAZY = {
        "BadInput": "serving.calls",
        "Batch": "scheduling.batch",
        "Batcher": "serving.batcher",
        "Cost": "scheduling.cost",
        "Decision": "scheduling.policy",
        "Engine": "model.engines.engine",
        "HarnessError": "system.errors",
        "Layout": "scheduling.batch",
        "Limits": "scheduling.limits",
        "NotServed": "serving.calls",
        "Policy": "scheduling.policy",
        "PositionCost": "scheduling.cost",
        "Request": "scheduling.request",
        "Started": "scheduling.batch",
        "Waiting": "scheduling.waiting",
        "embed": "serving.embedding.texts",
        "load_result": "measuring.commands.result",
        "play": "scheduling.play",
        "run": "measuring.commands.run",
        "simulate": "tools.predict.simulate",
        "verify": "measuring.commands.verify",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"harness.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
