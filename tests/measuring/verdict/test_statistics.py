import math
import random

import pytest
from scipy import stats

from harness.measuring.verdict.statistics import paired_interval, standing, unpaired_interval

EXPERIMENTS = 1000
by_the_thousand = pytest.mark.usefixtures("float_variance")


def log_ratios(draw, rounds, ratio):
    """Paired within rounds, on a machine that drifts; the ratio's standard deviation is 0.1."""
    level, found = 0.0, []
    for _ in range(rounds):
        level += 0.03 + draw.gauss(0, 0.1)
        baseline, challenger = (level + draw.gauss(0, 0.1 / math.sqrt(2)) for _ in range(2))
        found.append(challenger + math.log(ratio) - baseline)
    return found


def wins(ratios, challengers=1):
    return standing(paired_interval(ratios, challengers, anytime=False), 0.05) == "wins"


def wins_under_repeated_looks(ratios):
    for rounds in range(3, len(ratios) + 1):
        found = standing(paired_interval(ratios[:rounds], 1, anytime=True), 0.05)
        if found != "open":
            return found == "wins"
    return False


def share(experiment):
    draw = random.Random(1)
    return sum(experiment(draw) for _ in range(EXPERIMENTS)) / EXPERIMENTS


@by_the_thousand
def test_a_policy_rarely_beats_itself():
    assert share(lambda draw: wins(log_ratios(draw, 5, 1))) <= 0.05


@by_the_thousand
def test_nor_do_any_of_five_copies():
    assert share(lambda draw: any(wins(log_ratios(draw, 5, 1), 5) for _ in range(5))) <= 0.05


@by_the_thousand
def test_nor_does_it_when_the_run_looks_after_every_round():
    assert share(lambda draw: wins_under_repeated_looks(log_ratios(draw, 40, 1))) <= 0.05


@by_the_thousand
def test_a_true_gain_of_a_fifth_is_found():
    assert share(lambda draw: wins(log_ratios(draw, 5, 0.8))) >= 0.9
    assert share(lambda draw: wins_under_repeated_looks(log_ratios(draw, 40, 0.8))) >= 0.9


def test_intervals_agree_with_scipys_tests():
    ratios = [0.1, -0.05, 0.2, 0.02, 0.11]
    ours, theirs = paired_interval(ratios, 2, anytime=False), stats.ttest_1samp(ratios, 0)
    assert (math.log(ours.low), math.log(ours.high)) == pytest.approx(
        theirs.confidence_interval(0.975)
    )
    after, before = [11, 12, 15], [9, 10, 10.5, 9.5]
    ours = unpaired_interval(after, before)
    theirs = stats.ttest_ind(
        *([math.log(v) for v in side] for side in (after, before)), equal_var=False
    )
    assert (math.log(ours.low), math.log(ours.high)) == pytest.approx(theirs.confidence_interval())


def test_a_sure_gain_below_the_minimum_is_no_win_and_one_round_decides_nothing():
    assert standing(paired_interval([-0.020, -0.021, -0.019], 1, anytime=False), 0.05) == "loses"
    assert standing(paired_interval([-2.0], 1, anytime=False), 0.05) == "open"
