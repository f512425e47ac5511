"""Every call into a policy passes through here, and every answer is checked."""

import math
import numbers
import reprlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast, get_args

from harness.scheduling.batch import Batch, Job, Layout, LayoutKind
from harness.scheduling.policy import Policy, afresh, plain
from harness.scheduling.request import NS_PER_S, Request
from harness.scheduling.waiting import Waiting
from harness.system.errors import HarnessError, PolicyError, describe_exception

T = TypeVar("T")
_KINDS = get_args(LayoutKind)
FOR_EVER_NS = 24 * 3600 * NS_PER_S
MOST_PAUSED = 64
MAX_POSTPONEMENTS = 100_000
"""A policy that only ever names a later time, with nothing arriving, is waiting for ever too."""
LONGEST_NOTE = 200
_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxlevel, _BRIEFLY.maxstring, _BRIEFLY.maxother = 3, LONGEST_NOTE, LONGEST_NOTE
_BRIEFLY.maxdict = _BRIEFLY.maxlist = _BRIEFLY.maxtuple = _BRIEFLY.maxset = 16


def note_text(note: object) -> str | None:
    """A note as a result keeps it. One of a private class is the policy's own bookkeeping."""
    kind = type(note)
    if kind.__name__[0] == "_":
        return None
    try:
        text = _BRIEFLY.repr(note) if kind in (dict, list, tuple, set) else str(note)
    except Exception:  # A remark must not end a trial.
        text = f"<{kind.__name__}>"
    if len(text) > LONGEST_NOTE:
        text = text[: LONGEST_NOTE - 1] + "…"
    return text.encode(errors="replace").decode()


def call_policy(name: str, what: str, code: Callable[[], T]) -> T:
    """Any of a policy's code that is no decision: `what` says which."""
    try:
        return cast(T, plain(code()))
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        raise PolicyError(
            f"policy {name}: {what} raised {describe_exception(error)}. Fix it there."
        ) from error


