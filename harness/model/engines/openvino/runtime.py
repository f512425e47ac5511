"""The one place that imports OpenVINO and sets its options."""

import sys
from functools import cache
from importlib import import_module
from threading import Lock
from typing import Any, Literal

from harness.model.pooling import Floats
from harness.system.errors import MachineError

Precision = Literal["f32", "bf16"]
_REPORTER = "openvino_telemetry"
_KERNELS_KEPT = 512
"""By each graph. OpenVINO compiles some for each new shape, and would keep 5,000."""


def _import_without_reports() -> Any:
    """Importing OpenVINO sends a usage report, unless the reporter seems not to be installed."""
    before = {_REPORTER: sys.modules[_REPORTER]} if _REPORTER in sys.modules else {}
    sys.modules[_REPORTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    except ImportError as error:
        raise MachineError(f"cannot import OpenVINO: {error}. Install it again.") from error
    finally:
        del sys.modules[_REPORTER]
        sys.modules.update(before)


ov = _import_without_reports()
op = ov.opset13
# The subclass's `infer` wraps its results in dictionaries, which takes as long as a small graph.
_infer = ov._pyopenvino.InferRequest.infer


@cache
def core() -> Any:
    return ov.Core()


def has_bfloat16() -> bool:
    """Without it, OpenVINO takes the hint in silence, and runs float32 or a slow emulation."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Graph:
    """A compiled graph. It runs on its caller's thread, for one caller at a time."""

    def __init__(self, model: Any, precision: Precision, threads: int) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": precision,  # The default is bfloat16 where a CPU has it.
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_HYPER_THREADING": True,  # Or it would use fewer threads than it is given.
            "ENABLE_CPU_PINNING": False,  # Every worker would choose the same CPU.
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS_KEPT),
        }
        self.compiled = core().compile_model(model, "CPU", options)
        self._request, self._lock = self.compiled.create_infer_request(), Lock()

    def run(self, inputs: list[Floats], outputs: list[Floats]) -> None:
        """Reads and fills the arrays where they lie, so each must be contiguous."""
        request = self._request
        with self._lock:
            for place, array in enumerate(inputs):
                request.set_input_tensor(place, ov.Tensor(array, True))
            for place, array in enumerate(outputs):
                request.set_output_tensor(place, ov.Tensor(array, True))
            _infer(request, {}, True, False)
