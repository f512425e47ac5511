"""The article's claims, each with what this machine showed."""

from harness.analysis.reproduction import LOAD, Claim, Replication
from harness.report.words.comparison import interval


def tell_claims(found: Replication) -> list[tuple[str, bool | None, str]]:
    """Each claim, whether it held, and the evidence."""
    fixed, buckets, probe, waits = found.fixed, found.buckets, found.probe, found.longest_wait_ms
    ratio = found.comparison and found.comparison.shown
    told: dict[Claim, tuple[str, str]] = {
        "padding": (
            "Full batches can be mostly padding",
            f"fixed filled {fixed.slot_occupancy or 0:.0%} of slots, and padded "
            f"{fixed.padding_share or 0:.2%} of positions",
        ),
        "buckets_pad_less": (
            "Buckets remove most padding",
            f"buckets padded {buckets.padding_share or 0:.2%}",
        ),
        "p95": (
            "Buckets do not beat single's p95",
            f"{found.p95_ms[-1]:,.1f} against {found.p95_ms[0]:,.1f} ms"
            + (f" ({interval(ratio)})" if ratio else ""),
        ),
        "wait_limit": (
            "The wait limit does not bound queue age",
            f"under buckets a request waited {waits[-1]:,.1f} ms, with a limit of "
            f"{found.wait_limit_ms:g}",
        ),
        "backlog": (
            "Fixed builds a backlog",
            f"its longest wait was {waits[1]:,.1f} ms, or {waits[1] / found.full_batch_ms:.1f} "
            "batch times",
        ),
        "order": (
            "Buckets change the completion order",
            f"it {'differed from' if buckets.reordered else 'matched'} the arrival order",
        ),
        "vectors": (
            "Batching leaves the vectors alone",
            f"the largest difference was {found.largest_difference:.2g}",
        ),
        "overlong": (
            "An overlong input never reaches the model",
            f"the {probe.tokens}-token input was {probe.outcome} and joined {probe.batches} "
            f"batches; its {probe.neighbours_completed} neighbours completed",
        ),
    }
    return [(told[claim][0], held, told[claim][1]) for claim, held in found.held.items()]


def load_in_words(found: Replication) -> str:
    if abs(found.load / LOAD - 1) <= 0.15:
        meaning = "about the same load, so fixed builds a backlog as it did there"
    elif found.load < 1:
        meaning = "a lighter load, under which no backlog forms; --match-load recreates theirs"
    elif found.load < LOAD:
        meaning = "a lighter load, so the backlog grows more slowly; --match-load recreates theirs"
    else:
        meaning = "a heavier load, under which bursts may merge; --match-load recreates theirs"
    return (
        f"Here an 8 × 256 batch took {found.full_batch_ms:,.0f} ms, with a burst every "
        f"{found.burst_gap_ms:,.0f} ms: a load of {found.load:.2f}, against the article's "
        f"{LOAD:.2f}. That is {meaning}."
    )
