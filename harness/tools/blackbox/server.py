"""A server behind a URL as a target, and reaching it so that a mistake in its address shows at
once.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from harness.measuring.trials.fresh_texts import plain_text
from harness.scheduling.request import QUEUE_FULL, Outcome
from harness.system.errors import InputError, MachineError
from harness.system.messages import unheard
from harness.system.places import KEY_VARIABLE
from harness.system.processes import allow_many_files
from harness.tools.blackbox.client import CONNECTION_LOST, NO_CONNECTION, TLS_FAILED, post, session
from harness.tools.blackbox.protocols import (
    TEXT,
    TEXTS,
    WRONG_RESULTS,
    Route,
    TextResult,
    status_reason,
)
from harness.tools.blackbox.record import TIMEOUT, Call
from harness.tools.blackbox.script import url_client
from harness.tools.blackbox.target import (
    FIRST_TEXT,
    MALFORMED,
    Ask,
    Reply,
    Target,
    Traits,
    background_loop,
    play,
)

_BUSY = (QUEUE_FULL, status_reason(503))
_DROPPED = (NO_CONNECTION, CONNECTION_LOST)
_TOO_LATE = (status_reason(408), status_reason(504))
_FEW_CALLS, _FEW_TEXTS = 4, 8
"""Beyond these, to drop a connection or to give up on a call is to shed load."""
_IN_COMPANY_S, _CROWD = 5, 130
_DOWN = {
    NO_CONNECTION: "takes no connection. Start the server, and check the host and the port",
    TLS_FAILED: "fails the TLS handshake. Check the scheme; SSL_CERT_FILE names your own authority",
    CONNECTION_LOST: "closes the connection without a reply. Check the scheme and the server's log",
    TIMEOUT: "gives no reply within --timeout-ms. Wait until it is ready, or raise that",
    **{
        status_reason(status): f"answers {status}. Wait until the server is ready"
        for status in (502, 503, 504)
    },
}
_ROUTES = (
    "Give the route's full URL: /v1/embeddings for most servers, /embed for Text Embeddings "
    "Inference, /api/embed for Ollama, or /embeddings for Infinity and llama.cpp"
)
_NOT_UNDERSTOOD = {
    MALFORMED: f"answers a plain sentence with a reply that cannot be read as one vector. {_ROUTES}"
    " (which needs a model that pools, or --pooling). For an API of your own, give --request and "
    "--response",
    **{
        status_reason(status): f"answers {status} to a plain sentence. {_ROUTES}. "
        "If the route is right, check the model's name, which --model sets. "
        "For an API of your own, give --request and --response"
        for status in (400, 404, 405, 422)
    },
}
_MISADDRESSED = {
    **_NOT_UNDERSTOOD,
    **{
        status_reason(status): f"answers {status}. Put a key that it accepts in {KEY_VARIABLE}"
        for status in (401, 403)
    },
    **{
        status_reason(status): f"redirects ({status}). Give the final URL"
        for status in (301, 302, 303, 307, 308)
    },
}


class UrlTarget(Target):
    def __init__(self, route: Route) -> None:
        self.route = route
        self.traits = Traits("protocol") if route.api is None else Traits("api", route.api.one_text)
        allow_many_files()

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        replies = play(
            self._asking(), background_loop("client"), calls, patience_s, tick, ask_leaves=True
        )
        callers = Counter(call.step for call in calls)
        texts = Counter(call.step for call in calls for _ in call.texts)
        for call, reply in zip(calls, replies, strict=True):
            if (reply.error in _DROPPED and callers[call.step] > _FEW_CALLS) or (
                reply.error in _TOO_LATE and texts[call.step] > _FEW_TEXTS
            ):
                reply.ending = "busy"
        return replies

    def client(self) -> str:
        route = self.route
        if route.api is not None:
            marks = {TEXTS: "texts", TEXT: "texts[0]"}
            return url_client(route.url, route.api.request, marks, route.api.rows_in_python())
        body = json.loads(
            route.body([TEXTS]).replace(f'["{TEXTS}"]'.encode(), f'"{TEXTS}"'.encode())
        )
        inputs = "texts" if route.protocol == "ollama" else "texts if texts[1:] else texts[0]"
        rows = {
            "tei": "reply",
            "ollama": 'reply["embeddings"]',
            "openai": 'reply["data"] if "data" in reply else reply\n'
            '        rows = {row["index"]: row["embedding"] for row in rows}\n'
            "        rows = [rows[n] for n in range(max(len(rows), len(texts)))]\n"
            "        rows = [row[0] if len(row) == 1 else row for row in rows]",
        }
        return url_client(route.url, body, {TEXTS: inputs}, rows[route.protocol])

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[Ask]:
        async def ask(call: Call) -> Reply:
            def leave_later() -> None:
                """Count from the sending, or a crowd would leave before the server saw it."""
                if call.leaves_ms is not None and not (posting.done() or leaving.when()):
                    leaving.reschedule(asyncio.get_running_loop().time() + call.leaves_ms / 1000)

            try:
                async with asyncio.timeout(None) as leaving:
                    posting = asyncio.create_task(
                        post(connections, self.route, call.texts, leave_later)
                    )
                    answers = await posting
            except TimeoutError:
                return Reply("left")
            self.last_error = answers[0].hint
            return _reply(answers)

        # A server may close a connection after an error, and the next call must not pay for that.
        async with session(self.route, reusing=False) as connections:
            yield ask


def _reply(answers: Sequence[TextResult]) -> Reply:
    outcome, reason = answers[0].outcome, answers[0].reason or ""
    if outcome is Outcome.COMPLETED or reason in (*WRONG_RESULTS, MALFORMED):
        rows = [
            answer.reason or "" if answer.vector is None else np.frombuffer(answer.vector, "f4")
            for answer in answers
        ]
        return Reply("answered", rows=list(rows))
    if reason in _BUSY:
        return Reply("busy", reason)
    return Reply("refused" if outcome is Outcome.REJECTED else "failed", reason)


@dataclass(frozen=True)
class Server:
    target: UrlTarget
    first_reply: Reply
    """To one plain sentence that came alone."""
    first_answer: Reply
    """The same, or in company if it gave no answer alone."""

    @property
    def reason(self) -> str:
        """Why its first answer holds no vector."""
        reply = self.first_answer
        problems = (row for row in reply.rows if isinstance(row, str))
        return TIMEOUT if reply.is_lost else next(problems, reply.error)


def reach(routes: Sequence[Route], timeout_s: float, *, verifying: bool = False) -> Server:
    """By the first of one URL's `routes` that the server understands.

    If it understands none, the first one's error is raised. Its other faults are findings.
    """
    tried = []
    for target in map(UrlTarget, routes):
        (first_reply,) = (answer,) = target.play([Call((FIRST_TEXT,))], timeout_s, unheard)
        if first_reply.is_lost and verifying:  # It may be up, and waiting for a full batch.
            crowd = [Call((plain_text(8, n) if n % 2 else FIRST_TEXT,)) for n in range(_CROWD)]
            replies = target.play(crowd, min(timeout_s, _IN_COMPANY_S), unheard)[::2]
            answer = next((reply for reply in replies if not reply.is_lost), answer)
        tried.append(server := Server(target, first_reply, answer))
        if server.reason not in _NOT_UNDERSTOOD:
            break
    else:
        server = tried[0]
    route, reason = server.target.route, server.reason
    if reason in _DOWN:
        raise MachineError(f"{route.url} {_DOWN[reason]}.")
    if route.api is not None and reason == MALFORMED:
        cause = server.target.last_error or "it does not lead to lists of numbers"
        path = f"--response {'.'.join(route.api.path)}" if route.api.path else "With no --response"
        raise InputError(
            f"{path}: in the reply of {route.url}, {cause}. Give the dotted path to the vectors, "
            "as in data.*.embedding."
        )
    if route.api is not None and reason in _NOT_UNDERSTOOD:
        raise InputError(
            f"--url {route.url} answers {reason.removeprefix('http_')} to a plain sentence. "
            "Check the route, and that --request is the body that it takes."
        )
    if route.protocol == "ollama" and reason == status_reason(404):
        raise InputError(
            f"--url {route.url} answers 404, as Ollama does for a model that it does not have. "
            "Give --model one of the names that `ollama list` shows."
        )
    if reason in _MISADDRESSED:
        raise InputError(f"--url {route.url} {_MISADDRESSED[reason]}.")
    return server
