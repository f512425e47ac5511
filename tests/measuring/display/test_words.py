"""The wording of findings. Other tests check the findings themselves."""

import pkgutil
import re
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from harness.measuring.display.document import document
from harness.measuring.metrics.delays import Starvation
from harness.measuring.metrics.runs import InvalidReason, describe_invalid
from harness.measuring.records.result import Verdict
from harness.measuring.verdict import advice, warnings
from harness.measuring.verdict.gates import Check
from harness.measuring.verdict.summary import summarise
from harness.scheduling.trial import Conditions, Fault
from harness.tools.compare.report import warning
from harness.tools.retrieval.report import Retrieval, RetrievalScore
from tests.measuring.verdict.test_verdict import EVEN, FASTER, TWINS, check, limits
from tests.support import ARTICLE, result


def test_every_finding_of_the_analysis_has_a_wording():
    source = "".join(path.read_text() for path in Path(*words.__path__).parent.rglob("*.py"))
    kinds = [kind for kind in Finding.__subclasses__() if ".analysis." in kind.__module__]
    assert len(kinds) > 40
    # These are worded as fields of what holds them.
    unnamed = {k.__name__ for k in kinds if not re.search(rf"\b{k.__name__}\b", source)}
    assert unnamed == {"Probe", "Crossover"}


@pytest.mark.parametrize(
    ("kinds", "table"),
    [
        (advice.Cause, "advice:_CAUSES"),
        (advice.Action, "advice:_ACTIONS"),
        (evidence.Plain, "checks:_PLAIN"),
        (ruling.Plain, "verdict:_PLAIN"),
        (warnings.Plain, "warnings:_PLAIN"),
        (InvalidReason.__annotations__["kind"], "warnings:_DOUBTS"),
    ],
)
def test_so_has_every_fact_without_a_figure(kinds, table):
    assert set(get_args(kinds)) == set(pkgutil.resolve_name(f"{words.__name__}.{table}"))


@pytest.mark.parametrize(
    ("specs", "options", "sentence"),
    [
        (
            TWINS,
            {"speeds": [EVEN, FASTER]},
            "Adopt single #2: its p95 is 41.5 ms, against 53.6 ms under single. That is 23% lower "
            "(ratio 0.77, 95% interval 0.76–0.79). It was lower in 5 of 5 rounds.",
        ),
        (TWINS, {"speeds": [[1], [0.5]]}, "for an interval. --repeats 3 should settle it."),
        (["fixed:max_batch=1", "single"], {"objective": "outcomes"}, "Keep fixed:max_batch=1: "),
        (
            ["single", "buckets"],
            {"limits": limits(short=30)},
            "Adopt buckets: its short p95 is 20.8 ms, against 45.4 ms under single.",
        ),
        (
            ["single", "buckets"],
            {"objective": "padding"},
            "Keep single: buckets does not win, as the baseline's figure is already zero. "
            "Worse than single on padding share: buckets.",
        ),
        (
            ["longest"],
            {"conditions": {"faults": (Fault("raise", 0),)}},
            "Under longest, 12.5% of requests did not complete.",
        ),
        (
            ["longest"],
            {"conditions": {"faults": (Fault("raise", 0),)}, "kind": "verify", "speeds": [[1]]},
            "Verification failed for longest: 8 requests failed or never finished, first r0.",
        ),
    ],
)
def test_a_verdict_reads_as_a_sentence(specs, options, sentence):
    assert sentence in document(summarise(result(specs, ARTICLE, **options)))["verdict"].sentence


@pytest.mark.parametrize(
    ("finding", "told"),
    [
        (warnings.UnknownClass("shrot", ["short"]), "no such class. Did you mean short"),
        (warnings.ExtraThreads("svc.py:f", 4, 1), "svc.py:f worked on 4 threads"),
        (warnings.WaitedForCpu(0.5, False), "waited for a CPU 50% of their time"),
        (warnings.Overturned(Verdict("keep", "a", "Keep a.")), "judged it otherwise: Keep a."),
        (
            warnings.InvalidTrials(
                5, 10, [InvalidReason("late_ms", 40), InvalidReason("stolen_share", 0.3)]
            ),
            "5 of 10 trials are invalid, and left out of comparisons: the driver ran late (p95 40.0"
            " ms); leave it a free CPU, or lower --load. Also, the machine was busy (its host "
            "took 30%",
        ),
    ],
)
def test_a_warning_gives_its_figures(finding, told):
    assert told in warning(finding)


def test_a_doubt_and_a_next_step_name_the_flags_to_change():
    assert "--workers 2 exceeds the 0.5" in describe_invalid(
        InvalidReason("too_few_cpus", 0.5, Conditions(workers=2))
    )
    stored = result(["single"], ARTICLE, conditions={"max_queue": 2}, limits=limits(short=999))
    told = tell(summarise(stored).next_steps[0])
    assert told.mechanism.endswith("met a full queue")
    assert told.change == "raise --max-queue, or else raise --workers"


def test_starvation_gives_the_figure_that_is_judged_beside_what_is_allowed():
    found = evidence.Unserved(Starvation("long", 1056, 40, 1000), "bursts")
    told = check_words.evidence(Check(3, "no starved class", True, found))
    assert told.endswith("out of turn for 40 ms, with 1,000 ms allowed")


def test_rounding_never_puts_a_latency_on_the_other_side_of_its_limit():
    summary = summarise(result(["single"], [(0, 20)], [[1.007]], limits=limits(short=3)))
    assert check_words.symptom(check(summary, 0, "short p95")).endswith("is 3.02 ms, limit 3 ms")


def test_recall_is_given_at_the_depth_at_which_it_fell():
    score = RetrievalScore(
        policy=0, manifest="m", changes_contract=False, recall={1: 0.7, 10: 0.9}, mrr=0.8,
        agreement=1, min_cosine=1, mean_cosine=1, refused=0, truncated=0,
    )  # fmt: skip
    stored, worse = result(TWINS, [(0, 20)]), replace(score, policy=1, recall={1: 0.6, 10: 0.9})
    stored.retrieval = Retrieval("set", 9, 9, [score, worse])
    told = check_words.evidence(check(summarise(stored), 1, "retrieval quality"))
    assert told.startswith("recall@1 60.0% against the baseline's 70.0%")
