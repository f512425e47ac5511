from itertools import islice

from harness import Batch, Policy


class ShortFirst(Policy):
    """A warning: short requests always go first, so long ones starve, and the gates catch it."""

    short_up_to: int = 32

    def lane(self, request):
        return request.length > self.short_up_to

    def decide(self, waiting, now_ns):
        lanes = waiting.lanes()
        return Batch(islice(lanes[min(lanes)], self.max_batch))
