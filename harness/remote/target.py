"""A server behind a URL as a target. A caller who leaves closes its connection."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import numpy as np

from harness.core.request import QUEUE_FULL, Outcome
from harness.machine.open_files import allow_many_files
from harness.records.verification import Call
from harness.remote.api import TEXT, TEXTS
from harness.remote.client import CONNECTION_LOST, NO_CONNECTION, post, session
from harness.remote.protocols import WRONG_RESULTS, Answer, Route, status_reason
from harness.targets.playing import Ask, background_loop, play
from harness.targets.script import url_client
from harness.targets.target import MALFORMED, Reply, Target, Traits

_BUSY = (QUEUE_FULL, status_reason(503))
_DROPPED = (NO_CONNECTION, CONNECTION_LOST)
_TOO_LATE = (status_reason(408), status_reason(504))
_FEW_CALLS, _FEW_TEXTS = 4, 8
"""Beyond these, to drop a connection or to give up on a call is to shed load."""


class UrlTarget(Target):
    def __init__(self, route: Route) -> None:
        self.route = route
        self.traits = Traits("protocol") if route.api is None else Traits("api", route.api.one_text)
        allow_many_files()

    def play(
        self, calls: Sequence[Call], patience_s: float, tick: Callable[[], None]
    ) -> list[Reply]:
        replies = play(self._asking(), background_loop("client"), calls, patience_s, tick)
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
        async def ask(texts: Sequence[str]) -> Reply:
            answers = await post(connections, self.route, texts)
            self.last_error = answers[0].hint
            return _reply(answers)

        # A server may close a connection after an error, and the next call must not pay for that.
        async with session(self.route, reusing=False) as connections:
            yield ask


def _reply(answers: Sequence[Answer]) -> Reply:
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
