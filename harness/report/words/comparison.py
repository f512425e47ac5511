"""A comparison in words: its figures, its gain, and how sure that is."""

import math

from harness.analysis.comparison import Comparison, Dropped, Note
from harness.analysis.luck import Unknown
from harness.analysis.metrics import Objective
from harness.analysis.statistics import Interval
from harness.core.words import counted
from harness.report.text import milliseconds, number, percent

_NOTES: dict[Note, str] = {
    "no_valid_round": "no round is valid for both",
    "unbounded": "its {} lands on a request that never completed",
    "baseline_unbounded": "the baseline's {} lands on a request that never completed",
    "sometimes_unbounded": "in some runs the {} lands on a request that never completed",
    "neither_finite": "neither has a finite {}",
    "already_zero": "the baseline's figure is already zero",
    "only_it_is_zero": "its {} is zero, and the baseline's is not",
}
_UNKNOWN: dict[Unknown, str] = {
    "no_ratio": "there is no ratio",
    "no_average": "this figure cannot be resampled",
    "never_empties": "the queue seldom or never empties",
    "incomplete": "too few requests completed",
}


def times(ratio: float) -> str:
    """Never rounded to 0 or to 1, which would say something else."""
    if 0 < ratio < 0.1:
        return f"{ratio:.{1 - math.floor(math.log10(ratio))}f}"
    return f"{ratio:,.{3 if 1e-9 < abs(ratio - 1) < 0.005 else 2}f}"


def bounds(ratio: Interval, around: str = "{}") -> str:
    """Nothing where there are too few rounds."""
    return around.format(f"{times(ratio.low)}–{times(ratio.high)}") if ratio.bounded else ""


def interval(ratio: Interval) -> str:
    if not ratio.bounded:
        rounds = counted(ratio.pairs, "round")
        return f"ratio {times(ratio.ratio)} from {rounds}, too few for an interval"
    return f"ratio {times(ratio.ratio)}, 95% interval {bounds(ratio)}"


def amount(figure: Objective, value: float | None) -> str:
    """As a table has it."""
    if figure.unit == "share":
        return percent(value)
    return milliseconds(value) if figure.is_latency else number(value, 0)


def note(found: Comparison) -> str | None:
    if isinstance(why := found.note, Dropped):
        return f"it left {why.challenger:.0%} of requests undone, against {why.baseline:.0%}"
    return why and _NOTES[why].format(found.figure.words)


def why_unknown(found: Comparison) -> str | None:
    """Why there is no interval for other traffic."""
    return _UNKNOWN[found.luck] if isinstance(found.luck, str) else None


def figures(found: Comparison, baseline: str, loads: int) -> str:
    """What follows "its" or a challenger's name, up to the end of a sentence."""
    figure, (ours, theirs) = found.figure, found.values[0]
    name = figure.name if figure.is_latency else figure.words
    if len(found.values) > 1:
        gap = f"is {_gap(found.shown.ratio)} than" if found.shown else "is compared with"
        return f"{name} {gap} {baseline}'s, over {loads} loads."

    def spelled(value: float | None) -> str:
        unit = f" {figure.unit}" * (not figure.is_counted)
        return "unbounded" if value == math.inf else amount(figure, value) + unit

    where = f" at {found.rounds[0][0][0].scenario.name}" if loads > 1 and found.rounds else ""
    return f"{name}{where} is {spelled(ours)}, against {spelled(theirs)} under {baseline}."


def certainty(found: Comparison) -> str:
    """The gain or the loss, in how many rounds it showed, and its interval."""
    rounds, ratio = len(found.rounds), found.shown
    if ratio is None or found.note in ("unbounded", "sometimes_unbounded"):
        why = note(found) or ""
        told = f"It was lower in {found.rounds_lower} of {counted(rounds, 'round')}. "
        if found.note == "only_it_is_zero":  # Its figures have said so.
            return told.strip()
        return f"{told * bool(found.rounds_lower)}{why[0].upper()}{why[1:]}."
    sure = f"{times(ratio.ratio)}{bounds(ratio, ', 95% interval {}')}"
    told = f"That is {_gap(ratio.ratio)} (ratio {sure})."
    told = told if len(found.values) == 1 else f"The ratio is {sure}."
    if rounds == 1:
        return f"{told} One round is too few for an interval."
    way, count = "lower", found.rounds_lower
    if ratio.ratio > 1:
        way, count = "higher", sum(sum(own) > 0 for own in found.logs)
    few = "" if ratio.bounded else ", too few for an interval"
    return f"{told} It was {way} in {count} of {rounds} rounds{few}."


def elsewhere(found: Comparison) -> str:
    """Whether a gain would hold on other traffic."""
    traffic = found.traffic_interval
    if found.luck == "no_ratio":
        return ""
    if traffic is None or isinstance(found.luck, str):
        return f"The gain on other traffic cannot be estimated: {why_unknown(found)}."
    if not found.may_be_luck:
        return f"On other traffic like this, expect a ratio of {bounds(traffic)}."
    told = f"This holds for this trace alone{bounds(traffic, ': on others, the ratio may be {}')}."
    needed = found.luck.requests_to_settle(traffic.ratio)
    return f"{told} About {needed:,} requests would settle it." if needed else told


def _gap(ratio: float) -> str:
    if 0.5 < ratio < 2:
        gap = abs(1 - ratio)
        return f"{gap:.{0 if gap >= 0.01 else 1}%} {'lower' if ratio <= 1 else 'higher'}"
    factor = max(ratio, 1 / ratio)
    return f"{factor:,.{1 if factor < 100 else 0}f} times {'lower' if ratio < 1 else 'higher'}"
