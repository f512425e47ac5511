"""Describing a trace: the figures of `trace show --json`, and the same for the terminal."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from rich.console import Console

from harness.report.text import number, per_second, percent, say, table
from harness.scheduling.request import NS_PER_MS, NS_PER_S, length_band
from harness.system.messages import counted, duration
from harness.system.percentiles import nearest_rank
from harness.traces.trace import TokenCounter, Trace

_BAR_WIDTH = 32
_MOST_CLASSES = 12
_LONG_REPLAY_MS = 120_000


def summarise(trace: Trace, counter: TokenCounter, max_length: int) -> dict[str, Any]:
    """Work out a trace's figures. `counter` is asked only for lengths that the trace lacks."""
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


def show_trace(console: Console, name: str, summary: Mapping[str, Any]) -> None:
    tokens = summary["tokens"]
    spread = ", ".join(f"{key} {tokens[key]:,}" for key in ("min", "p50", "p95", "p99", "max"))
    facts = {
        "requests": f"{summary['requests']:,} ({summary['with_text']:,} with text, "
        f"{summary['with_deadline']:,} with a deadline, {summary['with_cancel']:,} cancelled)",
        "calls": f"{summary['calls']:,}; the largest has "
        f"{counted(summary['largest_call'], 'request')}",
        "duration": _length(summary),
        "rate": f"{per_second(summary['rate'])} a second; "
        f"{summary['busiest_second']:,} in the busiest second",
        "burstiness": f"{number(summary['burstiness'], 2)} (0 is constant, 1 is Poisson)",
        "tokens": f"{summary['total_tokens']:,}; mean {number(tokens['mean'])}, {spread}",
        "overlong": f"{summary['overlong']:,} ({percent(summary['overlong_share'])}) "
        f"above {summary['max_length']:,} tokens",
        "classes": _classes(summary["classes"]),
    }
    for label, fact in facts.items():
        say(console, f"{label:<11} {fact}")
    for index, (rule, setting) in enumerate(summary["origin"].items()):
        say(console, f"{'' if index else 'origin':<11} {rule}: {setting[:200]}")
    console.print()
    tallest = max(each["requests"] for each in summary["histogram"])
    block = "#" if console.options.ascii_only else "█"
    rows = [
        (
            f"{each['min_tokens']:,}-{each['max_tokens']:,}",
            block * -(-_BAR_WIDTH * each["requests"] // tallest),
            f"{each['requests']:,}",
            percent(each["requests"] / summary["requests"]),
        )
        for each in summary["histogram"]
    ]
    console.print(table(["tokens", "", "requests", "share"], rows, left=2))
    console.print()
    conclude(console, f"{name} has", summary)


def conclude(console: Console, opening: str, summary: Mapping[str, Any]) -> None:
    """Print what would surprise the user in a run, and then the trace in a sentence."""
    limit = summary["max_length"]
    if summary["overlong_share"] > 0.1:
        say(
            console,
            f"{percent(summary['overlong_share'], 0)} of the requests exceed the manifest's "
            f"{limit:,} tokens. To keep the arrivals with other lengths, use trace import with "
            f"--lengths clip:{limit} or --texts FILE.",
            "yellow",
        )
    if summary["without_tokens"]:
        say(
            console,
            f"{summary['without_tokens']:,} of the requests have no tokens, which no valid text "
            f"gives. If the log states such lengths, use trace import --lengths clip:{limit}.",
            "yellow",
        )
    if summary["utilisation"]:
        busy = percent(summary["utilisation"], 0)
        say(console, f"A run scales these times so that the baseline is {busy} busy.")
    elif summary["duration_ms"] > _LONG_REPLAY_MS:
        say(
            console,
            f"One replay takes {_length(summary)}. For a shorter one, use trace "
            "import with --duration-s, --limit or --rate.",
            "yellow",
        )
    count = summary["requests"]
    calls = f" in {counted(summary['calls'], 'call')}" if summary["calls"] < count else ""
    pace = f", {per_second(summary['rate'])} a second" if summary["rate"] else ""
    say(
        console,
        f"{opening} {counted(count, 'request')}{calls} over {_length(summary)}"
        f"{pace}, with {summary['total_tokens']:,} tokens in all.",
        "bold",
    )


def _length(summary: Mapping[str, Any]) -> str:
    return duration(summary["duration_ms"] / 1000, 1)


def _classes(classes: Mapping[str, int]) -> str:
    largest = sorted(classes.items(), key=lambda item: -item[1])[:_MOST_CLASSES]
    more = len(classes) - len(largest)
    listed = ", ".join(f"{name[:40]} {count:,}" for name, count in largest)
    return f"{listed} and {more:,} more" if more else listed
