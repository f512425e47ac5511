"""Measure, verify and choose batching policies for text embeddings on CPUs.

The names exported here are the whole public Python interface. Submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.measuring.commands.result import load_result as load_result
    from harness.measuring.commands.run import run as run
    from harness.measuring.commands.verify import verify as verify
    from harness.model.engines.engine import Engine as Engine
    from harness.scheduling.batch import Batch as Batch
    from harness.scheduling.batch import Layout as Layout
    from harness.scheduling.batch import Started as Started
    from harness.scheduling.cost import Cost as Cost
    from harness.scheduling.cost import PositionCost as PositionCost
    from harness.scheduling.limits import Limits as Limits
    from harness.scheduling.play import play as play
    from harness.scheduling.policy import Decision as Decision
    from harness.scheduling.policy import Policy as Policy
    from harness.scheduling.request import Request as Request
    from harness.scheduling.waiting import Waiting as Waiting
    from harness.serving.batcher import Batcher as Batcher
    from harness.serving.calls import BadInput as BadInput
    from harness.serving.calls import NotServed as NotServed
    from harness.serving.embedding.texts import embed as embed
    from harness.system.errors import HarnessError as HarnessError
    from harness.tools.predict.simulate import simulate as simulate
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
    __all__ = list(_LAZY)

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"harness.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
