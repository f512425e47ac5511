"""Measure, verify and choose batching policies for text embeddings on CPUs.

The names exported here are the whole public Python interface. Submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from harness.embed import embed

__all__ = [
    "BadInput",
    "Batch",
    "Batcher",
    "Cost",
    "Decision",
    "Engine",
    "HarnessError",
    "Layout",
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
    from harness.core.batch import Batch, Layout, Started
    from harness.core.cost import Cost, PositionCost
    from harness.core.errors import HarnessError
    from harness.core.policy import Decision, Policy
    from harness.core.request import Request
    from harness.core.waiting import Waiting
    from harness.experiments.result import load_result
    from harness.experiments.run import run
    from harness.experiments.simulate import simulate
    from harness.experiments.verify import verify
    from harness.live.batcher import Batcher
    from harness.live.calls import BadInput, NotServed
    from harness.model.engines.engine import Engine
    from harness.workbench.play import play
else:
    # Loaded on first use: a worker and `--help` need few of them, and Ctrl-C must work at once.
    _LAZY = {
        **dict.fromkeys(["Batch", "Layout", "Started"], "core.batch"),
        **dict.fromkeys(["Cost", "PositionCost"], "core.cost"),
        **dict.fromkeys(["Decision", "Policy"], "core.policy"),
        "HarnessError": "core.errors",
        "Engine": "model.engines.engine",
        "Request": "core.request",
        "Waiting": "core.waiting",
        "Batcher": "live.batcher",
        "BadInput": "live.calls",
        "NotServed": "live.calls",
        "load_result": "experiments.result",
        "play": "workbench.play",
        **{name: f"experiments.{name}" for name in ("run", "simulate", "verify")},
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"harness.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
