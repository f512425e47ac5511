"""Replays, live callers and `embed` share one loop, and so batch alike."""

import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import Batcher, Layout, Policy, Request
from harness.measuring.trials.contender import ContenderResolver
from harness.model.model import load_manifest
from harness.scheduling import replay, watchdog
from harness.scheduling.loading import load_policy
from harness.scheduling.replay import Timetable
from harness.scheduling.request import length_band
from harness.scheduling.specs import BUILT_IN
from harness.scheduling.trial import Conditions
from harness.scheduling.virtual import VirtualWorkers, exact_timing
from harness.serving.calls import LiveCall
from harness.serving.driver import Live, worker_setup
from harness.serving.embedding.texts import Entry, Offline, RecentTexts, Tally
from harness.system.errors import PolicyError
from tests.support import COST, MS, cost_model, members, play

MANIFEST = load_manifest("minilm")
LINEUP = ContenderResolver(MANIFEST, find_cost=lambda engine: None)


class ControlledClock(VirtualWorkers):
    """Workers for the live driver, which also play its callers, each at its own time."""

    warm_pids, dimensions, faults = (), None, dict[str, str]()

    def __init__(self, conditions, events):
        super().__init__(conditions, exact_timing(COST))
        self.events, self.time_ns, self.batches = list(events), 0, []
        self.ready = threading.Event()

    def now_ns(self):
        return self.time_ns

    def wake(self):
        pass

    close = wake

    def start(self, job, now_ns, fault):
        if not job.layers_done:
            self.batches.append(([r.index for r in job.requests], job.layout.kind, now_ns))
        return super().start(job, now_ns, fault)

    def wait(self, until_ns):
        self.ready.wait()
        times = [
            time_ns
            for time_ns in (until_ns, *[e[0] for e in self.events[:1]])
            if time_ns is not None
        ]
        self.time_ns, ended = super().wait(min(times))
        while self.events and self.events[0][0] <= self.time_ns:
            self.events.pop(0)[1]()
        for done in ended:
            done.vectors = [] if done.paused_at else [b"" for _ in done.job.requests]
        return self.time_ns, ended


class Watched(Live):
    def ended(self, request, outcome, reason, now_ns):
        self.fates[request.index] = (outcome, reason, now_ns)
        super().ended(request, outcome, reason, now_ns)


def as_script(calls):
    requests, cancellations = [], []
    for at, lengths, deadline, cancel in calls:
        call, expires_ns = str(len(requests)), deadline and (at + deadline) * MS
        for length in lengths:
            n = len(requests)
            requests.append(
                Request(
                    str(n), length, at * MS, length_band(length), expires_ns, 5 * length, n, call
                )
            )
            cancellations += [((at + cancel) * MS, str(n))] if cancel else []
    return Timetable(requests, 256, {}, sorted(cancellations), layers=6)


def serve(name, calls, conditions):
    events = []
    for at, lengths, deadline, cancel in calls:
        texts, rows = ["word " * n for n in lengths], [bytes(4 * n) for n in lengths]
        call = LiveCall(
            texts, {}, LINEUP.engine(), deadline and (at + deadline) * MS, lengths, rows
        )
        events.append((at * MS, lambda call=call: live.submit(call, lambda _ending: None)))
        if cancel:
            events.append(((at + cancel) * MS, lambda call=call: live.withdraw(call)))
    events.append((calls[-1][0] * MS, lambda: live.drain(conditions.drain_ms)))
    clock = ControlledClock(conditions, sorted(events, key=lambda event: event[0]))
    live = Watched(LINEUP.contender(name), conditions, lambda _row: clock, 6)
    live.fates = {}
    clock.ready.set()
    live.stopped.result(30)
    return clock.batches, [live.fates[index] for index in sorted(live.fates)]


sometimes = st.none() | st.integers(1, 60)
calls = st.lists(
    st.tuples(
        st.integers(0, 150),
        st.lists(st.integers(2, 256), min_size=1, max_size=12),
        sometimes,
        sometimes,
    ),
    min_size=1,
    max_size=15,
).map(lambda calls: sorted(calls, key=lambda call: call[0]))
conditions = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 3),
        "max_queue": st.none() | st.integers(1, 20),
        "drain_ms": st.sampled_from([40, 30_000]),
    }
)


