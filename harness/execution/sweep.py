"""Many simulations, on every CPU."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from harness.core.collector import without_collector
from harness.core.policy import Policy
from harness.core.request import Request
from harness.execution.parallel import in_processes
from harness.execution.replay import Timetable
from harness.execution.workers.virtual import play_virtual, predicted_timing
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
    with in_processes(processes, _player, _abridged) as answers, without_collector():
        for place, answer in answers(simulations):
            yield place, msgspec.msgpack.decode(answer, type=Trial)


def _abridged(each: Simulation, last: Simulation | None) -> Simulation:
    """Requests are sent only when they change."""
    if last and last.timetable.requests is each.timetable.requests:
        return replace(each, timetable=replace(each.timetable, requests=()))
    return each


def _player() -> Callable[[Simulation], bytes]:
    requests: Sequence[Request] = ()

    def play(each: Simulation) -> bytes:
        nonlocal requests
        requests = each.timetable.requests or requests
        trial = replace(each, timetable=replace(each.timetable, requests=requests)).play()
        return msgspec.msgpack.encode(trial)

    return play
