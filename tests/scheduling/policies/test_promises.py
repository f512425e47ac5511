"""What each built-in policy promises, for lengths from 1 to 32,768 and calls of any size."""

from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import harness
from harness.scheduling.loading import load_policy
from harness.scheduling.specs import BUILT_IN
from tests.support import COST, MS

LONGEST = 32_768
lengths = st.floats(0, 15).map(lambda octaves: round(2**octaves))
call = st.tuples(st.floats(0, 3000), st.sampled_from([1, 1, 1, 2, 9, 33, 150]), lengths)
traffic = st.lists(call, min_size=1, max_size=8)


def play(spec, calls):
    rows = [
        {"arrival_ms": at, "tokens": tokens, "call": number, "id": f"{number}.{n}"}
        for number, (at, texts, tokens) in sorted(enumerate(calls), key=lambda each: each[1][0])
        for n in range(texts)
    ]
    return harness.play(spec, rows, cost=COST)


def alone_ms(tokens):
    return COST.packed_ns([tokens]) / MS


def keeps_its_shape(name, policy, batch):
    own = [request.length for request in batch.requests]
    padded, lone = max(own) * len(own), len(own) == 1
    match name:
        case "single":
            return lone and batch.layout == "own"
        case "fixed":
            return batch.width >= max(*own, 256)
        case "buckets":
            return len({policy.lane(request) for request in batch.requests}) == 1
        case "token-budget":
            return lone or padded <= policy.max_tokens
        case "tei":
            return lone or padded <= policy.max_batch_tokens
        case "triton":
            return len(set(own)) == 1
        case "packed" | "adaptive" | "continuous" | "deadline":
            return batch.layout == "packed" and (lone or sum(own) <= 512)
    return batch.width == max(own)


@pytest.mark.parametrize("name", BUILT_IN)
@settings(max_examples=20)
@given(traffic)
def test_each_request_runs_once_in_a_batch_of_the_promised_shape(name, calls):
    played, policy = play(name, calls), load_policy(name)
    ran = Counter(request.id for batch in played.batches for request in batch.requests)
    assert ran == {id_: 1 for id_, outcome in played.outcomes.items() if outcome == "completed"}
    refused = {id_.split(".")[0] for id_ in played.outcomes.keys() - ran.keys()}
    assert refused == {str(n) for n, each in enumerate(calls) if name == "tei" and each[1] > 32}
    for batch in played.batches:
        assert len(batch.requests) <= policy.max_batch
        assert keeps_its_shape(name, policy, batch)


@pytest.mark.parametrize("name", BUILT_IN)
@settings(max_examples=20)
@given(traffic)
def test_the_worker_is_never_idle_while_a_request_is_past_its_wait(name, calls):
    played, free_ms = play(name, calls), 0
    for place, batch in enumerate(played.batches):
        first_ns = min(r.arrival_ns for later in played.batches[place:] for r in later.requests)
        assert batch.start_ms <= max(free_ms, first_ns / MS + load_policy(name).max_wait_ms) + 1e-5
        free_ms = max(free_ms, batch.end_ms)


@pytest.mark.parametrize("name", ["single", "fixed", "longest", "packed", "triton", "ray-serve"])
@settings(max_examples=20)
@given(traffic)
def test_arrival_order_is_kept(name, calls):
    order = [request.index for batch in play(name, calls).batches for request in batch.requests]
    assert order == sorted(order)


@given(st.integers(300, LONGEST), st.integers(1, 40), st.floats(0.01, 0.5), st.integers(1, 48))
@example(1102, 1, 0.1, 7)
@example(8000, 1, 0.1, 7)
def test_under_continuous_a_query_waits_for_one_step_of_any_document(tokens, texts, share, query):
    played = play("continuous", [(0, texts, tokens), (share * alone_ms(tokens), 1, query)])
    assert played.latency_ms["1.0"] + share * alone_ms(tokens) < played.latency_ms["0.0"]
    step_ms = alone_ms(min(tokens, 512)) / 6
    assert played.latency_ms["1.0"] <= alone_ms(query) + step_ms + 1e-3


@given(st.lists(st.tuples(st.floats(0, 500), st.just(1), st.integers(257, LONGEST)), max_size=12))
def test_under_continuous_queries_pass_any_crowd_of_documents(documents):
    played = play("continuous", [*[(100 + 150 * n, 1, 7) for n in range(5)], *documents])
    assert max(played.latency_ms[f"{n}.0"] for n in range(5)) < 2 * alone_ms(512) / 6


@pytest.mark.parametrize("name", ["adaptive", "continuous"])
@settings(max_examples=8)
@given(lengths)
@example(261)
@example(LONGEST)
def test_a_long_text_is_overtaken_for_a_limited_time(name, tokens):
    """The queries alone would keep the worker busy for longer than the limit."""
    limit_ms = 2.5 * (load_policy(name).patience + 1) * alone_ms(max(tokens, 256))
    flood = [(n * 4.0, 1, 48) for n in range(round(1.1 * limit_ms / 4.8))]
    assert play(name, [(1, 1, tokens), *flood]).latency_ms["0.0"] < limit_ms
