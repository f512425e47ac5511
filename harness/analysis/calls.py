"""Whole calls. A caller waits for all of its texts, so a call ends when its last one does."""

from collections.abc import Sequence

from harness.core.request import NS_PER_MS
from harness.records.result import Scenario


def call_names(scenario: Scenario) -> list[str | None]:
    """For each request. None is a call of its own."""
    names = {index: name for name, members in (scenario.calls or {}).items() for index in members}
    return [names.get(index) for index in range(len(scenario.id))]


def has_calls(scenario: Scenario) -> bool:
    """Whether some call has several texts, so that the figures of calls and of texts differ."""
    return any(len(members) > 1 for members in (scenario.calls or {}).values())


def whole_calls(
    scenario: Scenario, latency_ms: Sequence[float], counted: Sequence[int]
) -> dict[int, tuple[int, float]]:
    """For each counted text of a named call: that call's first counted text, and its latency."""
    found: dict[int, tuple[int, float]] = {}
    wanted, at_ns = set(counted if scenario.calls else ()), scenario.arrival_ns
    for members in (scenario.calls or {}).values():
        if own := [index for index in members if index in wanted]:
            took_ms = max(latency_ms[i] + (at_ns[i] - at_ns[own[0]]) / NS_PER_MS for i in own)
            found |= dict.fromkeys(own, (own[0], took_ms))
    return found
