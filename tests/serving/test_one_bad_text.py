"""A text on which the engine raises fails its own call, and no other."""

import asyncio
import random
from collections import Counter

import numpy as np
import pytest

import harness
from harness import Policy
from harness.scheduling.loading import load_policy
from harness.scheduling.request import WORKER_RAISED, Outcome, Request
from harness.scheduling.scheduler import Scheduler
from tests.model.engines import functions


def picky(seen):
    def encode(texts):
        seen.append(texts)
        return functions.misbehaves(texts)

    return encode


class Together(Policy):
    """It waits for eight texts."""

    max_wait_ms = 60_000


@pytest.mark.parametrize("culprits", [{3}, {0, 7}, set(range(8))])
def test_only_the_culprits_fail_and_no_text_runs_more_than_twice(culprits):
    texts = [f"{'raise' if n in culprits else 'fine'} {n}" for n in range(8)]

    async def call():
        async with harness.Batcher(Together(), "none", engine=picky(seen)) as batcher:
            seen.clear()
            calls = [batcher.embed([text]) for text in texts]
            return await asyncio.gather(*calls, return_exceptions=True), batcher.stats()

    seen = []
    answers, stats = asyncio.run(call())
    for n, answer in enumerate(answers):
        if n in culprits:
            assert (answer.reason, answer.index) == ("worker_raised", 0)
        else:
            assert np.array_equal(answer, functions.encode([texts[n]]))
    assert seen == [texts, *([text] for text in texts)]
    assert stats.outcomes["failed"] == len(culprits) and stats.queue_depth == 0


def test_the_error_names_the_text_and_the_rest_of_its_call_is_not_run_again():
    texts, seen = ["a", "b", "raise", *"defgh"], []
    with (
        harness.Batcher(Together(), "none", engine=picky(seen)) as batcher,
        pytest.raises(harness.NotServed, match="input 2 fails by itself: engine") as caught,
    ):
        batcher.embed_blocking(texts)
    assert caught.value.index == 2 and seen[-4:] == [texts, ["a"], ["b"], ["raise"]]


@pytest.mark.parametrize("spec", ["continuous", "longest:max_wait_ms=0", "infinity"])
@pytest.mark.parametrize("seed", range(10))
def test_under_any_policy_with_pauses_and_cancellations_only_culprits_fail(spec, seed):
    rng, ended, runs, running = random.Random(seed), {}, Counter(), {}
    requests = [Request(str(n), rng.choice([3, 4, 5, 8, 40, 200]), 0, index=n) for n in range(60)]
    culprits = {each.id for each in rng.sample(requests, rng.choice([1, 10, 60]))}

    def on_end(request, outcome, _reason, _now_ns):
        assert request.id not in ended
        ended[request.id] = outcome

    scheduler = Scheduler(load_policy(spec), on_end, max_length=256, layers=6, rerun_alone=True)
    for now_ns in range(1000):
        scheduler.arrive(requests[6 * now_ns : 6 * now_ns + 6], now_ns)
        if now_ns < 10:
            scheduler.cancel(rng.choice(requests).id, now_ns)
        for job in scheduler.dispatch(now_ns, [n for n in (0, 1) if n not in running]):
            runs.update([] if job.layers_done else [each.id for each in job.requests])
            running[job.worker] = job
        for worker in scheduler.pauses(now_ns):
            scheduler.finish(running.pop(worker), now_ns, paused_at=1)
        if running:
            job = running.pop(rng.choice(list(running)))
            raised = any(each.id in culprits for each in job.requests)
            scheduler.finish(job, now_ns, WORKER_RAISED if raised else None)
    assert len(ended) == 60 and max(runs.values()) <= 2 and scheduler.queue_depth == 0
    for name, outcome in ended.items():
        due = Outcome.FAILED if name in culprits else Outcome.COMPLETED
        assert outcome in (due, Outcome.CANCELLED)


def test_embed_names_the_text_at_fault():
    with pytest.raises(harness.HarnessError, match=r"^texts\[2\]: engine .* raised ValueError"):
        harness.embed(["a b", "b", "raise", "d"], manifest="none", engine=picky([]))


def test_embed_goes_on_if_only_the_batch_was_at_fault():
    def three_at_most(texts):
        return functions.encode(texts) if len(texts) <= 3 else 1 / 0

    found = harness.embed([*"abcdefg"], manifest="none", engine=three_at_most)
    assert np.array_equal(found, functions.encode([*"abcdefg"]))


@pytest.mark.slow
def test_verify_passes_our_own_batcher_around_an_engine_that_raises():
    refused = []

    def encode(texts):
        if not all(text.strip() for text in texts):
            refused.append(len(texts))
            raise ValueError("a blank text")
        return functions.encode(texts)

    with harness.Batcher("longest:max_wait_ms=5", "none", engine=encode) as batcher:
        result = harness.verify(function=batcher.embed)
    assert not result.failed, result
    assert max(refused) > 1