class Referee:
    def __init__(
        self, policy: Policy, name: str, max_length: int, always_packed: bool = False
    ) -> None:
        """With `always_packed`, the manifest overrides every layout."""
        self.name = name
        self._max_length, self._always_packed = max_length, always_packed
        self._policy = call_policy(name, "new_state()", lambda: afresh(policy))
        self._postponements = 0

    def lane(self, request: Request) -> Hashable:
        self._postponements = 0
        try:
            key = self._policy.lane(request)
        except (Exception, SystemExit) as error:
            raise self._raised("lane", error) from error
        try:
            hash(key)
        except TypeError:
            raise self._fault(
                f"lane() returned {reprlib.repr(key)}, which cannot be a key. "
                "Return a number, a string or a tuple."
            ) from None
        return key

    def decide(self, waiting: Waiting, now_ns: int) -> list[Job] | int:
        try:
            decision: object = self._policy.decide(waiting, now_ns)
        except (Exception, SystemExit) as error:
            raise self._raised("decide", error) from error
        if isinstance(decision, Batch):
            self._postponements = 0
            return [self._job(decision, waiting, set())]
        if not isinstance(decision, (list, tuple)):
            return self._wake_up(plain(decision), len(waiting), now_ns)
        if not decision:
            raise self._fault("decide() returned no batch. To wait, return a time in nanoseconds.")
        self._postponements = 0
        taken: set[str] = set()
        return [self._job(batch, waiting, taken) for batch in decision]

    def should_pause(self, job: Job, waiting: Waiting, now_ns: int) -> bool | int:
        return self._yes_no_or_later("should_pause", now_ns, job.view(), waiting)

    def gives_up(self, request: Request, now_ns: int) -> bool | int:
        return self._yes_no_or_later("gives_up", now_ns, request)

    def rank(self, request: Request) -> float:
        rank = call_policy(self.name, "rank()", lambda: self._policy.rank(request))
        if not (isinstance(rank, int | float) and math.isfinite(rank)):
            raise self._fault(f"rank() returned {reprlib.repr(rank)}. Return a finite number.")
        return rank

    def _yes_no_or_later(self, method: str, now_ns: int, *about: object) -> bool | int:
        try:
            answer = plain(getattr(self._policy, method)(*about, now_ns))
        except (Exception, SystemExit) as error:
            raise self._raised(method, error) from error
        if isinstance(answer, bool):
            return answer
        if not (isinstance(answer, numbers.Real) and now_ns < float(answer) < math.inf):
            raise self._fault(
                f"{method}() returned {reprlib.repr(answer)}. Return True, False, or a time "
                f"after {now_ns} ns at which to be asked again."
            )
        return math.ceil(float(answer))

    def resume(self, waiting: Waiting, now_ns: int) -> int | None:
        """The chosen batch's place in `waiting.paused`."""
        chosen = call_policy(self.name, "resume()", lambda: self._policy.resume(waiting, now_ns))
        if chosen is not None and chosen not in waiting.paused:
            raise self._fault(
                f"resume() returned {reprlib.repr(chosen)}. Return one of waiting.paused, or None."
            )
        return None if chosen is None else waiting.paused.index(chosen)

    def max_paused(self) -> int:
        most = self.read("max_paused")
        if type(most) is not int or not 0 <= most <= MOST_PAUSED:
            raise self._fault(f"max_paused is {most!r}. Give a whole number up to {MOST_PAUSED}.")
        return most

    def read(self, setting: str) -> Any:
        """One of the policy's limits, which may be a property."""
        return call_policy(self.name, setting, lambda: getattr(self._policy, setting))

    def _wake_up(self, decision: object, waiting: int, now_ns: int) -> int:
        is_time = type(decision) is int or isinstance(decision, numbers.Real | None)
        if isinstance(decision, bool) or not is_time:
            raise self._nonsense(decision)
        self._postponements += 1
        ahead_ns = math.inf if decision is None else cast(float, decision) - now_ns
        if not ahead_ns < FOR_EVER_NS or self._postponements > MAX_POSTPONEMENTS:
            raise self._fault(
                f"decide() would wait for ever with {waiting} waiting (it returned {decision}). "
                "A policy is not told that a trace has ended, so it must release a part-full "
                "batch in the end: return a Batch once now_ns >= self.due_ns(waiting.oldest())."
            )
        if ahead_ns <= 0:
            raise self._fault(
                f"decide() asked to be woken at {decision} ns, which is in the past: it is "
                f"{now_ns} ns now. Return a later time on that clock, or a Batch."
            )
        return now_ns + math.ceil(ahead_ns)

    def _job(self, batch: object, waiting: Waiting, taken: set[str]) -> Job:
        if not isinstance(batch, Batch):
            raise self._nonsense([batch])
        requests = batch.requests
        if not requests:
            raise self._fault("decide() returned an empty batch. To wait, return a time instead.")
        for request in requests:
            if request not in waiting:
                raise self._fault(
                    f"decide() chose {reprlib.repr(getattr(request, 'id', request))}, an unknown "
                    "request. Choose among the very objects that `waiting` holds."
                )
            if request.id in taken:
                raise self._fault(f"decide() repeated request {request.id!r}. Choose each once.")
            taken.add(request.id)
        if len(requests) > self._policy.max_batch:
            raise self._fault(
                f"decide() returned a batch of {len(requests)}, and max_batch is "
                f"{self._policy.max_batch}. Take fewer, or raise max_batch."
            )
        layout = self._layout(requests)
        return Job(requests, Layout.packed() if self._always_packed else layout, batch.note)

    def _layout(self, requests: tuple[Request, ...]) -> Layout:
        try:
            layout: object = self._policy.layout(requests)
        except (Exception, SystemExit) as error:
            raise self._raised("layout", error) from error
        if not isinstance(layout, Layout) or layout.kind not in _KINDS:
            shown = "a function, uncalled" if callable(layout) else reprlib.repr(layout)
            raise self._fault(
                f"layout() returned {shown}. "
                "Return Layout.own(), "
                "Layout.longest(), Layout.fixed(width) or Layout.packed()."
            )
        if layout.width is None:
            return Layout.fixed(self._max_length) if layout.kind == "fixed" else layout
        longest = max([request.length for request in requests])
        width = plain(layout.width)
        if not isinstance(width, int) or not longest <= width <= self._max_length:
            raise self._fault(
                f"its layout has a width of {width!r} for a member of {longest} tokens. "
                f"Use a whole number from that length to the manifest's {self._max_length}."
            )
        return layout if width is layout.width else Layout(layout.kind, width)

    def _nonsense(self, decision: object) -> PolicyError:
        return self._fault(
            f"decide() returned {reprlib.repr(decision)}. Return Batch(requests), a list of "
            "batches, or the time in nanoseconds at which to be asked again."
        )

    def _raised(self, method: str, error: BaseException) -> PolicyError:
        return self._fault(f"{method}() raised {describe_exception(error)}. Fix it there.")

    def _fault(self, message: str) -> PolicyError:
        return PolicyError(f"policy {self.name}: {message}")
