"""A manifest as the reference: the vectors that it promises, and the texts that it refuses."""

from collections.abc import Iterator
from functools import cached_property, lru_cache

from msgspec.structs import replace

from harness.measuring.metrics.equality import Vector
from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.model.tokenizer import Tokenizer, Tokens

_USUAL_LIMITS = (32, 64, 77, 100, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)


class Contract:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.name = manifest, f"manifest {manifest.name}"
        self._model = Model(manifest)
        self.tokens = lru_cache(4096)(self._tokens)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @cached_property
    def _reference(self) -> Reference:
        return Reference(open_engine(self._model))

    def vector(self, text: str) -> Vector | None:
        return None if self.refusal(text) else self._vector(self.tokens(text))

    def refusal(self, text: str) -> str | None:
        return self.tokens(text).refusal

    def truncations(self, text: str) -> Iterator[Vector]:
        """The text's vector when cut at each limit that servers tend to have, the longest first."""
        most = min(self.manifest.max_length, self.tokens(text).length - 1)
        for side in ("right", "left"):
            for limit in sorted({self.manifest.max_length, *_USUAL_LIMITS}, reverse=True):
                if self.tokenizer.min_length < limit <= most:
                    rules = {"max_length": limit, "overlong": "truncate", "truncation_side": side}
                    cutter = self.tokenizer.under(replace(self.manifest, **rules))
                    yield self._vector(*cutter.encode([text]))

    def _tokens(self, text: str) -> Tokens:
        return self.tokenizer.encode([text])[0]

    def _vector(self, tokens: Tokens) -> Vector:
        return self._reference.vector(tokens.ids.tobytes(), self._model.always_packed)
