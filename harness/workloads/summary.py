"""A trace in figures, as plain values: the document of `trace show --json`."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise
from typing import Any

from harness.core.cost import TokenCounter
from harness.core.percentiles import nearest_rank
from harness.core.request import NS_PER_MS, NS_PER_S, length_band
from harness.workloads.trace import Trace


def summarise(trace: Trace, counter: TokenCounter, max_length: int) -> dict[str, Any]:
    """`counter` is asked only about texts whose length the trace does not give."""
    requests = trace.requests
    lengths = [
        counter.count(each.text or "") if each.tokens is None else each.tokens for each in requests
    ]
    classes = Counter(
        each.class_name or length_band(length)
        for each, length in zip(requests, lengths, strict=True)
    )
    lengths.sort()
    count, total = len(lengths), sum(lengths)
    overlong = count - bisect_right(lengths, max_length)
    times_ns = trace.arrival_ns
    call_sizes = Counter(each.call for each in requests)
    alone = call_sizes.pop(None, 0)
    return {
        "format": 1,
        "requests": count,
        "calls": len(call_sizes) + alone,
        "largest_call": max(call_sizes.values(), default=1),
        "duration_ms": trace.duration_ns / NS_PER_MS,
        "rate": trace.rate,
        "burstiness": _burstiness(times_ns),
        "busiest_second": _busiest_second(times_ns),
        "total_tokens": total,
        "tokens": {
            "min": lengths[0],
            "mean": total / count,
            **{f"p{rank}": nearest_rank(lengths, rank) for rank in (50, 95, 99)},
            "max": lengths[-1],
        },
        "histogram": _histogram(lengths),
        "max_length": max_length,
        "overlong": overlong,
        "overlong_share": overlong / count,
        "without_tokens": bisect_right(lengths, 0),
        "classes": dict(sorted(classes.items())),
        "with_text": sum(each.text is not None for each in requests),
        "with_deadline": sum(each.deadline_ns is not None for each in requests),
        "with_cancel": sum(each.cancel_ns is not None for each in requests),
        "utilisation": trace.utilisation,
        "origin": trace.origin,
    }


def _burstiness(times_ns: list[int]) -> float | None:
    """The gaps' standard deviation over their mean, in whole numbers up to the last step."""
    gaps, span_ns = len(times_ns) - 1, times_ns[-1] - times_ns[0]
    if gaps < 2 or not span_ns:
        return None
    squares = sum((later - earlier) ** 2 for earlier, later in pairwise(times_ns))
    return math.sqrt(gaps * squares - span_ns**2) / span_ns


def _busiest_second(times_ns: list[int]) -> int:
    return max(
        bisect_left(times_ns, time_ns + NS_PER_S, index) - index
        for index, time_ns in enumerate(times_ns)
    )


def _histogram(ordered: list[int]) -> list[dict[str, int]]:
    """Bins that end at powers of two, from the shortest request's to the longest's."""
    first, last = (max(length - 1, 7).bit_length() for length in (ordered[0], ordered[-1]))
    bins = []
    for power in range(first, last + 1):
        least, most = 0 if power == 3 else 2 ** (power - 1) + 1, 2**power
        within = bisect_right(ordered, most) - bisect_left(ordered, least)
        bins.append({"min_tokens": least, "max_tokens": most, "requests": within})
    return bins
