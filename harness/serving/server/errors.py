"""Why a call gets no vectors, and how OpenAI's and TEI's routes each say it."""

import json
import math

from harness.scheduling.request import NOT_TEXT, OVERLONG, QUEUE_FULL, TOO_MANY_INPUTS, WORKER_DIED
from harness.serving.calls import BROKEN, CLOSED, EXPIRED, INVALID, BadInput, NotServed

_STATUSES = {QUEUE_FULL: 429, TOO_MANY_INPUTS: 413, EXPIRED: 504, CLOSED: 503, BROKEN: 503}
_WORTH_RETRYING = {QUEUE_FULL, WORKER_DIED, CLOSED, BROKEN, "no_worker", "body_timeout"}
"""OpenAI's clients would retry every 5xx twice. After a passed deadline that triples an overload,
a text that stalled one worker would stall two more, and one that raised alone would again."""
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEI_STATUSES = {OVERLONG: 413, NOT_TEXT: 422, INVALID: 422}
_TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}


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

    def as_openai(self) -> tuple[int, bytes]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return self.status, json.dumps({"error": fields}).encode()

    def as_tei(self) -> tuple[int, bytes]:
        kind = "Tokenizer" if self.code == NOT_TEXT else _TEI_TYPES.get(self.status, "Validation")
        status = 424 if kind == "Backend" else _TEI_STATUSES.get(self.code, self.status)
        body = {"error": str(self), "error_type": kind, "code": self.code}
        return status, json.dumps(body).encode()


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, INVALID, f"{param} {problem}", param)


def too_large(max_bytes: int) -> ApiError:
    problem = f"the body is too large: the limit is {max_bytes:,} bytes. Split it."
    return ApiError(413, "body_too_large", problem)


def api_error(error: BadInput | NotServed) -> ApiError:
    reason = error.reason
    if isinstance(error, BadInput):
        param = error.key if reason == INVALID else "input"
        return ApiError(_STATUSES.get(reason, 400), reason, str(error), param)
    # A breakdown's cause names files on the server, so it goes to the operator alone.
    message = "the server has failed, and is stopping." if reason == BROKEN else str(error)
    wait_s = max(math.ceil(error.retry_after_s or 0), 1)
    headers = {"Retry-After": str(wait_s)} if reason == QUEUE_FULL else None
    return ApiError(_STATUSES.get(reason, 500), reason, message, headers=headers)
