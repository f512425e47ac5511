"""Why a call gets no vectors. Each protocol has its own way to say it."""

import math

from harness.scheduling.request import QUEUE_FULL, TOO_MANY_INPUTS, WORKER_DIED
from harness.serving.calls import BROKEN, CLOSED, EXPIRED, INVALID, BadInput, NotServed

_STATUSES = {QUEUE_FULL: 429, TOO_MANY_INPUTS: 413, EXPIRED: 504, CLOSED: 503, BROKEN: 503}
_WORTH_RETRYING = {
    QUEUE_FULL,
    WORKER_DIED,
    CLOSED,
    BROKEN,
    "no_worker",
    "body_timeout",
}
"""OpenAI's clients would retry every 5xx twice. After a passed deadline that triples an overload,
a text that stalled one worker would stall two more, and one that raised alone would again."""


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = {"x-should-retry": str(code in _WORTH_RETRYING).lower()} | (headers or {})


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, INVALID, f"{param} {problem}", param)


def too_large(max_bytes: int) -> ApiError:
    return ApiError(
        413, "body_too_large", f"the body is too large: the limit is {max_bytes:,} bytes. Split it."
    )


def api_error(error: BadInput | NotServed) -> ApiError:
    reason = error.reason
    if isinstance(error, BadInput):
        param = None if reason == INVALID else "input"
        return ApiError(_STATUSES.get(reason, 400), reason, str(error), param)
    # A breakdown's cause names files on the server, so it goes to the operator alone.
    message = "the server has failed, and is stopping." if reason == BROKEN else str(error)
    wait_s = max(math.ceil(error.retry_after_s or 0), 1)
    headers = {"Retry-After": str(wait_s)} if reason == QUEUE_FULL else None
    return ApiError(_STATUSES.get(reason, 500), reason, message, headers=headers)
