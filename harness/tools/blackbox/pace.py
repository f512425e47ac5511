"""How long a call may go unanswered before that is a finding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.scheduling.request import NS_PER_S
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Reply

_LEAST_S = 4
_LONGEST_S = 30
_AGAIN_S = 0.6
_CHARACTERS_A_CALL = 100
"""A text is taken to need one more lone call's time for each so many characters."""


@dataclass
class Timeouts:
    timeout_s: float | None
    """The user's, or None to go by the target's latency."""
    latency_s: float = 0.0
    has_hung: bool = False
    """Once one full wait has shown a hang, shorter ones do to show it again."""
    _longest: tuple[int, float] = (0, 0.0)
    """The longest text that has come alone, in characters, and its seconds."""

    @property
    def longest_s(self) -> float:
        return self.timeout_s or _LONGEST_S

    def patience_s(self, calls: Sequence[Call]) -> float:
        """Counted from the last time that any call began or ended."""
        if self.timeout_s is not None and not self.has_hung:
            return self.timeout_s
        steps: defaultdict[int, float] = defaultdict(float)
        for call in calls:
            steps[call.step] += sum(map(self._alone_s, call.texts))
        one_by_one_s = max(steps.values())
        if self.has_hung:
            return min(_AGAIN_S + 4 * self.latency_s + one_by_one_s / 2, self.longest_s)
        return min(_LEAST_S + 2 * one_by_one_s, self.longest_s)

    def note(self, calls: Sequence[Call], replies: Sequence[Reply]) -> None:
        text, reply = calls[0].texts[0], replies[0]
        alone = sum(len(call.texts) for call in calls if call.step == calls[0].step) == 1
        if alone and len(text) > self._longest[0] and (reply.rows or reply.is_error):
            self._longest = len(text), (reply.end_ns - reply.start_ns) / NS_PER_S

    def _alone_s(self, text: str) -> float:
        guess_s = self.latency_s * (1 + len(text) // _CHARACTERS_A_CALL)
        if len(text) > self._longest[0]:
            return guess_s
        return min(guess_s, max(self._longest[1], self.latency_s))
