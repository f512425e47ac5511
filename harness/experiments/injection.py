"""Breaking reassembly on purpose, so that a user can watch `verify` fail.

`truncate` and `no-mask` break the encoder instead, through the worker's setup.
"""

import math
import struct
from collections.abc import Callable

from harness.records.plan import Injection

Deliver = Callable[[int, bytes], None]
_EVERY = 8
"""Most deliveries are left alone, so that the check must point at the right ones."""


def sabotage(fault: Injection | None, deliver: Deliver, total: int) -> Deliver:
    """`deliver` with the fault in it. A later delivery for a request replaces an earlier one."""
    count = 0
    previous: tuple[int, bytes] | None = None

    def broken(index: int, vector: bytes) -> None:
        nonlocal count, previous
        count += 1
        struck = count % _EVERY == min(2, total)
        if struck and previous is not None and fault in ("swap", "stale"):
            deliver(index, previous[1])
            if fault == "swap":
                deliver(previous[0], vector)
        elif struck and fault == "nan":
            deliver(index, struct.pack("=f", math.nan) + vector[4:])
        elif not (struck and fault == "drop"):
            deliver(index, vector)
        previous = (index, vector)

    return deliver if fault is None else broken
