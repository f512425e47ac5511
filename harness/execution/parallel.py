"""Simulations on every CPU. Run as a module, it is one of the processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from harness.core.errors import HarnessError
from harness.machine.child import Child, serve_parent
from harness.machine.pulse import Pulse, start_pulse

Answers = Iterator[tuple[int, Any]]
"""Each with its task's place, as it comes."""


class ProcessEnded(Exception):
    def __init__(self, task: Any) -> None:
        self.task = task


@contextmanager
def in_processes(
    count: int,
    start: Callable[[], Callable[[Any], Any]],
    abridge: Callable[[Any, Any], Any] = lambda task, _last: task,
) -> Iterator[Callable[[Sequence[Any]], Answers]]:
    """Each process calls `start` once, for the function that answers its tasks.

    `abridge` makes what is sent of a task, given the one that the same process has just done.
    """
    with ExitStack() as stack:
        started = dict(_spawn(stack) for _ in range(count))
        for connection in started:
            connection.send(start)
        yield partial(_answers, started, abridge)


def _spawn(stack: ExitStack) -> tuple[Connection, Pulse]:
    heard, beaten = os.pipe()
    pulse = stack.enter_context(closing(Pulse(heard)))
    child = Child(__name__, [beaten])
    stack.callback(child.kill)
    os.close(beaten)
    child.connection.send(beaten)
    return child.connection, pulse


def _answers(
    pulses: dict[Connection, Pulse], abridge: Callable[[Any, Any], Any], tasks: Sequence[Any]
) -> Answers:
    waiting = list(enumerate(tasks))[::-1]
    busy: dict[Connection, tuple[int, Any]] = {}

    def hand_out(connection: Connection, last: Any) -> None:
        if waiting:
            _, task = busy[connection] = waiting.pop()
            connection.send(abridge(task, last))

    for connection in pulses:
        hand_out(connection, None)
    while busy:
        ready = wait([*busy, *(pulse.fileno() for pulse in pulses.values() if not pulse.ended)])
        for pulse in pulses.values():
            if pulse.fileno() in ready and (stuck := pulse.listen()):
                raise stuck
        for connection in [connection for connection in busy if connection in ready]:
            place, done = busy.pop(connection)
            try:
                answer = connection.recv()
            except EOFError:
                raise ProcessEnded(done) from None
            if isinstance(answer, HarnessError):
                raise answer
            hand_out(connection, done)
            yield place, answer


def _serve(parent: Connection) -> None:
    start_pulse(parent.recv())
    answer = parent.recv()()
    while True:
        parent.send(answer(parent.recv()))


if __name__ == "__main__":
    serve_parent(_serve)
