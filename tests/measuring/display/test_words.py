"""The wording of findings. Other tests check the findings themselves."""

from typing import get_args

import pytest
from msgspec.structs import replace

from harness.measuring.metrics.runs import InvalidReason, describe_invalid
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.summary import summarise
from harness.scheduling.trial import Conditions, Fault
from harness.tools.retrieval.report import SCORES, Retrieval, RetrievalScore
from tests.measuring.verdict.test_verdict import EVEN, FASTER, TWINS, check, limits
from tests.support import ARTICLE, result


@pytest.mark.parametrize("kind", get_args(InvalidReason.__annotations__["kind"]))
def test_every_invalid_trial_has_a_cause_and_a_remedy(kind):
    cause, remedy = describe_invalid(InvalidReason(kind, 0.5, Conditions(workers=2))).split("; ")
    assert ("0.5" in cause or "50%" in cause) and remedy


@pytest.mark.parametrize(
    ("specs", "options", "sentence"),
    [
        (
            TWINS,
            {"speeds": [EVEN, FASTER]},
            "Adopt single #2. Under single #2, the p95 is 41.5 ms. Under single, the p95 is 53.6 "
            "ms. The p95 was lower under single #2 than under single in 5 of 5 rounds, by 21% to "
            "24% (95% interval).",
        ),
        (TWINS, {"speeds": [[1], [0.5]]}, "too few for an interval, so that is inconclusive."),
        (
            ["fixed:max_batch=1", "single"],
            {"objective": "outcomes"},
            "The share of requests lost does not tell single from fixed:max_batch=1.",
        ),
        (
            ["single", "buckets"],
            {"limits": limits(short=30)},
            "Adopt buckets. Under buckets, the short p95 is 20.8 ms, within the limit of 30 ms. "
            "Under single, the short p95 is 45.4 ms, over the limit of 30 ms.",
        ),
        (
            ["single", "buckets"],
            {"objective": "padding"},
            "The padding share was higher under buckets than under single in 3 of 3 rounds.",
        ),
        (
            TWINS,
            {"conditions": {"max_queue": 2}},
            "Under both single and single #2, over 5% of the requests are lost, so there is no p95",
        ),
        (
            ["longest"],
            {"objective": "peak-rss"},
            "Under longest, there is no peak RSS.",
        ),
        (
            ["longest"],
            {"conditions": {"faults": (Fault("raise", 0),)}},
            "Under longest, 12.5% of the requests are lost.",
        ),
        (
            ["longest"],
            {"conditions": {"faults": (Fault("raise", 0),)}, "kind": "verify", "speeds": [[1]]},
            "Verification failed for longest: 8 requests failed or never finished, first r0.",
        ),
    ],
)
def test_a_verdict_reads_as_whole_sentences(specs, options, sentence):
    assert sentence in verdict(summarise(result(specs, ARTICLE, **options))).sentence


def test_rounding_never_puts_a_latency_on_the_other_side_of_its_limit():
    summary = summarise(result(["single"], [(0, 20)], [[1.007]], limits=limits(short=3)))
    assert check(summary, 0, "short p95").finding.endswith("is 3.02 ms, over the limit of 3 ms")


def test_recall_is_given_at_the_depth_at_which_it_fell():
    score = RetrievalScore(
        policy=0, manifest="m", changes_contract=False, recall={1: 0.7, 10: 0.9}, mrr=0.8,
        agreement=1, min_cosine=1, mean_cosine=1, refused=0, truncated=0,
    )  # fmt: skip
    stored, worse = result(TWINS, [(0, 20)]), replace(score, policy=1, recall={1: 0.6, 10: 0.9})
    SCORES.put(stored, Retrieval("set", 9, 9, [score, worse]))
    told = check(summarise(stored), 1, "retrieval quality").finding
    assert told == "recall@1 is 60.0% against the baseline's 70.0%"