@settings(max_examples=30)
@given(calls=calls, conditions=conditions)
def test_live_callers_get_the_batches_and_outcomes_of_a_replay(calls, conditions):
    for name in [*BUILT_IN, "tei:max_concurrent_requests=9"]:
        setting = Conditions(**conditions)
        replayed = load_policy(name), name, setting, VirtualWorkers(setting, exact_timing(COST))
        trial = replay.play(as_script(calls), *replayed, corrects_cost=True)  # As `run` does.
        batches, fates = serve(name, calls, setting)
        assert batches == [(b.members, b.layout, b.dispatch_ns) for b in trial.batches], name
        assert fates == list(zip(trial.outcome, trial.reason, trial.end_ns, strict=True)), name


def test_a_replay_admits_a_call_whole_or_not_at_all():
    script = as_script([(0, [10] * 5, None, None), (1, [10] * 2, None, None)])
    assert play("single", script, max_queue=3).outcome == ["completed"] * 5 + ["rejected"] * 2


def test_a_full_token_budget_does_not_wait():
    for spec in ("packed:max_wait_ms=50", "token-budget:max_wait_ms=50,max_tokens=512"):
        assert play(spec, [(0, 256), (1, 256)]).dispatch_ns[0] == 1 * MS
        assert play(spec, [(0, 256), (1, 10)][:1]).dispatch_ns[0] == 50 * MS


class Stuck(Policy):
    def decide(self, waiting, now_ns):
        while True:
            time.sleep(0.01)


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_embed_stops_a_stuck_policy_and_names_its_line(monkeypatch, in_a_thread):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.05)
    with (
        ThreadPoolExecutor() as pool,
        pytest.raises(PolicyError, match=r"no answer.*test_one_loop"),
    ):
        call = (
            (lambda *a, **k: pool.submit(*a, **k).result())
            if in_a_thread
            else lambda f, *a, **k: f(*a, **k)
        )
        call(harness.embed, ["a"], policy=Stuck())


def test_embed_counts_no_padding_where_the_manifest_packs():
    offline, entries = Offline("minilm-int8-stable", 1, "fixed"), [Entry("", "a"), Entry("", "a b")]
    [(_, _, tally)] = offline.embed(entries, Tally(), RecentTexts())
    assert tally.occupied_positions == tally.used_positions == 7


def test_embed_and_the_batcher_use_the_stored_cost_model_and_the_batcher_says_so(
    monkeypatch, tmp_path
):
    from harness.tools.predict.calibrate import write_cost_model

    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path))
    assert "the default cost model" in Batcher().cost_model
    write_cost_model(model := cost_model(), model.key.path)
    assert f"calibrated on {model.created}" in Batcher().cost_model
    assert "uses no cost model" in Batcher("single").cost_model
    offline = Offline(MANIFEST, 1, "token-budget")
    assert offline._contender.policy.cost == model


def test_a_policy_that_packs_only_under_a_backlog_has_both_graphs_from_the_start():
    class Lazy(Policy):
        max_batch = 64

        def layout(self, requests):
            return Layout.packed() if len(requests) > 40 else Layout.longest()

    def layouts(policy):
        setup = worker_setup(ContenderResolver(MANIFEST).contender("mine", policy), Conditions())
        return {layout.kind for _, layout in setup.warmups}

    assert (layouts(Lazy()), layouts(load_policy("packed"))) == ({"own", "packed"}, {"packed"})


def test_state_starts_afresh_with_each_trial_and_the_example_shares_fairly():
    from tests.conftest import ROOT

    policy = load_policy(f"{ROOT}/examples/fair_share.py:FairShare:max_batch=1")
    arrivals = [(0, 200)] * 3 + [(0, 20)] * 30
    order = [batch[0] for batch in members(play(policy, arrivals))]
    assert [order.index(n) for n in range(3)] == [0, 11, 22]
    assert members(play(policy, arrivals)) == [[n] for n in order]
    assert "state" not in vars(policy)
