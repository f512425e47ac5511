"""Changes to a trace. Each records its rule in the trace's origin, which results then carry."""

from dataclasses import replace
from pathlib import Path

from harness.core.cost import TokenCounter
from harness.core.errors import InputError
from harness.core.request import NS_PER_S
from harness.workloads.generate import Lengths, check_range
from harness.workloads.layouts import Columns
from harness.workloads.lengths import Rescale
from harness.workloads.making import Texts, fill
from harness.workloads.reading import read_trace
from harness.workloads.sieve import Window as Window
from harness.workloads.trace import MAX_TIME_NS, Trace


def import_trace(
    source: str | Path,
    columns: Columns | None = None,
    window: Window | None = None,
    *,
    contents: Lengths | Texts | Rescale | None = None,
    rate: float | None = None,
    load: float | None = None,
    strip_with: TokenCounter | None = None,
    seed: int = 0,
) -> Trace:
    """Read, cut, change the pace, change the contents, and strip the texts, in that order."""
    check_range("--rate", rate, 1e-6, 1e9)
    check_range("--load", load, 1e-6, 1e9)
    if rate and load:
        raise InputError("--rate and --load both set the pace. Give one of them.")
    drawn = isinstance(contents, Lengths | Texts)
    if columns and drawn and (columns.text_column or columns.length_column):
        raise InputError(
            "--text-column and --length-column read the log's own contents, which --texts or "
            "--lengths would replace. Give one or the other; for --texts, say --texts-column."
        )
    if columns and columns.renumber and columns.id_column:
        raise InputError("--renumber drops the IDs that --id-column reads. Give one of them.")
    trace = read_trace(source, columns, times_alone=drawn, around=window, seed=seed)
    if window:
        trace = cut(trace, window)
    if rate:
        if not trace.rate:
            raise InputError("--rate: all the requests arrive at one instant. Use a wider window.")
        trace = speed_up(trace, rate / trace.rate).noting("rate", f"{rate:g}")
    if load:
        trace = speed_up(trace, load)
    if isinstance(contents, Lengths | Texts):
        trace = fill(trace, contents, seed)
    if strip_with:
        trace = strip_texts(trace, strip_with)
    return rescale_lengths(trace, contents) if isinstance(contents, Rescale) else trace


def cut(trace: Trace, window: Window) -> Trace:
    """A window that starts later than the trace is moved to time zero."""
    settings = [f"{key}={value:.10g}" for key, value in vars(window).items() if value is not None]
    if not settings:
        return trace
    first_ns = trace.requests[0].arrival_ns
    start_ns, end_ns = first_ns + window.start_ns, first_ns + window.end_ns
    kept = [each for each in trace.requests if start_ns <= each.arrival_ns < end_ns][: window.limit]
    if not kept:
        raise InputError(
            f"no request of {trace.name} arrives in the window; the trace lasts "
            f"{trace.duration_ns / NS_PER_S:,.1f} s. Lower --start-s, or raise --duration-s."
        )
    if window.start_s:
        kept = [replace(each, arrival_ns=each.arrival_ns - kept[0].arrival_ns) for each in kept]
    return replace(trace, requests=tuple(kept)).noting("window", ",".join(settings))


def speed_up(trace: Trace, load: float) -> Trace:
    """Deadlines and cancellations stay: a caller is no less patient in a busy hour."""
    if trace.requests[-1].arrival_ns / load > MAX_TIME_NS:
        raise InputError("the trace would last over ten years. Raise --rate or --load.")
    requests = tuple(
        replace(each, arrival_ns=round(each.arrival_ns / load)) for each in trace.requests
    )
    # The user has now set the pace, so a run must not set it again.
    return replace(trace, requests=requests, utilisation=None).noting("load", f"{load:.6g}")


def strip_texts(trace: Trace, counter: TokenCounter) -> Trace:
    """Lengths in place of texts. The digest of a corpus goes too, since it could identify one."""
    if all(each.text is None for each in trace.requests):
        return trace
    requests = []
    for each in trace.requests:
        tokens = each.tokens if each.text is None else counter.count(each.text)
        if each.text and not tokens:
            raise InputError(
                f"--strip-texts: request {each.id} has no length, because its text is not valid "
                "Unicode. Correct it, or remove the row."
            )
        requests.append(replace(each, text=None, tokens=tokens))
    origin = trace.origin | {"texts": "stripped to lengths"}
    return replace(trace, requests=tuple(requests), origin=origin)


def rescale_lengths(trace: Trace, rule: Rescale) -> Trace:
    if any(each.text is not None for each in trace.requests):
        raise InputError(
            f"--lengths {rule} changes lengths, but {trace.name} has texts. Add --strip-texts, "
            'or set overlong = "truncate" in the manifest.'
        )
    requests = tuple(replace(each, tokens=rule.apply(each.tokens or 0)) for each in trace.requests)
    return replace(trace, requests=requests).noting("lengths", str(rule))
