"""A target's first calls: whether it answers at all, how fast, and whether it has a cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

from harness.core.request import NS_PER_S
from harness.records.verification import Call
from harness.targets.pace import Pace
from harness.targets.target import Reply, Target
from harness.targets.texts import new_start, plain_text

GREETING = "Is the pump in the second hall still running?"
_CROWD = 130
_TIMED = 5
_CACHE_HIT = 0.75
"""A text that is answered again in less than this share of the time came from a cache."""


def greet(target: Target, pace: Pace, tick: Callable[[], None]) -> Reply:
    """The reply to one plain sentence.

    Silence may be a model that is still loading, or a batcher that waits for a full batch. The
    first answers a crowd and then a lone call, and the second answers the crowd alone.
    """
    calls = [Call((GREETING,))]
    (reply,) = target.play(calls, pace.patience_s(calls), tick)
    if reply.ending != "silent" or pace.timeout_s is not None:
        return reply
    if not in_company(target, pace.longest_s, tick, wait_for_all=False).is_lost:
        fresh = [Call((new_start() + GREETING,))]
        for _ in range(2):  # The first could be the one that fills a batch.
            (reply,) = target.play(fresh, replace(pace, has_hung=True).patience_s(fresh) * 3, tick)
            if reply.is_lost:
                break
    return reply


def in_company(
    target: Target, patience_s: float, tick: Callable[[], None], *, wait_for_all: bool = True
) -> Reply:
    """The reply to the greeting, when enough others come with it to fill a batch."""
    leaves_ms = None if wait_for_all else 2000
    others = [Call((plain_text(8, salt),), leaves_ms=leaves_ms) for salt in range(_CROWD)]
    return target.play([Call((GREETING,)), *others], patience_s, tick)[0]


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
