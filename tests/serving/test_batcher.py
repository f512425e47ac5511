import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import harness
from harness import BadInput, Batcher, HarnessError, NotServed, Policy
from harness.measuring.trials.reference import Reference
from harness.measuring.workers import pool
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling import watchdog
from harness.scheduling.cost import PositionCost
from harness.scheduling.loading import load_policy as live_policy
from harness.scheduling.policies.packing import Adaptive
from harness.serving.calls import LiveCall
from harness.system.processes import Child
from tests.conftest import ROOT

TEXTS = ["", "a [PAD] b", *(f"pump {n} " + "leaks " * (3 * n) for n in range(14))]
HELD = "wait " * 17
TRAP = "trap " * 19


class Holding(Policy):
    """Holds back one text for a minute, so that a test need not race the worker."""

    max_wait_ms = 0

    def decide(self, waiting, now_ns):
        if waiting.oldest().characters == len(HELD):
            return now_ns + 60 * 10**9
        return super().decide(waiting, now_ns)


@pytest.fixture(scope="module")
def check():
    manifest = load_manifest("minilm")
    tokenizer, reference = Tokenizer(manifest), Reference(open_engine(Model(manifest), 1))

    def check(texts, vectors):
        expected = [reference.vector(each.ids.tobytes()) for each in tokenizer.encode(texts)]
        assert vectors.dtype == np.float32 and vectors.shape == (len(texts), 384)
        assert np.abs(vectors - expected).max() <= manifest.tolerance

    return check


@pytest.fixture(scope="module")
def adaptive():
    with Batcher("adaptive", workers=2) as batcher:
        yield batcher


@pytest.fixture(scope="module")
def holding():
    with Batcher(Holding(), max_queue=3, drain_ms=0) as batcher:
        yield batcher


def until(condition):
    limit = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.002)


def reason_of(call, *args, **options):
    with pytest.raises(NotServed) as caught:
        call(*args, **options)
    return caught.value.reason


def worker_pid(batcher):
    [worker] = batcher._live._workers._workers.values()
    return worker.child.pid


def test_callers_on_several_threads_and_loops_get_their_own_vectors(adaptive, check):
    async def many(texts):
        return np.concatenate(await asyncio.gather(*(adaptive.embed([text]) for text in texts)))

    def caller(n):
        texts = TEXTS[n:] + TEXTS[:n]
        return texts, asyncio.run(many(texts)) if n % 2 else adaptive.embed_blocking(iter(texts))

    with ThreadPoolExecutor(4) as threads:
        for texts, vectors in threads.map(caller, range(4)):
            check(texts, vectors)
    stats = adaptive.stats()
    assert stats.batches < stats.outcomes["completed"] and stats.padding_share == 0


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(TEXTS[:8]), min_size=1, max_size=3),
            st.sampled_from([None, None, 0, 5]),
            st.sampled_from([None, None, 0, 0.004]),
        ),
        max_size=8,
    )
)
def test_each_text_gets_one_outcome_and_nothing_is_kept(adaptive, check, calls):
    async def call(texts, deadline_ms, patience_s):
        try:
            async with asyncio.timeout(patience_s):
                return texts, await adaptive.embed(texts, deadline_ms=deadline_ms)
        except TimeoutError:
            assert patience_s is not None
        except NotServed as error:
            assert error.reason == "expired" and deadline_ms is not None

    async def together():
        return await asyncio.gather(*(call(*each) for each in calls))

    total = sum(adaptive.stats().outcomes.values()) + sum(len(texts) for texts, _, _ in calls)
    for served in filter(None, asyncio.run(together())):
        check(*served)
    until(lambda: not adaptive._live._unanswered)
    assert sum(adaptive.stats().outcomes.values()) == total
    assert not adaptive._live._places


