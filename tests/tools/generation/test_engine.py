import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.tools.generation.engine import Decoder, serve, simulate
from harness.tools.generation.records import ServerSettings
from harness.tools.generation.traffic import NEVER_NS, Clients, Offer, Prompt, can_fit, to_ns

MS = 1_000_000


def run(server, jobs):
    clients = Clients(jobs, server.settings)
    return list(serve(server, clients)), clients


@st.composite
def cases(draw, policies=("static", "continuous")):
    # Whole milliseconds, so that arrivals, deadlines and the ends of steps often coincide.
    rng = random.Random(draw(st.integers(0, 2**32)))
    times = sorted(rng.randrange(rng.choice([1, 60, 400])) for _ in range(rng.randint(1, 25)))
    jobs = [Prompt(t * MS, rng.choice([0, rng.randrange(30)]), rng.randint(1, 15)) for t in times]
    timeout = rng.choice([None, rng.randint(1, 150)])
    slots = rng.randint(1, 6)
    chosen = ServerSettings(
        step_ms=rng.randint(1, 3),
        sequence_ms=rng.randint(0, 2),
        prompt_token_ms=rng.choice([0, 0.5]),
        window_ms=rng.choice([0, 5, 40]),
        max_num_batched_tokens=rng.choice([None, rng.randint(1, 4), rng.randint(5, 30)]),
        enable_chunked_prefill=rng.random() < 0.5,
        long_above=7,
        timeout_ms=timeout,
        retries=rng.randint(0, 3) if timeout else 0,
        backoff_ms=rng.choice([0, 7]),
        abort_on_timeout=bool(timeout) and rng.random() < 0.5,
    )
    return Decoder(rng.choice(policies), slots, slots > 1 and rng.random() < 0.3, chosen), jobs


many = settings(max_examples=400)


@many
@given(cases())
def test_no_token_comes_before_its_request(case):
    _, clients = run(*case)
    for each in clients.attempts:
        assert each.sent_ns >= each.job.arrival_ns
        if each.slot >= 0:
            assert each.sent_ns <= each.start_ns < each.last_token_ns <= each.end_ns
        if each.tokens:
            assert each.start_ns < each.first_token_ns <= each.last_token_ns


@many
@given(cases())
def test_no_step_exceeds_the_slots_the_pools_or_the_budget(case):
    server, _ = case
    stretches, clients = run(*case)
    free_ns = 0
    for stretch in stretches:
        assert stretch.start_ns >= free_ns and stretch.steps >= 1
        free_ns = stretch.end_ns
        seated = [
            each
            for each in clients.attempts
            if each.slot >= 0 and each.start_ns <= stretch.start_ns < each.end_ns
        ]
        slots = {each.slot for each in seated}
        assert len(slots) == len(seated) == stretch.sequences
        assert slots <= set(range(server.max_batch))
        decoding = sum(0 < each.first_token_ns <= stretch.start_ns for each in seated)
        assert decoding + stretch.prompt_tokens <= server.budget
        assert stretch.output_tokens <= server.budget
        pools = Counter(server.pool(each.job.output_tokens) for each in seated)
        if server.policy == "static":
            assert len(pools) == 1
        else:
            assert all(pools[pool] <= most for pool, most in enumerate(server.pool_slots))


@many
@given(cases())
def test_each_token_is_delivered_once(case):
    server, jobs = case
    stretches, clients = run(*case)
    step_ends = [s.start_ns + (i + 1) * s.step_ns for s in stretches for i in range(s.steps)]
    for request, job in enumerate(jobs):
        tries = [each for each in clients.attempts if each.request == request]
        whole_and_in_time = [
            each
            for each in tries
            if each.tokens == job.output_tokens and each.end_ns <= each.deadline_ns
        ]
        if not can_fit(job, server.settings):
            assert not tries and request not in clients.answers
        elif whole_and_in_time:
            assert whole_and_in_time == [clients.answers[request]] == tries[-1:]
        else:
            assert server.settings.timeout_ms is not None
            assert len(tries) == server.settings.retries + 1 and request not in clients.answers
    outcomes = simulate(server, Offer(jobs))[0].outcomes
    sent = {each.request for each in clients.attempts}
    assert outcomes["rejected"] == len(jobs) - len(sent)
    assert outcomes["expired"] == len(sent - clients.answers.keys())
    for each in clients.attempts:
        if each.tokens:
            steps = sum(each.first_token_ns <= end <= each.last_token_ns for end in step_ends)
            assert steps == each.tokens <= each.job.output_tokens
    if not server.settings.abort_on_timeout:
        read = sum(stretch.steps * stretch.prompt_tokens for stretch in stretches)
        assert read == sum(each.job.prompt_tokens for each in clients.attempts)


