"""The interface of an engine. The built-in ones use nothing else.

Between the tokenizer and a worker, a text is a row of bytes. Only its engine knows what they are.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, cast, final

import numpy as np

from harness.model.batches import Pass
from harness.model.manifest import NO_PROMPT
from harness.model.model import Model
from harness.model.pooling import Floats
from harness.scheduling.batch import Layout, LayoutKind
from harness.system.errors import InputError, NotVectors

if TYPE_CHECKING:
    from harness.model.tokenizer import Tokens

_LIBRARY_BYTES = 500 * 2**20
Input = TypeVar("Input")
"""What an engine takes for one text: an array of token IDs, or with `takes_texts` a string."""


class Origin(Protocol):
    """Where a user's engine comes from, so that a worker can open it again."""

    is_object: bool

    @property
    def versions(self) -> dict[str, str]: ...

    def open(self, model: Model, threads: int) -> "Engine[Any]": ...


class Engine(Generic[Input]):
    """Runs one model's batches on so many threads. A subclass needs only `run`.

    Making one is cheap: every process that plans or measures has one. Only workers `load` it, each
    its own copy. `embed` calls `run` from several threads at once, unless it is `foreign`.
    """

    name: str
    layouts: ClassVar[frozenset[LayoutKind]] = frozenset({"own", "longest"})
    packages: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions decide its speed and its vectors."""
    takes_texts: ClassVar[bool] = False
    """It tokenises and pads by itself. The manifest's tokenizer then only counts."""
    compiles: ClassVar[bool] = False
    """Its first batch of each shape is slow, so a trial warms up on many of its own."""
    origin: Origin | None = None
    _width: int | None = None

    def __init__(self, model: Model, threads: int) -> None:
        self.model, self.threads = model, threads

    def run(self, inputs: list[Input], layout: Layout) -> Floats:
        """Call the model once. Return a finished float32 vector for each input, in order."""
        raise NotImplementedError

    def row(self, tokens: "Tokens") -> bytes:
        """Turn a text's tokens into the bytes that a worker is sent."""
        return tokens.kept_text().encode() if self.takes_texts else tokens.ids.tobytes()

    def input(self, row: bytes) -> Input:
        """Turn a row into what `run` takes. Under `--inject truncate` the row is cut short."""
        return cast(
            Input, row.decode(errors="ignore") if self.takes_texts else np.frombuffer(row, np.int32)
        )

    @property
    def applies_manifest(self) -> bool:
        """Whether it runs the manifest's model, with its prompts, and ends in `model.pooler`."""
        return not self.takes_texts

    @property
    def foreign(self) -> bool:
        """Whether it may hang, exit, wait or start threads, and so runs only in watched workers."""
        return self.origin is not None

    @property
    def most_worker_bytes(self) -> int:
        """The memory that a worker needs at most. For a foreign engine it is a guess."""
        known = self.model.most_worker_bytes if self.applies_manifest else 0
        return known + (_LIBRARY_BYTES if self.foreign else 0)

    def fetch(self) -> None:
        """Download and check its files."""
        if self.applies_manifest:
            _ = self.model.files

    def prepare(self, layout: Layout) -> None:
        """Build what the layout needs, or refuse it. This runs once, before any worker starts."""
        self.require(layout)

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        """Load now what `run` needs for the layout, or `begin` does, so that no batch pays."""

    @property
    def layers(self) -> int:
        """The steps of a packed batch, between which it can pause. With 0 it cannot."""
        return 0

    def begin(self, inputs: list[Input]) -> Pass:
        """Start a packed batch that runs a layer at a time, and gives the vectors of `run`."""
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """How far a component of a vector may differ between a batch and the text alone."""
        return self.model.manifest.tolerance

    @cached_property
    def versions(self) -> dict[str, str]:
        """The versions of its code, for a result's provenance and a cost model's key."""
        from importlib.metadata import version  # Slow to import, and no worker needs it.

        own = {package: version(package) for package in self.packages}
        return own | (self.origin.versions if self.origin else {})

    @final
    @property
    def why_not_packed(self) -> str | None:
        """The reason why it cannot run this model packed, or None if it can."""
        if "packed" in self.layouts:
            return self.model.why_not_packed
        return f"engine {self.name} has no packed layout"

    @final
    def require(self, layout: Layout) -> None:
        if layout.kind not in self.layouts:
            raise InputError(
                f"engine {self.name} has no {layout.kind} layout, and a policy asked for it. "
                "Use another policy, such as longest or token-budget."
            )

    @final
    def check_prompt(self, name: str | None) -> None:
        """Refuse to make vectors that a user keeps, unless their prompt is beyond doubt."""
        manifest = self.model.manifest
        if not self.applies_manifest and name not in (None, NO_PROMPT):
            raise InputError(
                f"engine {self.name} gets each text as it is, so no prompt can be named. "
                "Put the prompt in the text, or in the function."
            )
        if self.applies_manifest and name is None and manifest.needs_prompt_name:
            names = ", ".join(each for each, prompt in manifest.prompts.items() if prompt)
            raise InputError(
                f"manifest {manifest.name} has one prompt for queries and another for documents, "
                f"and no default. Choose {names} or {NO_PROMPT}: with --prompt-name, or in a call "
                "with prompt_name."
            )
        manifest.prompt(name)

    @final
    def encode(self, inputs: list[Input], layout: Layout) -> Floats:
        """Run a batch in any layout. Under `own`, that is a call for each input."""
        ran, run = self.model.layout(layout), self._checked_run if self.origin else self.run
        if layout.kind == "own" and len(inputs) > 1:
            return np.concatenate([run([each], ran) for each in inputs])
        return run(inputs, ran)

    def _checked_run(self, inputs: list[Input], layout: Layout) -> Floats:
        self.require(layout)
        count = len(inputs)
        found: Any = self.run(inputs, layout)
        found = list(found) if isinstance(found, Iterator) else found
        try:
            vectors = np.asarray(_detached(found), np.float32)
            what = f"shape {vectors.shape}" if vectors.ndim else f"a {type(found).__name__}"
        except Exception:
            vectors, what = np.empty(0, np.float32), f"a {type(found).__name__} that is no array"
        if vectors.ndim != 2 or len(vectors) != count or not vectors.size:
            raise NotVectors(f"returned {what} for a batch of {count}")
        if self._width not in (None, vectors.shape[1]):
            raise NotVectors(f"returned vectors of {self._width}, and then of {vectors.shape[1]}")
        self._width = vectors.shape[1]
        return vectors.copy()  # It may write its next answer into the same memory.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for a worker, with nothing loaded."""
        return self.origin.open if self.origin else type(self), (self.model, self.threads)


def _detached(found: Any) -> Any:
    """Make PyTorch's tensors readable: NumPy refuses gradients, bfloat16 and a GPU's memory."""
    if isinstance(found, list | tuple):
        return [_detached(row) if hasattr(row, "detach") else row for row in found]
    return found.detach().cpu().float() if hasattr(found, "detach") else found
