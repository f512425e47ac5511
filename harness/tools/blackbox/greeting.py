"""A target's first calls: whether it answers at all, how fast, and whether it has a cache."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median

import psutil

from harness.measuring.trials.fresh_texts import plain_text
from harness.scheduling.request import NS_PER_S
from harness.tools.blackbox.pace import Timeouts
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import Reply, Target
from harness.tools.blackbox.texts import new_start

GREETING = "Is the pump in the second hall still running?"
_FIRST_CALL_S, _AT_WORK_S = 10, 1
_CROWD = 130
_TIMED = 5
_CACHE_HIT = 0.75
"""A text that is answered again in less than this share of the time came from a cache."""


def greet(target: Target, pace: Timeouts, tick: Callable[[], None]) -> Reply:
    """A function's reply to one plain sentence. One that is hard at work may be loading a model."""
    calls, before_s = [Call((GREETING,))], _cpu_s()
    (reply,) = target.play(calls, pace.timeout_s or _FIRST_CALL_S, tick)
    if reply.ending == "silent" and _cpu_s() - before_s > _AT_WORK_S and pace.timeout_s is None:
        (reply,) = target.play(calls, pace.longest_s, tick)
    return reply


def _cpu_s() -> float:
    own, total_s = psutil.Process(), 0.0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:4])
    return total_s


def in_company(target: Target, patience_s: float, tick: Callable[[], None]) -> Reply:
    """The reply to the greeting, when enough others come with it to fill a batch."""
    calls = [Call((plain_text(8, n) if n % 2 else GREETING,)) for n in range(_CROWD)]
    replies = target.play(calls, patience_s, tick)[::2]
    return next((reply for reply in replies if not reply.is_lost), replies[0])


def timed_calls() -> list[Call]:
    """New texts, each of them twice."""
    texts = [f"{new_start()}still running" for _ in range(_TIMED)]
    return [Call((texts[step // 2],), step) for step in range(2 * _TIMED)]


def timing(replies: Sequence[Reply]) -> tuple[float, bool]:
    """From the replies to `timed_calls`: a lone call's seconds, and whether there is a cache."""
    new, again = (
        sorted((r.end_ns - r.start_ns) / NS_PER_S for r in replies[start::2] if r.rows)
        for start in (0, 1)
    )
    if not new or not again:
        return 0.01, False
    # A busy machine only ever adds to a time.
    return max(median(new[: len(new) // 2 + 1]), 0.001), median(again) < _CACHE_HIT * new[0]
