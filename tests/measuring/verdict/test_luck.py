import random

import pytest
from msgspec.structs import replace

from harness.measuring.display.outline import page
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.summary import summarise
from harness.report.page import Place
from tests.support import ARTICLE, result


def poisson(size, gap_ms=10, seed=1):
    draw, at = random.Random(seed), 0.0
    return [
        (at := at + draw.expovariate(1 / gap_ms), 200 if draw.random() < 0.2 else 12)
        for _ in range(size)
    ]


def twins(arrivals, *speeds, **plan):
    return result(["single"] * (1 + len(speeds)), arrivals, [[s] * 2 for s in (1, *speeds)], **plan)


@pytest.mark.parametrize("objective", ["p95", "short:p95", "call_p95", "encoder-time"])
def test_the_interval_holds_the_ratio_and_narrows_with_a_longer_trace(objective):
    short, long = (
        summarise(twins(poisson(size), 0.8, objective=objective)).contenders[1].comparison
        for size in (60, 900)
    )
    wide, narrow = short.traffic_interval, long.traffic_interval
    assert wide.low < long.interval.ratio < wide.high
    assert 1 < narrow.high / narrow.low < wide.high / wide.low


def test_a_small_gain_holds_for_this_trace_alone_and_tune_does_not_act_on_it():
    summary = summarise(twins(poisson(100), 0.95))
    lead = summary.answer.lead
    assert summary.answer.decision == "adopt" and lead.may_be_luck
    needed = lead.resampled.requests_to_settle(lead.interval.ratio)
    assert 100 < needed < 5000
    told = str(page(summary).at(Place.BRIEF))
    assert "may hold for this trace alone" in verdict(summary).sentence
    assert "for this trace alone" in told and f"about {needed:,} requests would settle it" in told
    tuned = verdict(summarise(twins(poisson(100), 0.95, kind="tune")))
    assert tuned.decision == "keep" and "may hold for this trace alone" in tuned.sentence


def test_tune_takes_no_more_cpus_for_a_lead_that_may_be_luck():
    def chosen(kind):
        stored = twins(poisson(200, 25), 0.3, 0.305, kind=kind)
        first, dear, cheap = stored.plan.policies
        stored.plan = replace(stored.plan, policies=(first, replace(dear, workers=2), cheap))
        return summarise(stored).answer.chosen.label

    assert (chosen("run"), chosen("tune")) == ("single #2", "single #3")


@pytest.mark.parametrize(
    ("arrivals", "objective", "why"),
    [(poisson(80, 1), "p95", "never empties"), (ARTICLE, "max", "cannot be resampled")],
)
def test_it_says_when_there_is_no_estimate(arrivals, objective, why):
    summary = summarise(twins(arrivals, 0.5, objective=objective, kind="tune"))
    assert summary.answer.decision == "adopt" and summary.answer.lead.traffic_interval is None
    assert why in str(page(summary).at(Place.FULL))
