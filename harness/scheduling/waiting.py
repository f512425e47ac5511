"""The waiting room. Adding, removing and looking at either front take constant time.

A plain `dict` drained from the front leaves holes that each new iterator must skip, so the
queues are `OrderedDict`s.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import islice

from harness.scheduling.batch import Started
from harness.scheduling.request import Request


class Waiting:
    """The requests that have arrived and are in no batch yet, oldest first. Read-only."""

    def __init__(self) -> None:
        self.paused: Sequence[Started] = ()
        """The batches that are paused on the worker in question, the latest last."""
        self.workers = 1
        """How many workers share the queue."""
        self._all: OrderedDict[str, Request] = OrderedDict()
        self._lanes: OrderedDict[Hashable, OrderedDict[str, Request]] = OrderedDict()
        self._lane_keys: dict[str, Hashable] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._all.values())

    def __contains__(self, request: object) -> bool:
        return isinstance(request, Request) and self._all.get(request.id) is request

    def oldest(self) -> Request:
        for request in self._all.values():
            return request
        raise IndexError("nothing is waiting, so there is no oldest request")

    def first(self, count: int) -> list[Request]:
        """The oldest `count` requests, or all if there are fewer."""
        return list(islice(self._all.values(), count))

    def lane_of(self, request: Request) -> Collection[Request]:
        """The lane in which `request` waits, oldest first."""
        return self._lanes[self._lane_keys[request.id]].values()

    def lanes(self) -> dict[Hashable, Collection[Request]]:
        """Each lane that holds a request, under the key that `Policy.lane` gave it."""
        return {key: lane.values() for key, lane in self._lanes.items()}


class WaitingRoom(Waiting):
    """The scheduler's side of `Waiting`."""

    def add(self, request: Request, key: Hashable) -> None:
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = OrderedDict()
        lane[request.id] = self._all[request.id] = request
        self._lane_keys[request.id] = key

    def remove(self, request: Request) -> None:
        del self._all[request.id]
        key = self._lane_keys.pop(request.id)
        lane = self._lanes[key]
        del lane[request.id]
        if not lane:
            del self._lanes[key]
