"""Many simulations, on every CPU. Run as a module, it is one of the processes."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

import msgspec

from harness.core.collector import without_collector
from harness.core.errors import HarnessError, MachineError, PolicyError
from harness.core.policy import Policy
from harness.execution.replay import Timetable
from harness.execution.workers.virtual import play_virtual, predicted_timing
from harness.machine.child import Child, serve_parent
from harness.machine.pulse import Pulse, start_pulse
from harness.model.cost.model import CostModel
from harness.policies.load import load_policy
from harness.records.plan import Conditions
from harness.records.trial import Trial


@dataclass(frozen=True)
class Simulation:
    name: str
    policy: str | bytes
    """A spec, or a pickle."""
    timetable: Timetable
    conditions: Conditions
    cost: CostModel
    seed: int

    def play(self) -> Trial:
        source: str | Policy = (
            pickle.loads(self.policy) if isinstance(self.policy, bytes) else self.policy
        )
        policy, timing = load_policy(source, self.cost), predicted_timing(self.cost, self.seed)
        return play_virtual(self.timetable, policy, self.name, self.conditions, timing)


def play_all(simulations: Sequence[Simulation], processes: int) -> Iterator[tuple[int, Trial]]:
    """Each trial with its place, as it ends."""
    waiting = list(enumerate(simulations))[::-1]
    busy: dict[Connection, tuple[int, Simulation]] = {}

    def hand_out(connection: Connection, last: Simulation | None) -> None:
        if waiting:
            _, each = busy[connection] = waiting.pop()
            if last and last.timetable.requests is each.timetable.requests:
                each = replace(each, timetable=replace(each.timetable, requests=()))
            connection.send(each)

    with ExitStack() as stack, without_collector():
        try:
            started = [_start(stack) for _ in range(processes)]
            pulses = [pulse for _, pulse in started]
            for connection, _ in started:
                hand_out(connection, None)
            while busy:
                ready = wait([*busy, *(pulse.fileno() for pulse in pulses if not pulse.ended)])
                for pulse in pulses:
                    if pulse.fileno() in ready and (stuck := pulse.listen()):
                        raise stuck
                for connection in [connection for connection in busy if connection in ready]:
                    place, done = busy.pop(connection)
                    answer = _answer(connection, done.name)
                    hand_out(connection, done)
                    yield place, msgspec.msgpack.decode(answer, type=Trial)
        except (ConnectionError, BlockingIOError):
            raise MachineError(
                "a sweep's process does not answer. Check the free memory."
            ) from None


def _start(stack: ExitStack) -> tuple[Connection, Pulse]:
    heard, beaten = os.pipe()
    pulse = stack.enter_context(closing(Pulse(heard)))
    child = Child(__name__, [beaten])
    stack.callback(child.kill)
    os.close(beaten)
    child.connection.send(beaten)
    return child.connection, pulse


def _answer(connection: Connection, name: str) -> bytes:
    try:
        answer: bytes | HarnessError = connection.recv()
    except EOFError:
        raise PolicyError(
            f"policy {name}: its process ended. Try it without --vary, and check the free memory."
        ) from None
    if isinstance(answer, HarnessError):
        raise answer
    return answer


def _serve(parent: Connection) -> None:
    start_pulse(parent.recv())
    requests = ()
    while True:  # Requests are sent only when they change.
        each = parent.recv()
        requests = each.timetable.requests or requests
        trial = replace(each, timetable=replace(each.timetable, requests=requests)).play()
        parent.send(msgspec.msgpack.encode(trial))


if __name__ == "__main__":
    serve_parent(_serve)
