"""Servers behind URLs as a runner: each URL stands where a policy would.

The load is an open loop: each call leaves at its own time, whatever became of the others.
"""

import asyncio
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import cast

from harness.measuring.options import Options
from harness.measuring.records.result import Basis, Plan, PolicyInfo
from harness.measuring.trials.fresh_texts import PROBE, FreshTexts
from harness.measuring.trials.health import HealthMeter
from harness.measuring.trials.runner import Entrant
from harness.measuring.trials.vector_store import VectorStore
from harness.measuring.trials.workload import Workload
from harness.scheduling.request import NS_PER_MS, NS_PER_S, Outcome
from harness.scheduling.trial import Equality, Mismatch, Trial
from harness.system.messages import Tick
from harness.tools.blackbox import subjects
from harness.tools.blackbox.protocols import WRONG_RESULTS, Route
from harness.tools.blackbox.record import TIMEOUT, Call
from harness.tools.blackbox.server import UrlTarget, post, session
from harness.tools.blackbox.target import FIRST_TEXT, IN_FLIGHT, Ending, Reply

_NEIGHBOURS = 1000
"""A stray vector's owner is sought among so many requests on each side."""
_KEEP_ALIVE_S = 1.5
"""Below servers' usual 2 to 75, so that no call goes down a connection that is being closed."""
_TICK_S = 0.5
_BLOCK_NS = NS_PER_S // 2


@dataclass(frozen=True, slots=True)
class Post:
    """Times count from the start of the replay."""

    texts: Sequence[str]
    at_ns: int
    give_up_ns: int
    given_up: Ending = "lost"
    """How it ends if no reply is in by `give_up_ns`. The connection is then closed."""


Deliver = Callable[[int, Reply], None]
"""Takes a call's number, and its reply with the time at which it ended."""
Replay = tuple[Route, Sequence[Post], Deliver]


class ServerRunner(subjects.Subjects):
    basis: Basis = "measured"
    interleave = False

    def __init__(self, options: Options, note: Callable[[str], None]) -> None:
        """Asks each server for one vector, so that a wrong address fails before any trial."""
        super().__init__(*subjects.servers(options, note, verifying=False))
        self._fresh = FreshTexts(self.contract)

    def describe(self, specs: Sequence[str]) -> tuple[PolicyInfo, ...]:
        return tuple(subject.info for subject in self.each)

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        return 0.5 + workload.scenario.duration_ns / NS_PER_S

    def room(self, plan: Plan) -> int:
        return len(self.each) if self.interleave else 1

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        exchanges, by_label = [], {subject.info.label: subject for subject in self.each}
        for workload, policy in entries:
            subject, texts = by_label[policy.label], self.texts(workload.tokenised.trace)
            subject.target.tick = tick
            exchanges.append(_Exchange(subject, workload, texts, self._fresh))
        machine = HealthMeter(None)
        lateness = play_in_blocks([exchange.replay for exchange in exchanges], tick)
        for exchange, health in zip(exchanges, [*map(machine.health, lateness)], strict=True):
            exchange.trial.health, exchange.trial.equality = health, exchange.check(tick)
            exchange.trial.method = "alternated" if len(entries) > 1 else "real-time"
        return [exchange.trial for exchange in exchanges]


class _Exchange:
    """One trial against a server: what is sent, and what comes back."""

    def __init__(
        self, subject: subjects.Subject, workload: Workload, given: list[str], fresh: FreshTexts
    ) -> None:
        self._judge, self._workload, self._fresh = subject.judge.apart(), workload, fresh
        self._texts, self._received = fresh.like(given), VectorStore()
        target, refusals = cast(UrlTarget, subject.target), workload.tokenised.refusals
        groups = sorted(subjects.calls_of(workload), key=max)
        if target.traits.one_text:
            groups = [[index] for index in range(len(given))]
        timeout_ms = target.timeouts.longest_s * 1000
        posts = [post_of(workload, members, self._texts, timeout_ms) for members in groups]
        self.trial, deliver = recording(workload, groups, self._received)
        self.replay: Replay = target.route, posts, deliver
        # This warms the server up, and waits out the backlog that the last trial left in it.
        longest = max((t for i, t in enumerate(given) if i not in refusals), key=len, default="")
        warming = enumerate((FIRST_TEXT, longest or FIRST_TEXT, FIRST_TEXT))
        target.play([Call(tuple(fresh.like([text])), step) for step, text in warming])

    def check(self, tick: Tick) -> Equality:
        judge, alone, texts = self._judge, self._judge.alone, self._texts
        ids, inputs = self._workload.scenario.id, self._workload.tokenised
        completed = [i for i, end in enumerate(self.trial.outcome) if end is Outcome.COMPLETED]
        alone.lost, alone.errors = None, {}
        if judge.reference is alone:
            if not alone.suffix:
                alone.get_past_a_cache(*self._fresh.like([PROBE]))
            alone.keep_only(texts)
            for index in completed:
                if index not in inputs.refusals:
                    alone.vector(texts[index])

        def mismatches(start: int) -> Iterator[Mismatch]:
            near = completed[max(start - _NEIGHBOURS, 0) : start + 2 * _NEIGHBOURS]
            wrong_in = judge.among(lambda: [texts[index] for index in near])
            for index in completed[start : start + _NEIGHBOURS]:
                tick()
                got = self._received.get(index)
                if got is not None and (wrong := wrong_in(texts[index], got)):
                    owners = [i for i in near if texts[i] == wrong.owner] if wrong.owner else []
                    # Among equal texts, the nearest in the order of arrival is the likeliest.
                    owner = min(((abs(i - index), ids[i]) for i in owners), default=(0, None))[1]
                    yield Mismatch(ids[index], wrong.problem, wrong.difference, owner)

        reasons = zip(ids, self.trial.reason, strict=True)
        found = [Mismatch(name, str(reason)) for name, reason in reasons if reason in WRONG_RESULTS]
        for start in range(0, len(completed), _NEIGHBOURS):
            found += mismatches(start)
        return judge.equality(found, (inputs.rows[index] for index in completed))


