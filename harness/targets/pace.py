"""How long a call may go unanswered before that is a finding."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from harness.records.verification import Call

_LEAST_S = 5
_LONGEST_S = 30
_AGAIN_S = 0.6
_CHARACTERS_A_CALL = 100
"""A text is taken to need one more lone call's time for each so many characters."""


@dataclass
class Pace:
    timeout_s: float | None
    """The user's, or None to go by the target's latency."""
    latency_s: float = 0.0
    has_hung: bool = False
    """Once one full wait has shown a hang, shorter ones do to show it again."""

    @property
    def longest_s(self) -> float:
        return self.timeout_s or _LONGEST_S

    def patience_s(self, calls: Sequence[Call]) -> float:
        """Counted from the last time that any call began or ended."""
        if self.timeout_s is not None and not self.has_hung:
            return self.timeout_s
        steps: Counter[int] = Counter()
        for call in calls:
            steps[call.step] += sum(1 + len(text) // _CHARACTERS_A_CALL for text in call.texts)
        one_by_one_s = self.latency_s * max(steps.values())
        if self.has_hung:
            return min(_AGAIN_S + 4 * self.latency_s + one_by_one_s / 2, self.longest_s)
        return min(_LEAST_S + 2 * one_by_one_s, self.longest_s)
