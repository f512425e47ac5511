"""A target's answer to a text that comes alone: the reference, where there is no other."""

import time
from collections.abc import Callable, Iterable, Iterator

from harness.measuring.metrics.equality import Vector
from harness.measuring.trials.vector_store import VectorStore
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Reply, Target
from harness.tools.blackbox.texts import is_ordinary

_AT_A_TIME = 64
_PAUSES_S = (0.01, 0.05, 0.25, 1)
"""Between tries at a target that is busy."""


class SoloReference:
    """A target's answer to each text in a call of its own, with no other call open."""

    def __init__(
        self,
        target: Target,
        name: str,
        patience_s: Callable[[list[Call]], float],
        tick: Callable[[], None],
    ) -> None:
        self.target, self.name, self.tick, self._patience_s = target, name, tick, patience_s
        self.suffix = ""
        """Added to a text, where that gets past a cache and changes no vector."""
        self.takes_suffix: Callable[[str], bool] = is_ordinary
        self.errors: dict[str, Reply] = {}
        self.lost: tuple[str, Reply] | None = None
        """A call that got no reply. Nothing more is asked until this is cleared."""
        self._vectors, self._known = VectorStore(), set[str]()

    def knows(self, text: str) -> bool:
        return text in self._known or text in self.errors

    def keep_only(self, texts: Iterable[str]) -> None:
        self._known &= set(texts)

    def learn(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if not self.knows(text)]
        for start in range(0, len(new), _AT_A_TIME):
            busy = self._ask(new[start : start + _AT_A_TIME])
            for pause_s in _PAUSES_S:
                if busy:
                    time.sleep(pause_s)
                    busy = self._ask(busy)

    def vector(self, text: str) -> Vector | None:
        self.learn([text])
        return self._vectors.get(text) if text in self._known else None

    def refusal(self, text: str) -> None:
        return None

    def truncations(self, text: str) -> Iterator[Vector]:
        return iter(())

    def _ask(self, texts: list[str]) -> list[str]:
        """Returns those for which it was too busy."""
        if self.lost:
            return []
        calls = [
            Call((text + self.suffix if self.takes_suffix(text) else text,), step)
            for step, text in enumerate(texts)
        ]
        replies = self.target.play(calls, self._patience_s(calls), self.tick)
        for text, reply in zip(texts, replies, strict=True):
            if reply.vector is not None:
                self._vectors.put(text, reply.vector.tobytes())
                self._known.add(text)
                self.errors.pop(text, None)
            elif reply.is_lost:
                self.lost = text, reply
            elif reply.ending != "unsent":
                self.errors[text] = reply
        return [text for text, reply in zip(texts, replies, strict=True) if reply.ending == "busy"]
