"""The real server in a child process on loopback, and an open-loop client for it.

Run as a module, it is that server. Importing it needs the `http` extra.
"""

import dataclasses
import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

import psutil

from harness.measuring.options import Options
from harness.measuring.trials.fresh_texts import FreshTexts
from harness.measuring.trials.health import MB
from harness.measuring.trials.workload import Workload, text_of
from harness.model.manifest import NO_PROMPT
from harness.model.model import Model
from harness.scheduling.request import NS_PER_S
from harness.scheduling.trial import Trial
from harness.serving.batcher import Replica
from harness.serving.server.lifecycle import serve
from harness.system.cpus import confined, pin
from harness.system.errors import HarnessError, MachineError
from harness.system.messages import Tick
from harness.system.places import KEY_VARIABLE
from harness.system.processes import Child, serve_parent
from harness.tools.blackbox.protocols import Route
from harness.tools.blackbox.runner import play_in_blocks, post_of, recording
from harness.tools.blackbox.target import Reply

_TICK_S = 0.5
_PATIENCE_MS = 600_000
"""The workload's drain ends a call sooner."""


@contextmanager
def serving(
    make: Callable[..., Replica], model: Model, cpus: list[int], client_cpus: list[int], tick: Tick
) -> Iterator["LoopbackServer"]:
    """`make` is called in the child. The key keeps the machine's other users out."""
    # A replay has no prompt, and a server that has several must be told so.
    make = partial(make, prompt_name=NO_PROMPT if model.manifest.needs_prompt_name else None)
    child, key = Child(__name__), secrets.token_hex()
    try:
        child.connection.send((make, cpus, key))
        while not child.connection.poll(_TICK_S):
            tick()
        if isinstance(url := child.connection.recv(), HarnessError):
            raise url
        yield LoopbackServer(_Unread(url, key=key), child.pid, model, client_cpus, tick)
    except (EOFError, ConnectionError, psutil.NoSuchProcess):
        raise MachineError("the server ended unexpectedly. Check the free memory.") from None
    finally:
        child.kill()


def _serve(parent: Connection) -> None:
    make, cpus, os.environ[KEY_VARIABLE] = parent.recv()
    pin(os.getpid(), cpus)
    serve(make(), Options(port=0), parent.send, lambda _remark: None)


class _Texts(list[str]):
    body: bytes


class _Unread(Route):
    """Bodies are written beforehand, and vectors are not read: the replays checked those."""

    def body(self, texts: Sequence[str]) -> bytes:
        return cast(_Texts, texts).body

    def reply(self, status: int, body: bytes, inputs: int) -> Reply:
        return Reply("answered") if status == 200 else super().reply(status, body, inputs)


class LoopbackServer:
    """The server's front process, and a client for it that runs on `cpus`."""

    def __init__(self, route: Route, pid: int, model: Model, cpus: list[int], tick: Tick) -> None:
        self._route, self._model, self._cpus, self._tick = route, model, cpus, tick
        self.front, self._fresh = psutil.Process(pid), FreshTexts(model)
        self.used_cpus = 0.0
        """How much of a CPU the client took in its last run."""

    @property
    def front_rss_mb(self) -> float:
        return round(float(self.front.memory_info().rss) / MB, 1)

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


if __name__ == "__main__":
    serve_parent(_serve)
