"""Offers a workload to the real server, from an open loop that takes as little CPU as it can."""

import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from harness.core.progress import Tick
from harness.core.request import NS_PER_S, Outcome
from harness.execution.workload import Workload, text_of
from harness.experiments.replica.server import Server
from harness.experiments.runners.fresh import FreshTexts
from harness.experiments.runners.server import post_of, recording
from harness.machine.cpus import confined
from harness.model.model import Model
from harness.records.trial import Trial
from harness.remote.client import play_in_blocks
from harness.remote.protocols import Answer, Route

_PATIENCE_MS = 600_000
"""The workload's drain ends a call sooner."""


class _Texts(list[str]):
    body: bytes


class _Unread(Route):
    """Bodies are written beforehand, and vectors are not read: the replays checked those."""

    def body(self, texts: Sequence[str]) -> bytes:
        return cast(_Texts, texts).body

    def answers(self, status: int, body: bytes, inputs: int) -> list[Answer]:
        if status == 200:
            return [Answer(Outcome.COMPLETED)] * inputs
        return super().answers(status, body, inputs)


class Client:
    def __init__(self, server: Server, model: Model, cpus: list[int], tick: Tick) -> None:
        self._route = _Unread(server.url, key=server.key)
        self._model, self._cpus, self._tick = model, cpus, tick
        self._fresh = FreshTexts(model)
        self.used_cpus = 0.0
        """How much of a CPU it took in its last run."""

    def offer(self, workload: Workload) -> Trial:
        """Each text ends when its call does. What the manifest refuses is not sent."""
        arrivals, refusals = workload.tokenised.trace.requests, workload.tokenised.refusals
        limit = self._model.manifest.max_length
        texts = [text_of(each, n, self._model.tokenizer, limit) for n, each in enumerate(arrivals)]
        texts = self._fresh.like(texts)
        calls = defaultdict(list)
        for request in workload.timetable.requests:
            if request.index not in refusals:
                calls[request.call, request.arrival_ns, request.class_name].append(request.index)
        groups, posts = list(calls.values()), []
        for members in groups:
            post = post_of(workload, members, texts, _PATIENCE_MS)
            written, class_name = _Texts(post.texts), arrivals[members[0]].class_name
            written.body = json.dumps({"input": written, "class": class_name}).encode()
            posts.append(dataclasses.replace(post, texts=written))
        trial, deliver = recording(workload, groups)
        before_s = time.process_time()
        with confined(self._cpus):
            play_in_blocks([(self._route, posts, deliver)], self._tick)
        self.used_cpus = (time.process_time() - before_s) * NS_PER_S / max(*trial.end_ns, 1)
        return trial
