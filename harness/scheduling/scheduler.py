"""The scheduler: time and events go in, jobs come out. It knows no clock, thread or model.

Invariants:
- Each request given to `arrive` gets exactly one outcome, reported through `on_end`.
- A call is admitted whole or not at all.
- A batch is formed only for a free worker, or for the policy's `prefetch`.
- A paused batch stays with its worker, and that worker never idles.
- With `rerun_alone`, each member of a batch that raised runs again by itself, before new work. So
  a text fails only by its own fault, and none runs more than twice, whatever the engine does.
- No step's cost depends on how many requests wait.

At one instant the loop calls, in this order: `finish`, `arrive`, `cancel`, `expire`, `dispatch`
and `pauses`.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from harness.scheduling.batch import Job
from harness.scheduling.policy import Policy
from harness.scheduling.referee import Referee
from harness.scheduling.request import (
    QUEUE_FULL,
    SMALL_CALL,
    TOO_MANY_INPUTS,
    WORKER_RAISED,
    Outcome,
    Request,
)
from harness.scheduling.trial import Conditions
from harness.scheduling.waiting import Waiting, WaitingRoom

OnEnd = Callable[[Request, Outcome, str | None, int], None]
"""Called with the request, its outcome, the reason if there is one, and the time."""
_COMPLETED, _USUAL = Outcome.COMPLETED, Conditions()


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        on_end: OnEnd,
        conditions: Conditions = _USUAL,
        *,
        max_length: int,
        always_packed: bool = False,
        layers: int = 0,
        rerun_alone: bool = False,
        name: str | None = None,
    ) -> None:
        self._referee = Referee(policy, name or type(policy).__name__, max_length, always_packed)
        self._on_end, self._rerun_alone = on_end, rerun_alone
        self._max_queue = conditions.max_queue
        self._max_bulk_queue = conditions.max_bulk_queue or conditions.max_queue
        self._max_open, self._prefetch = self._referee.read("max_open"), policy.prefetch
        self._max_call = self._referee.read("max_call_texts")
        self._limited = (self._max_bulk_queue, self._max_open, self._max_call) != (None,) * 3
        self._max_paused, self._pause_always = self._referee.max_paused(), conditions.pause_always
        self._layers = layers if self._max_paused else 0
        self.can_pause, self.has_deadlines = bool(self._layers), False
        """While these are false, the loop can save itself `pauses` and `expire`."""
        self._waiting = WaitingRoom()
        self._waiting.workers = conditions.workers
        self._ready: deque[Job] = deque()  # formed, but with no worker yet
        self._open: dict[str, Request] = {}  # without an outcome: waiting, ready or started
        self._started: set[str] = set()  # running, paused, or to be run again
        self._ranks: dict[str, float] = {}  # not started; only if the queue is limited
        self._ranked = Counter[float]()
        self._pausable: dict[int, Job] = {}  # running, and not yet asked to pause; by worker
        self._pausing: set[int] = set()
        self._paused: dict[int, list[Job]] = defaultdict(list)
        self._deadlines: list[tuple[int, int, str]] = []
        self._reviews: list[tuple[int, int, str]] = []  # when to ask whether the policy gives up
        self._ask_again_ns: int | None = None
        self._jobs = self._idle_workers = 0

    @property
    def open_requests(self) -> int:
        return len(self._open)

    @property
    def queue_depth(self) -> int:
        return len(self._open) - len(self._started)

    def oldest_arrival_ns(self) -> int | None:
        """When the oldest request that no worker has started arrived."""
        ready = [job for job in self._ready if not job.is_rerun]
        queued = [r for job in ready for r in job.requests if r.id in self._open]
        return min((r.arrival_ns for r in queued + self._waiting.first(1)), default=None)

    def excess(self, call: Sequence[Request]) -> int:
        """How many texts must leave before this call is admitted.

        Only those ahead of it count, so work that it would pass cannot lock it out.
        """
        rank = self._rank(call)
        limit = self._max_queue if rank < math.inf else self._max_bulk_queue
        ahead = sum([count for other, count in self._ranked.items() if other <= rank])
        beyond_open = 0 if self._max_open is None else len(self._open) + len(call) - self._max_open
        return max(0 if limit is None else ahead - limit + 1, beyond_open, 0)

    def arrive(self, call: Sequence[Request], now_ns: int) -> None:
        if self._limited:
            if refusal := self._refusal(call):
                for request in call:
                    self._on_end(request, Outcome.REJECTED, refusal, now_ns)
                return
            self._ranked[rank := self._rank(call)] += len(call)
            self._ranks.update({request.id: rank for request in call})
        for request in call:
            self._open[request.id] = request
            self._waiting.add(request, self._referee.lane(request))
            if request.deadline_ns is not None:
                self.has_deadlines = True
                heapq.heappush(self._deadlines, (request.deadline_ns, request.index, request.id))
                heapq.heappush(self._reviews, (now_ns, request.index, request.id))

    def cancel(self, request_id: str, now_ns: int) -> None:
        """The caller gave up. A batch that cannot pause goes on, and this result is dropped."""
        self._withdraw(request_id, Outcome.CANCELLED, now_ns)

    def expire(self, now_ns: int) -> None:
        deadlines = self._deadlines
        while deadlines and (deadlines[0][0] <= now_ns or deadlines[0][2] not in self._open):
            self._withdraw(heapq.heappop(deadlines)[2], Outcome.EXPIRED, now_ns)
        reviews = self._reviews
        while reviews and (reviews[0][0] <= now_ns or reviews[0][2] not in self._open):
            request = self._open.get(heapq.heappop(reviews)[2])
            if request is not None and request in self._waiting:
                if (answer := self._referee.gives_up(request, now_ns)) is True:
                    self._waiting.remove(request)
                elif answer is not False:
                    heapq.heappush(reviews, (answer, request.index, request.id))

    def dispatch(self, now_ns: int, free_workers: Sequence[int]) -> list[Job]:
        """The jobs to start or resume now, at most one for each free worker."""
        self._ask_again_ns = None
        jobs: list[Job] = []
        if not (self._layers or self._prefetch or (free_workers and self._open)):
            return jobs  # As after most events: no worker is free, or nothing waits for one.
        for worker in reversed(free_workers):
            job = self._next_of(worker, now_ns) if self._layers else self._next_new(now_ns)
            if job is not None:
                job.worker = worker
                jobs.append(job)
        self._idle_workers = len(free_workers) - len(jobs)
        while len(self._ready) < self._prefetch and self._form(now_ns):
            pass
        return jobs

    def pauses(self, now_ns: int) -> Sequence[int]:
        """After `dispatch`: the workers that are to stop at their next layer."""
        if not self._pausable:
            return ()
        asked = []
        for worker, job in list(self._pausable.items()):
            if not self._is_whole(job) or self._should_pause(job, now_ns):
                del self._pausable[worker]
                self._pausing.add(worker)
                asked.append(worker)
        return asked

    def finish(
        self, job: Job, now_ns: int, failure: str | None = None, paused_at: float = 0
    ) -> None:
        """A worker ended or paused `job`. Members that were cancelled or expired stay so."""
        lost = [job]
        if self._layers:
            self._pausable.pop(job.worker, None)
            self._pausing.discard(job.worker)
            if paused_at:
                job.spent_ns += 0 if job.is_large else now_ns - job.since_ns
                job.layers_done, job.since_ns = paused_at, now_ns
                self._paused[job.worker].append(job)
                return
            if failure not in (None, WORKER_RAISED):  # The worker is gone, with all that it held.
                lost += self._paused.pop(job.worker, [])
        if failure == WORKER_RAISED and self._rerun_alone and len(job.requests) > 1:
            for request in reversed(job.requests):
                self._ready.appendleft(Job((request,), job.layout, job.note, is_rerun=True))
            return
        outcome = _COMPLETED if failure is None else Outcome.FAILED
        for each in lost:
            for request in each.requests:
                if request.id in self._started:
                    self._started.remove(request.id)
                    del self._open[request.id]
                    self._on_end(request, outcome, failure, now_ns)

    def abandon(self, now_ns: int) -> None:
        """The drain is over: whatever still waits or runs is unfinished."""
        for request_id in list(self._open):
            self._withdraw(request_id, Outcome.UNFINISHED, now_ns)

    def next_event_ns(self) -> int | None:
        """After `pauses`: when the scheduler must next be run, if nothing else happens."""
        if not self._deadlines:
            return self._ask_again_ns
        deadline_ns = self._deadlines[0][0]
        return deadline_ns if self._ask_again_ns is None else min(deadline_ns, self._ask_again_ns)

    def _refusal(self, call: Sequence[Request]) -> str | None:
        if len(call) > (self._max_call or len(call)):
            return TOO_MANY_INPUTS
        return QUEUE_FULL if self.excess(call) else None

    def _rank(self, call: Sequence[Request]) -> float:
        """A large call comes last under any policy."""
        return math.inf if len(call) > SMALL_CALL else max(map(self._referee.rank, call), default=0)

    def _unqueue(self, request_id: str) -> None:
        if (rank := self._ranks.pop(request_id, None)) is not None:
            self._ranked[rank] -= 1
            if not self._ranked[rank]:
                del self._ranked[rank]

    def _next_new(self, now_ns: int) -> Job | None:
        while self._ready or self._form(now_ns):
            job = self._ready.popleft()
            for request in job.requests:
                if request.id in self._open:
                    self._started.add(request.id)
                    self._unqueue(request.id)
                else:  # It left while the batch was ready.
                    job.requests = tuple([each for each in job.requests if each is not request])
            if job.requests:
                job.number, self._jobs = self._jobs, self._jobs + 1
                return job
        return None

    def _next_of(self, worker: int, now_ns: int) -> Job | None:
        """Under a policy that pauses: one of the worker's paused jobs, or a new one."""
        waiting, paused = self._show(worker), self._paused[worker]
        place = 0 if self._pause_always else -1
        job = None
        # A job that stopped only to shed a member can be one too many, and then must go on.
        if len(paused) <= self._max_paused - self._pause_always:
            chosen = self._referee.resume(waiting, now_ns) if paused and place else None
            if chosen is None:
                job = self._next_new(now_ns)
            else:
                place = chosen
        if job is None and paused:
            job = paused.pop(place)
            kept = [n for n, request in enumerate(job.requests) if request.id in self._open]
            job.kept = kept if len(kept) < len(job.requests) else None
            job.requests = tuple([job.requests[n] for n in kept])
        if job is not None and job.layout.kind == "packed":
            job.layers, job.since_ns, job.one_step = self._layers, now_ns, self._pause_always
            job.beside = tuple([other.number for other in paused])
            self._pausable[worker] = job
        return job

    def _should_pause(self, job: Job, now_ns: int) -> bool:
        """One pause at a time, so that one urgent request does not stop every worker."""
        waiting = self._show(job.worker)
        wanted = waiting.paused or (waiting and not self._idle_workers)
        if self._pausing or not wanted or len(waiting.paused) >= self._max_paused:
            return False
        answer = self._referee.should_pause(job, waiting, now_ns)
        if not isinstance(answer, bool):
            self._ask_again_ns = min(answer, self._ask_again_ns or answer)
        return answer is True

    def _show(self, worker: int) -> Waiting:
        """The waiting room, with this worker's paused jobs that somebody still waits for."""
        paused = self._paused[worker]
        paused[:] = [job for job in paused if any(r.id in self._open for r in job.requests)]
        self._waiting.paused = [job.view() for job in paused]
        return self._waiting

    def _is_whole(self, job: Job) -> bool:
        return all(request.id in self._open for request in job.requests)

    def _form(self, now_ns: int) -> bool:
        if self._ask_again_ns is not None or not self._waiting:
            return False
        decision = self._referee.decide(self._waiting, now_ns)
        if isinstance(decision, int):
            self._ask_again_ns = decision
            return False
        for job in decision:
            for request in job.requests:
                self._waiting.remove(request)
        self._ready.extend(decision)
        return True

    def _withdraw(self, request_id: str, outcome: Outcome, now_ns: int) -> None:
        request = self._open.pop(request_id, None)
        if request is None:
            return
        where = "running" if request_id in self._started else "waiting"
        self._started.discard(request_id)
        self._unqueue(request_id)
        if request in self._waiting:
            self._waiting.remove(request)
        self._on_end(request, outcome, where, now_ns)
