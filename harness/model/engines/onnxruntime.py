"""ONNX Runtime, on the model's stock graph, the packed one, or the packed one's layers."""

from functools import cached_property

from harness.model.batches import OPENING_STAGES, PackedBatch, Pass
from harness.model.engines.engine import Engine
from harness.model.packed.cache import GRAPH_FILE, steps_in
from harness.model.pooling import Floats, Row
from harness.model.sessions import PackedSession, PaddedSession
from harness.scheduling.batch import Layout


class OnnxRuntime(Engine[Row]):
    name = "onnxruntime"
    layouts = frozenset({"own", "longest", "fixed", "packed"})
    packages = ("onnxruntime",)

    def run(self, inputs: list[Row], layout: Layout) -> Floats:
        if layout.kind != "packed":
            return self._padded.run(inputs, self.model.pooler, layout.width)
        batch = PackedBatch(inputs, self.model.manifest)
        return batch.vectors(self._packed.run(batch.whole)[0], self.model.pooler)

    def prepare(self, layout: Layout) -> None:
        _ = self.model.packed_graphs() if layout.kind == "packed" else self.model.stock_graph()

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        _ = self._steps if in_layers else self._packed if layout.kind == "packed" else self._padded

    @cached_property
    def layers(self) -> int:
        if self.why_not_packed:
            return 0
        return len(steps_in(self.model.packed_graphs())) - OPENING_STAGES

    def begin(self, inputs: list[Row]) -> Pass:
        steps = [session.run for session in self._steps]
        return Pass(inputs, steps, self.model.manifest, self.model.pooler)

    @cached_property
    def _padded(self) -> PaddedSession:
        return PaddedSession(self.model.stock_graph(), self.model.manifest, self.threads)

    @cached_property
    def _packed(self) -> PackedSession:
        path = self.model.packed_graphs() / GRAPH_FILE
        return PackedSession(path, self.model.manifest, self.threads)

    @cached_property
    def _steps(self) -> list[PackedSession]:
        """A session for each step. Each holds its own layer's weights, and all share one arena."""
        paths, manifest = steps_in(self.model.packed_graphs()), self.model.manifest
        return [PackedSession(path, manifest, self.threads, shared=True) for path in paths]
