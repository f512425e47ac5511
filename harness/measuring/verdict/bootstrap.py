"""How far a ratio could move on other traffic like this trace. It needs no further trial.

A queue forgets its past whenever it is empty under both policies. So the stretches between such
moments are independent, and can be drawn again at random, the same ones for both policies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from harness.measuring.metrics.metrics import counted_requests, latencies_ms, whole_calls
from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run
from harness.measuring.verdict.statistics import ALPHA, t_quantile

_DRAWS = 200
_ROUNDS = 3
"""Every round meets the same traffic, so more would add little."""
_LEAST_STRETCHES = 4
_LONGEST_SHARE = 2 / 3
_FLOOR, _MARGIN = 0.15, 1.15
"""A short trace often lacks the rare pile-ups that set two policies apart, and resampling cannot
invent them. These make up for that; `benchmarks.luck` shows how well."""
_SUMS = ("encoder-time", "occupied-positions")

Floats = NDArray[np.float64]
Places = NDArray[np.int64]


@dataclass(frozen=True)
class TrafficBootstrap:
    error: float
    """The standard error of the log ratio."""
    stretches: float
    """How many of them, in effect, decide the figure. For a tail they are few."""
    requests: int

    def radius(self, longer: float = 1) -> float:
        """Of the log ratio's 95% interval, for a trace that is so many times as long."""
        error = _MARGIN * self.error / math.sqrt(longer)
        return t_quantile(self.stretches * longer + 1, ALPHA) * error

    def requests_to_settle(self, ratio: float) -> int | None:
        """So many would tell this ratio from 1. None if no trace of a sensible length would."""
        lengths = (1.2**step for step in range(1, 50))
        longer = next((each for each in lengths if self.radius(each) < abs(math.log(ratio))), None)
        return None if longer is None else int(float(f"{longer * self.requests:.2g}"))


def bootstrap(
    figure: Objective, rounds: Sequence[Sequence[tuple[Run, Run]]]
) -> TrafficBootstrap | str:
    """Resample the traffic, or say why that cannot be done. Each round has a pair for each load."""
    if figure.percent == 100 if figure.is_latency else figure.figure not in _SUMS:
        return "this figure cannot be resampled"
    loads = []
    for pairs in zip(*rounds[:_ROUNDS], strict=True):
        if isinstance(found := _at_one_load(figure, [run for pair in pairs for run in pair]), str):
            return found
        loads.append(found)
    error = fmean(each.error for each in loads)
    return TrafficBootstrap(error, min(each.stretches for each in loads), loads[0].requests)


def _at_one_load(figure: Objective, runs: Sequence[Run]) -> TrafficBootstrap | str:
    """`runs` are the challenger's and the baseline's in turn."""
    busy_until = np.maximum.accumulate(np.max([run.trial.end_ns for run in runs], axis=0))
    stretch = np.cumsum([False, *(np.array(runs[0].scenario.arrival_ns[1:]) > busy_until[:-1])])
    sizes = np.bincount(stretch)
    if (count := len(sizes)) < _LEAST_STRETCHES or sizes.max() > _LONGEST_SHARE * len(stretch):
        return "the queue seldom or never empties"
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS)
    weights = np.vstack([np.ones(count, np.int64), draws])  # The first row is the trace itself.
    logs, sway, deciding = np.zeros(len(weights)), np.zeros(count), math.inf
    for place, run in enumerate(runs):
        if not (sample := _sample(figure, run)):
            return "there is no ratio"
        values, places = (np.array(column) for column in zip(*sorted(sample), strict=True))
        own = stretch[places]
        if figure.is_latency:
            share = figure.percent / 100
            drawn = _percentiles(values, own, weights, share)
            excess, samples = (values >= drawn[0]) - (1 - share), len(values) * (1 - share)
        else:
            drawn = weights @ np.bincount(own, values, count)
            excess, samples = values / values.mean() - 1, len(values)
        with np.errstate(divide="ignore", invalid="ignore"):
            logs += (-1) ** place * np.log(drawn) / (len(runs) / 2)
        sway += np.bincount(own, excess, count) ** 2
        deciding = min(deciding, samples)
    moves = (logs - logs[0] if np.isfinite(logs[0]) else logs)[1:]
    if np.isfinite(moves).mean() < 1 - ALPHA:
        return "too few requests completed"
    variance = np.mean(moves[np.isfinite(moves)] ** 2) + _FLOOR**2 / deciding
    effective = sway.sum() ** 2 / (sway**2).sum() if sway.any() else count
    return TrafficBootstrap(math.sqrt(variance), float(effective), len(stretch))


def _sample(figure: Objective, run: Run) -> list[tuple[float, int]]:
    """The values that the figure is made of, each with the place of one of its requests."""
    scenario, trial = run.scenario, run.trial
    if not figure.is_latency:
        return [
            (
                batch.busy_ns
                if figure.figure == "encoder-time"
                else sum(batch.width or scenario.length[index] for index in batch.members),
                batch.members[0],
            )
            for batch in trial.batches or ()
        ]
    latency = latencies_ms(scenario, trial)
    counted = counted_requests(scenario, trial)
    calls = whole_calls(scenario, latency, counted) if figure.of_calls else {}
    own = (i for i in counted if figure.class_name in (None, scenario.class_name[i]))
    return [(ms, place) for place, ms in dict(calls.get(i, (i, latency[i])) for i in own).items()]


def _percentiles(ordered: Floats, stretch: Places, weights: Places, share: float) -> Floats:
    """For each row of weights, by nearest rank. NaN where nothing was drawn."""
    found = []
    for rows in np.array_split(weights, 1 + min(len(ordered) // 2000, _DRAWS)):  # To bound memory.
        ranks = rows[:, stretch].cumsum(axis=1)
        places = (ranks >= share * ranks[:, -1:] - 1e-9).argmax(axis=1)
        found.append(np.where(ranks[:, -1], ordered[places], math.nan))
    return np.concatenate(found)