def step_by_step(server, jobs):
    """Continuous batching the slow, plain way."""
    cost, clients = server.settings, Clients(jobs, server.settings)
    now, waiting, running, unread = 0, [], [], {}
    while True:
        waiting += clients.sent_by(now)
        waiting = [each for each in waiting if not clients.aborted(each, now)]
        running = [each for each in running if not clients.aborted(each, now)]
        room = server.budget - sum(each.tokens > 0 for each in running)
        prompt = 0
        for each in [each for each in running if not each.tokens] + waiting:
            if each not in running:
                pool = server.pool(each.job.output_tokens)
                taken = sum(server.pool(other.job.output_tokens) == pool for other in running)
                if taken == server.pool_slots[pool]:
                    continue
                if room < max(1, 0 if cost.enable_chunked_prefill else each.job.prompt_tokens):
                    break
                waiting.remove(each)
                running.append(each)
                unread[each.number] = each.job.prompt_tokens
            chunk = min(room, unread[each.number])
            unread[each.number] -= chunk
            room, prompt = room - max(1, chunk), prompt + chunk
        if not running:
            if (now := clients.next_ns()) == NEVER_NS:
                return clients
            continue
        now += to_ns(cost.step_ms + cost.sequence_ms * len(running) + cost.prompt_token_ms * prompt)
        for each in running:
            each.end_ns = now
            if not unread[each.number]:
                each.tokens += 1
                each.first_token_ns = each.first_token_ns or now
            if each.tokens == each.job.output_tokens:
                clients.answer(each)
        running = [each for each in running if each.tokens < each.job.output_tokens]


@many
@given(cases(policies=["continuous"]))
def test_taking_steps_in_stretches_changes_nothing(case):
    def history(clients):
        return [(a.sent_ns, a.first_token_ns, a.end_ns, a.tokens) for a in clients.attempts]

    assert history(run(*case)[1]) == history(step_by_step(*case))


@pytest.mark.parametrize(
    ("slots", "as_published", "start_ms"), [(8, False, 150), (2, False, 100), (8, True, 0)]
)
def test_a_static_batch_starts_when_full_or_at_the_end_of_its_window(slots, as_published, start_ms):
    server = Decoder("static", slots, settings=ServerSettings(as_published=as_published))
    _, clients = run(server, [Prompt(0, 0, 3), Prompt(100 * MS, 0, 1), Prompt(151 * MS, 0, 1)])
    a, b, c = clients.attempts
    assert a.start_ns == b.start_ns == start_ms * MS
    assert a.end_ns == b.end_ns == to_ns(start_ms + 3 * 17.4)
    assert c.start_ns >= a.end_ns


def test_a_prompt_is_read_in_the_room_that_decoding_leaves():
    cost = ServerSettings(step_ms=1, sequence_ms=0, max_num_batched_tokens=5)
    stretches, clients = run(
        Decoder("continuous", 2, settings=cost), [Prompt(0, 0, 9), Prompt(0, 10, 1)]
    )
    assert [s.prompt_tokens for s in stretches for _ in range(s.steps)][:4] == [4, 4, 2, 0]
    assert [each.first_token_ns for each in clients.attempts] == [MS, 3 * MS]


def test_the_pause_before_a_retry_doubles():
    cost = ServerSettings(timeout_ms=10, retries=3, backoff_ms=100)
    _, clients = run(Decoder("continuous", 1, settings=cost), [Prompt(0, 0, 1)])
    assert [each.sent_ns // MS for each in clients.attempts] == [0, 110, 320, 730]


@pytest.mark.parametrize("policy", ["static", "continuous"])
def test_work_does_not_grow_with_the_number_of_tokens(policy):
    server = Decoder(policy, 10**9, settings=ServerSettings(max_num_batched_tokens=1))
    stretches, _ = run(server, [Prompt(0, 10**8, 10**8)])
    assert len(stretches) == 3
    assert sum(stretch.steps for stretch in stretches) == 2 * 10**8 - 1
