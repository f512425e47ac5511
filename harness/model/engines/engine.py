"""The interface of an engine. The built-in ones use nothing else."""

from functools import cached_property
from importlib.metadata import version
from typing import Any, ClassVar, Generic, TypeVar, final

import numpy as np

from harness.core.batch import Layout, LayoutKind
from harness.core.errors import InputError
from harness.model.batches import Pass
from harness.model.model import Model
from harness.model.pooling import Floats

Input = TypeVar("Input")
"""What an engine takes for one text. For the built-in ones, a row of token IDs."""


class Engine(Generic[Input]):
    """Runs one model's batches on so many threads. A subclass needs only `run`.

    Making one is cheap: every process that plans or measures has one. Only workers `load` it, each
    its own copy. `embed` calls `run` from several threads at once.
    """

    name: ClassVar[str]
    layouts: ClassVar[frozenset[LayoutKind]] = frozenset({"own", "longest"})
    packages: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions decide its speed and its vectors."""

    def __init__(self, model: Model, threads: int) -> None:
        self.model, self.threads = model, threads

    def run(self, inputs: list[Input], layout: Layout) -> Floats:
        """One call of the model: a finished float32 vector for each input, in their order."""
        raise NotImplementedError

    def prepare(self, layout: Layout) -> None:
        """Once, before any worker starts: build what the layout needs, or refuse it."""
        if layout.kind not in self.layouts:
            raise InputError(
                f"engine {self.name} has no {layout.kind} layout, and a policy asked for it. "
                "Use another policy, such as token-budget."
            )

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        """Load now what `run` needs for the layout, or `begin` does, so that no batch pays."""

    @property
    def layers(self) -> int:
        """The steps of a packed batch, between which it can pause. With 0 it cannot."""
        return 0

    def begin(self, inputs: list[Input]) -> Pass:
        """A packed batch that runs a layer at a time, and gives the vectors that `run` does."""
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """How far a component of a vector may differ between a batch and the text alone."""
        return self.model.manifest.tolerance

    @cached_property
    def versions(self) -> dict[str, str]:
        """For a result's provenance, and a cost model's key. A digest of source may be one."""
        return {package: version(package) for package in self.packages}

    @final
    @property
    def why_not_packed(self) -> str | None:
        """None if it can run this model packed."""
        if "packed" in self.layouts:
            return self.model.why_not_packed
        return f"engine {self.name} has no packed layout"

    @final
    def encode(self, inputs: list[Input], layout: Layout) -> Floats:
        """A batch in any layout. Under `own`, that is a call for each input."""
        ran = self.model.layout(layout)
        if layout.kind == "own" and len(inputs) > 1:
            return np.concatenate([self.run([each], ran) for each in inputs])
        return self.run(inputs, ran)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker's copy has nothing loaded."""
        return type(self), (self.model, self.threads)