def recording(
    workload: Workload, groups: Sequence[Sequence[int]], received: VectorStore | None = None
) -> tuple[Trial, Deliver]:
    """A trial, and what fills it in as each group's call ends. A request in none was refused."""
    refusals, arrival_ns = workload.tokenised.refusals, workload.scenario.arrival_ns
    reasons = [refusals.get(index) for index in range(len(arrival_ns))]
    trial = subjects.callers_trial([Outcome.REJECTED] * len(reasons), reasons, list(arrival_ns))

    def deliver(number: int, reply: Reply) -> None:
        for place, index in enumerate(groups[number]):
            trial.outcome[index], reason = reply.outcome(place)
            # Where the server refuses what the manifest refuses, it is right, and not counted.
            agreed = refusals.get(index) if reply.ending == "refused" else None
            trial.reason[index], trial.end_ns[index] = agreed or reason, reply.end_ns
            if received and reply.rows and not isinstance(row := reply.rows[place], str):
                received.put(index, row.tobytes())

    return trial, deliver


def post_of(
    workload: Workload, members: Sequence[int], texts: Sequence[str], timeout_ms: float
) -> Post:
    request = workload.timetable.requests[max(members)]
    at_ns, drain_ns = request.arrival_ns, round(workload.conditions.drain_ms * NS_PER_MS)
    cancel_ns = workload.tokenised.trace.requests[request.index].cancel_ns
    ends: dict[Ending, int | None] = {
        "left": None if cancel_ns is None else at_ns + cancel_ns,
        "expired": request.deadline_ns,
        "lost": at_ns + round(timeout_ms * NS_PER_MS),
        "unfinished": workload.scenario.arrival_ns[-1] + drain_ns,
    }
    first = min(((ns, how) for how, ns in ends.items() if ns is not None), key=lambda end: end[0])
    return Post([texts[index] for index in members], at_ns, *first)


def play_in_blocks(replays: Sequence[Replay], tick: Callable[[], None]) -> list[list[int]]:
    """One server at a time, each on a clock that stands still during the others' blocks.

    Calls are in order of time. Returns how late each one left, in nanoseconds.

    A server cannot be paused, so its block ends only when it has no call open. Cutting a backlog
    short would make overload look fast.
    """

    async def play_all() -> list[list[int]]:
        turn, block_ns = asyncio.Lock(), _BLOCK_NS if len(replays) > 1 else math.inf
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_play(*each, turn, block_ns)) for each in replays]
        return [task.result() for task in tasks]

    gc.freeze()  # A full collection would stall the sender for tens of milliseconds.
    # The loop has a thread of its own, since a notebook's thread already runs one.
    with closing(asyncio.new_event_loop()) as loop, futures.ThreadPoolExecutor(1) as thread:
        playing = loop.create_task(play_all())
        try:
            ended = thread.submit(loop.run_until_complete, playing)
            while not futures.wait([ended], _TICK_S).done:
                tick()
        finally:
            loop.call_soon_threadsafe(playing.cancel)
            gc.unfreeze()
    error = ended.exception()
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if error is not None:
        raise error
    return ended.result()


async def _play(
    route: Route, calls: Sequence[Post], deliver: Deliver, turn: asyncio.Lock, block_ns: float
) -> list[int]:
    lateness_ns: list[int] = []

    def now_ns() -> int:
        return time.monotonic_ns() - started_ns

    async def send(number: int, call: Post) -> None:
        lateness_ns.append(now_ns() - call.at_ns)
        reply = None
        with suppress(TimeoutError):
            async with asyncio.timeout((call.give_up_ns - now_ns()) / NS_PER_S):
                reply = await post(connections, route, call.texts)
                reply.end_ns = now_ns()
        if reply is None or reply.end_ns > call.give_up_ns:  # A late wake-up beats no deadline.
            reason = TIMEOUT if call.given_up == "lost" else IN_FLIGHT
            reply = Reply(call.given_up, reason, end_ns=call.give_up_ns)
        deliver(number, reply)

    connections = session(route, keepalive_timeout=_KEEP_ALIVE_S)
    async with connections, turn, asyncio.TaskGroup() as group:
        started_ns, block_ends_ns = time.monotonic_ns(), block_ns
        open_calls: set[asyncio.Task[None]] = set()
        for number, call in enumerate(calls):
            if call.at_ns > block_ends_ns and open_calls and call.at_ns > now_ns():
                await asyncio.wait(open_calls, timeout=(call.at_ns - now_ns()) / NS_PER_S)
            if call.at_ns > block_ends_ns and all(task.done() for task in open_calls):
                left_ns = time.monotonic_ns()
                turn.release()
                await turn.acquire()
                started_ns += time.monotonic_ns() - left_ns
                block_ends_ns = call.at_ns + block_ns
            while (wait_ns := call.at_ns - now_ns()) > 0:
                await asyncio.sleep(wait_ns / NS_PER_S)
            open_calls.add(task := group.create_task(send(number, call)))
            task.add_done_callback(open_calls.discard)
    return lateness_ns