def test_no_call_outlives_its_answer(adaptive):
    for _ in range(30):
        adaptive.embed_blocking(["a"], deadline_ms=10**6)
    gc.collect()
    assert sum(type(each) is LiveCall for each in gc.get_objects()) <= 1
    assert not adaptive._live._loop.scheduler._deadlines


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("word " * 300, "overlong"),
        ("word " * 3000, "overlong"),
        ("\ud800", "not_text"),
        (7, "not_text"),
    ],
    ids=["overlong", "tokenised aside", "surrogate", "number"],
)
def test_a_bad_text_fails_its_own_call_and_no_other(adaptive, check, bad, reason):
    async def together():
        calls = (TEXTS[:3], ["fine", bad], TEXTS[3:6])
        return await asyncio.gather(*map(adaptive.embed, calls), return_exceptions=True)

    first, error, last = asyncio.run(together())
    check(TEXTS[:6], np.concatenate([first, last]))
    assert isinstance(error, BadInput) and (error.reason, error.index) == (reason, 1)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_judged_by_a_part_of_it_with_the_same_result(side):
    rejecting = replace(load_manifest("minilm"), truncation_side=side)
    truncating = replace(rejecting, overlong="truncate")
    huge, sparse = " ".join(f"valve{n}s" for n in range(5000)), "a" + " " * 50_000 + "b"

    def rows(manifest, *texts):
        (call := LiveCall([*texts], {}, open_engine(Model(manifest), 1), None)).tokenise()
        return call.rows

    whole = Tokenizer(truncating).encode([huge, sparse])
    assert rows(truncating, huge, sparse) == [each.ids.tobytes() for each in whole]
    with pytest.raises(BadInput, match="not text"):
        rows(truncating, huge + "\ud800" + huge)
    with pytest.raises(BadInput, match=r"it has over [\d,]+ tokens"):
        rows(rejecting, huge)


def test_no_texts_give_no_rows_and_what_is_no_list_of_texts_is_refused(adaptive):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"text": ["a", "b"]})
    assert len(adaptive.embed_blocking([])) == 0
    assert len(adaptive.embed_blocking(table["text"])) == 2
    for wrong in ("a text", {"id": "a text"}, table):
        for embed in (adaptive.embed_blocking, harness.embed):
            with pytest.raises(TypeError, match=r"embed\(\[text\]\)"):
                embed(wrong)


@pytest.mark.parametrize("dimensions", [0, 385, -1, True, 64.0, "64"])
def test_dimensions_are_checked_before_any_inference(adaptive, dimensions):
    batches = adaptive.stats().batches
    with pytest.raises(BadInput, match="1 to 384"):
        adaptive.embed_blocking(["a"], dimensions=dimensions)
    assert adaptive.stats().batches == batches


def test_an_unknown_keyword_is_refused(adaptive):
    with pytest.raises(TypeError, match="Did you mean normalize"):
        adaptive.embed_blocking(["a"], normalise=False)


def test_a_full_queue_refuses_until_cancelled_awaits_make_room(holding, check):
    async def scenario():
        cancelled = holding.stats().outcomes["cancelled"]
        waiting = asyncio.create_task(holding.embed([HELD] * 3))
        await asyncio.to_thread(until, lambda: holding.stats().queue_depth == 3)
        assert holding.stats().oldest_waiting_ms > 0
        assert reason_of(holding.embed_blocking, ["a"]) == "queue_full"
        waiting.cancel()
        await asyncio.to_thread(until, lambda: holding.stats().queue_depth == 0)
        assert holding.stats().outcomes["cancelled"] == cancelled + 3
        check(TEXTS[:5], await holding.embed(TEXTS[:5]))

    asyncio.run(scenario())


def test_the_tokenizers_backlog_is_bounded_too(holding, monkeypatch):
    monkeypatch.setattr("harness.serving.batcher.BACKLOG_CHARACTERS", 5000)

    async def together():
        calls = [holding.embed(["word " * 2000]) for _ in range(2)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [error.reason for error in asyncio.run(together())] == ["overlong", "queue_full"]


def test_a_call_expires_at_its_deadline(holding):
    assert reason_of(holding.embed_blocking, [HELD, "a"], deadline_ms=20) == "expired"
    assert holding.stats().queue_depth == 0


def test_a_dead_worker_fails_its_batch_and_is_replaced(holding, check):
    pid = worker_pid(holding)
    os.kill(pid, signal.SIGSTOP)
    batches = holding.stats().batches
    with ThreadPoolExecutor() as threads:
        lost = threads.submit(holding.embed_blocking, ["a"])
        until(lambda: holding.stats().batches > batches)
        queued = threads.submit(holding.embed_blocking, TEXTS[:2])
        os.kill(pid, signal.SIGKILL)
        assert reason_of(lost.result) == "worker_died"
        check(TEXTS[:2], queued.result())
    assert holding.stats().restarts == 1


def test_a_pool_that_cannot_restart_fails_every_caller(monkeypatch):
    with Batcher("single", batch_timeout_ms=50) as batcher:
        monkeypatch.setattr(pool, "Child", lambda _module, env: Child("harness.system.errors"))
        os.kill(worker_pid(batcher), signal.SIGSTOP)
        assert reason_of(batcher.embed_blocking, ["a"]) == "worker_stalled"
        with pytest.raises(NotServed, match="while loading the model"):
            batcher.embed_blocking(["a"])
        assert reason_of(batcher.embed_blocking, ["a"]) == "broken"


@pytest.mark.parametrize(("fault", "cause"), [("raise", "ZeroDivision"), ("hang", "no answer in")])
def test_a_faulty_policy_fails_every_caller_and_is_named(monkeypatch, fault, cause):
    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.3)
    release = threading.Event()

    class Faulty(Holding):
        def lane(self, request):
            if request.characters == len(TRAP):
                return release.wait() if fault == "hang" else 1 / 0
            return None

    with Batcher(Faulty()) as batcher, ThreadPoolExecutor() as threads:
        pid = worker_pid(batcher)
        bystander = threads.submit(batcher.embed_blocking, [HELD])
        until(lambda: batcher.stats().queue_depth == 1)
        with pytest.raises(NotServed, match=f"policy Faulty: .*{cause}"):
            batcher.embed_blocking([TRAP])
        assert reason_of(bystander.result) == "broken"
        with pytest.raises(HarnessError, match=cause):
            asyncio.run(batcher.wait_closed())
    release.set()
    assert not psutil.pid_exists(pid)


