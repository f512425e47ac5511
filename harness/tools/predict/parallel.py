"""Simulations on every CPU. Run as a module, it is one of the processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from harness.scheduling.pulse import LOOK_S, WatchedChild, beating
from harness.system.processes import serve_parent

Answers = Iterator[tuple[int, Any]]
"""Each with its task's place, as it comes."""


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
        children = [
            stack.enter_context(closing(WatchedChild(__name__, "a simulating process")))
            for _ in range(count)
        ]
        for child in children:
            child.send(start)
        yield partial(_answers, children, abridge)


def _answers(
    children: list[WatchedChild], abridge: Callable[[Any, Any], Any], tasks: Sequence[Any]
) -> Answers:
    waiting = list(enumerate(tasks))[::-1]
    busy: dict[WatchedChild, tuple[int, Any]] = {}

    def hand_out(child: WatchedChild, last: Any) -> None:
        if waiting:
            _, task = busy[child] = waiting.pop()
            child.send(abridge(task, last))

    for child in children:
        hand_out(child, None)
    while busy:
        ready = wait([child.connection for child in busy], LOOK_S)
        for child, (place, task) in list(busy.items()):
            child.check()
            if child.connection in ready:
                answer = child.receive()
                del busy[child]
                hand_out(child, task)
                yield place, answer


def _serve(parent: Connection) -> None:
    with beating(parent.recv()):
        answer = parent.recv()()
        while True:
            parent.send(answer(parent.recv()))


if __name__ == "__main__":
    serve_parent(_serve)
