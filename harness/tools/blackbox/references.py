"""What a text should get: a manifest's vector, or a target's answer to the text alone."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

from msgspec.structs import replace

from harness.measuring.metrics.equality import Vector
from harness.measuring.trials.fresh_texts import ends_in_a_word
from harness.measuring.trials.reference import Reference
from harness.measuring.trials.vector_store import VectorStore
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.model.tokenizer import Tokenizer, Tokens
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import FIRST_TEXT, Reply, Target, Timeouts

_PAUSES_S = (0, 0.01, 0.05, 0.25)
"""Before each try at a target that is busy."""
_MARK = "\U0010fffe"
_USUAL_LIMITS = (32, 64, 77, 100, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)


class Contract:
    """A manifest as the reference: the vectors that it promises, and the texts it refuses."""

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


def input_key(text: str, function: int) -> str:
    """Name a text together with the function that gets it, since each may have its own vector."""
    return f"{_MARK}{function}{_MARK}{text}" if function else text


def _lone_call(key: str) -> Call:
    _, function, text = key.split(_MARK, 2) if key.startswith(_MARK) else ("", "0", key)
    return Call((text,), function=int(function))


class SoloReference:
    """A target's answer to each text in a call of its own, with no other call open."""

    def __init__(
        self, target: Target, name: str, timeouts: Timeouts, tick: Callable[[], None]
    ) -> None:
        self.target, self.name, self.tick, self._timeouts = target, name, tick, timeouts
        self.is_a_copy = False
        """Its target is a second process, which gets no other calls."""
        self.suffix = ""
        """Added to a text, where that gets past a cache and changes no vector."""
        self.takes_suffix: Callable[[str], bool] = ends_in_a_word
        self.errors: dict[str, Reply] = {}
        self.lost: tuple[Call, Reply] | None = None
        """A call that got no reply. Nothing more is asked until this is cleared."""
        self._vectors, self._known = VectorStore(), set[str]()

    def keep_only(self, texts: Iterable[str]) -> None:
        self._known &= set(texts)

    def play(self, calls: Sequence[Call]) -> list[Reply]:
        return self.target.play(calls, self._timeouts.patience_s(calls, cold=True), self.tick)

    def restart(self) -> None:
        if self.is_a_copy:
            self.target.close()
            self.errors.clear()
            self.play([Call((FIRST_TEXT,))])

    def get_past_a_cache(self, new_text: str) -> None:
        """Add a space to each text from now on, if that leaves this one's vector as it is."""
        replies = self.play([Call((new_text,)), Call((f"{new_text} ",), 1)])
        plain, spaced = (reply.vector for reply in replies)
        if plain is not None and spaced is not None and plain.tobytes() == spaced.tobytes():
            self.suffix = " "

    def vector(self, text: str) -> Vector | None:
        for pause_s in _PAUSES_S:
            error = self.errors.get(text)
            if text in self._known or self.lost or (error and error.ending != "busy"):
                break
            time.sleep(pause_s)
            self._ask(text)
        return self._vectors.get(text) if text in self._known else None

    def refusal(self, text: str) -> None:
        return None

    def truncations(self, text: str) -> Iterator[Vector]:
        return iter(())

    def _ask(self, key: str) -> None:
        call = _lone_call(key + self.suffix if self.takes_suffix(key) else key)
        (reply,) = self.play([call])
        if reply.vector is not None:
            self._vectors.put(key, reply.vector.tobytes())
            self._known.add(key)
            self.errors.pop(key, None)
        elif reply.is_lost:
            self.lost = call, reply
        else:
            self.errors[key] = reply