def test_closing_finishes_open_calls_but_only_for_the_drain_time(check):
    async def scenario():
        async with Batcher(Holding(max_batch=1), drain_ms=1500) as batcher:
            pid = worker_pid(batcher)
            calls = [asyncio.create_task(batcher.embed(texts)) for texts in (TEXTS[:4], [HELD])]
            await asyncio.sleep(0)
        check(TEXTS[:4], await calls[0])
        assert reason_of(batcher.embed_blocking, ["a"]) == "closed"
        with pytest.raises(NotServed, match="closed"):
            await calls[1]
        assert batcher.stats().outcomes["unfinished"] == 1 and not psutil.pid_exists(pid)

    asyncio.run(scenario())


def test_the_first_call_starts_it_and_dropping_it_stops_it(check):
    batcher = Batcher("buckets:max_wait_ms=0")
    check(TEXTS[:4], batcher.embed_blocking(TEXTS[:4]))
    assert batcher.stats().padding_share > 0
    pid = worker_pid(batcher)
    del batcher
    until(lambda: not psutil.pid_exists(pid))


def test_a_worker_dies_with_its_program_even_if_that_has_forked(miniature):
    code = f"""
import os, sys, harness
batcher = harness.Batcher("single", {str(miniature)!r})
batcher.start()
if os.fork():
    print(*batcher._live._workers.warm_pids, flush=True)
sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as program:
        worker = psutil.Process(int(program.stdout.readline()))
        program.kill()
        with suppress(psutil.NoSuchProcess):
            until(lambda: worker.status() == psutil.STATUS_ZOMBIE)


def test_a_policy_that_fails_its_rehearsal_never_starts():
    class Idle(Policy):
        def decide(self, waiting, now_ns):
            return None

    with pytest.raises(HarnessError, match=r"policy Idle: .*for ever"):
        Batcher(Idle()).start()


@pytest.mark.parametrize(
    "settings",
    [{"workers": 0}, {"max_queue": 1.5}, {"deadline_ms": float("nan")}, {"policy": Policy}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(HarnessError, match=next(iter(settings))):
        Batcher(**settings)


def test_a_policy_gets_the_machines_cost_unless_it_has_its_own():
    machine, own = PositionCost(1, 1), PositionCost(2, 2)
    assert live_policy("adaptive", machine).cost is machine
    assert live_policy(Adaptive(patience=1), machine) == Adaptive(patience=1, cost=machine)
    assert live_policy(Adaptive(cost=own), machine).cost is own


def test_errors_cross_process_boundaries():
    for error in (BadInput("input 3 is too long", "overlong", 3), NotServed("queue_full")):
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == (str(error), vars(error))


def test_importing_the_package_loads_no_driver():
    code = "import sys, harness; sys.exit(bool({'numpy', 'harness.measuring'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_example_answers_each_question_and_refuses_the_overlong_one():
    out = subprocess.check_output([sys.executable, ROOT / "examples" / "batcher.py"], text=True)
    assert "Where is the pump? The pump stands" in out and "When can we eat? Lunch" in out
    assert "Refused: input 0 is too long" in out
