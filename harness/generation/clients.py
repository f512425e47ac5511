"""The clients: what they ask for, when they give up, and when they ask again."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from harness.core.request import NS_PER_MS, Outcome
from harness.generation.records import Serving


def to_ns(ms: float) -> int:
    return round(ms * NS_PER_MS)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One offered request."""

    arrival_ns: int
    prompt_tokens: int
    output_tokens: int


@dataclass(slots=True)
class Attempt:
    """One sending of a job, and what the server did with it."""

    number: int
    """Its place in the order of sending."""
    request: int
    job: Prompt
    sent_ns: int
    deadline_ns: int | None
    slot: int | None = None
    start_ns: int = 0
    first_token_ns: int | None = None
    last_token_ns: int = 0
    end_ns: int = 0
    tokens: int = 0


def can_fit(job: Prompt, settings: Serving) -> bool:
    budget = settings.max_num_batched_tokens
    return budget is None or settings.enable_chunked_prefill or job.prompt_tokens <= budget


def is_long(output_tokens: int, settings: Serving) -> bool:
    return settings.long_above is not None and output_tokens > settings.long_above


class Clients:
    """Hands the server its attempts in order of time, and keeps each job's answer."""

    def __init__(self, jobs: Sequence[Prompt], settings: Serving) -> None:
        """`jobs` are in order of arrival."""
        self.jobs = jobs
        self.attempts: list[Attempt] = []
        self.answers: dict[int, Attempt] = {}
        self._settings = settings
        self._timeout_ns = None if settings.timeout_ms is None else to_ns(settings.timeout_ms)
        self._fresh = (i for i, job in enumerate(jobs) if can_fit(job, settings))
        # (time, request, retries so far). It holds one fresh job at a time, so it stays small.
        self._sends: list[tuple[int, int, int]] = []
        self._plan_fresh()

    def next_ns(self) -> int | None:
        """When a client next may send. A planned retry is called off by an answer in time."""
        return self._sends[0][0] if self._sends else None

    def sent_by(self, now_ns: int) -> list[Attempt]:
        first = len(self.attempts)
        while self._sends and self._sends[0][0] <= now_ns:
            sent_ns, request, retried = heappop(self._sends)
            if retried == 0:
                self._plan_fresh()
            if request in self.answers:
                continue
            deadline_ns = None if self._timeout_ns is None else sent_ns + self._timeout_ns
            self.attempts.append(
                Attempt(len(self.attempts), request, self.jobs[request], sent_ns, deadline_ns)
            )
            if deadline_ns is not None and retried < self._settings.retries:
                pause_ns = to_ns(self._settings.backoff_ms) << retried
                heappush(self._sends, (deadline_ns + pause_ns, request, retried + 1))
        return self.attempts[first:]

    def answer(self, attempt: Attempt) -> None:
        """The server returns a whole output, which counts only if its client still listens."""
        if attempt.deadline_ns is None or attempt.end_ns <= attempt.deadline_ns:
            self.answers[attempt.request] = attempt

    def aborted(self, attempt: Attempt, now_ns: int) -> bool:
        """Whether the server knows by now that this client has hung up."""
        return (
            self._settings.abort_on_timeout
            and attempt.deadline_ns is not None
            and attempt.deadline_ns <= now_ns
        )

    def outcome(self, request: int) -> Outcome:
        if request in self.answers:
            return Outcome.COMPLETED
        fits = can_fit(self.jobs[request], self._settings)
        return Outcome.EXPIRED if fits else Outcome.REJECTED

    def _plan_fresh(self) -> None:
        if (request := next(self._fresh, None)) is not None:
            heappush(self._sends, (self.jobs[request].arrival_ns, request, 0))
