"""The two engines. Only a process that prepares or runs one imports OpenVINO."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from harness.model.batches import OPENING_STAGES, Pass, pad
from harness.model.engines.engine import Engine
from harness.model.model import Model
from harness.model.packed.cache import steps_in
from harness.model.pooling import Floats, Row
from harness.scheduling.batch import Layout
from harness.system.errors import InputError, MachineError, missing_extra

if TYPE_CHECKING:
    from harness.model.engines.openvino.graphs import Precision
    from harness.model.engines.openvino.layers import Layers

_BFLOAT16_TOLERANCE = 0.1
"""Of a typical component. Rounding to 8 bits moves one by a few hundredths, and differently in
another batch. Another text's vector differs by more than a whole one."""


class OpenVino(Engine[Row]):
    name = "openvino"
    layouts = frozenset({"own", "longest", "fixed", "packed"})
    packages = ("openvino",)
    compiles = True
    precision: ClassVar["Precision"] = "f32"

    def __init__(self, model: Model, threads: int) -> None:
        if not find_spec("openvino"):
            raise missing_extra(f"engine {self.name}", "openvino")
        super().__init__(model, threads)

    def run(self, inputs: list[Row], layout: Layout) -> Floats:
        manifest, pooler, lengths = self.model.manifest, self.model.pooler, list(map(len, inputs))
        rows, mask, width = inputs, None, layout.padded_width(lengths)
        if width and width > min(lengths):
            ids, mask = pad(inputs, width, manifest)
            rows = list(ids.astype(np.int32))
        running = Pass(rows, self._compiled.stages(mask), manifest, pooler)
        while running.done < running.layers:
            running.step()
        if mask is None or manifest.pools_first_token:
            return running.vectors()
        each = zip(np.split(running.states, len(inputs)), lengths, strict=True)
        return pooler.pool((own[:length] for own, length in each), inputs)

    def prepare(self, layout: Layout) -> None:
        self._folder()

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        _ = self._compiled

    @cached_property
    def layers(self) -> int:
        return len(steps_in(self._folder())) - OPENING_STAGES

    def begin(self, inputs: list[Row]) -> Pass:
        return Pass(inputs, self._compiled.stages(), self.model.manifest, self.model.pooler)

    def _folder(self) -> Path:
        """The folder of the model's graphs, which holds its network too. Refuse what cannot run."""
        manifest = self.model.manifest
        # An ONNX file that can be packed is one whose `Network` was seen to give its vectors.
        cause = "it asks for int8" if manifest.quantize else self.model.why_not_packed
        if cause:
            raise InputError(
                f"engine {self.name} cannot run manifest {manifest.name}: {cause}. It takes "
                "safetensors, or a plain float32 export of a BERT model, with no quantize. "
                "Pin one of those, or use engine onnxruntime."
            )
        return self.model.packed_graphs()

    @cached_property
    def _compiled(self) -> "Layers":
        from harness.model.engines.openvino.layers import Layers

        return Layers(self._folder(), self.model.manifest, self.precision, self.threads)


class OpenVinoBfloat16(OpenVino):
    name = "openvino-bf16"
    precision = "bf16"

    @property
    def tolerance(self) -> float:
        manifest, size = self.model.manifest, self.model.dimensions or 1
        typical = size**-0.5 if manifest.normalize else 1.0  # Unscaled states leave a norm.
        return max(manifest.tolerance, float(f"{_BFLOAT16_TOLERANCE * typical:.1g}"))

    def _folder(self) -> Path:
        from harness.model.engines.openvino.graphs import has_bfloat16

        if not has_bfloat16():
            raise MachineError(
                f"engine {self.name} needs a CPU with bfloat16 instructions (avx512_bf16 or "
                "amx_bf16), and this one has none. Use engine openvino, which runs in float32."
            )
        return super()._folder()
