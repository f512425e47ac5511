"""What a token-generation result says."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from harness.core.words import counted
from harness.generation.ranking import Seeds, by_server_and_rate, middle, ranked, server_name
from harness.generation.records import GenerationResult, HighestRate, PublishedFigure, Row
from harness.report.blocks import Block, Columns, Grid, Sentence, grid
from harness.report.text import NEVER, NOTHING, Bad, number, percent


def setting(result: GenerationResult) -> Iterator[Block]:
    settings, workload, seeds = result.settings, result.workload, by_server_and_rate(result.rows)[0]
    assert settings and workload
    source = f"from {workload.trace}" if workload.trace else f"with outputs {workload.outputs}"
    source += f" and prompts {workload.prompts}" if workload.prompts else ""
    cost = f"{settings.step_ms:g} ms + {settings.sequence_ms:g} a sequence"
    cost += f" + {settings.prompt_token_ms:g} a prompt token" if settings.prompt_token_ms else ""
    if budget := settings.max_num_batched_tokens:
        chunked = "with" if settings.enable_chunked_prefill else "without"
        cost += f", and at most {budget:,} tokens, {chunked} chunked prefill"
    text = f"{counted(workload.requests, 'request')} {source}. A step takes {cost}."
    if settings.timeout_ms is not None:
        text += f" Clients give up after {settings.timeout_ms:,g} ms; retries: {settings.retries}."
    text += f" Each figure is the median of {len(seeds)} seeds." if len(seeds) > 1 else ""
    yield Sentence(text)


def _time(ms: float | None) -> str:
    if ms is None or math.isinf(ms):
        return NEVER
    if math.isnan(ms):
        return NOTHING
    value, unit = (ms, "ms") if ms < 1000 else (ms / 1000, "s")
    return f"{number(value, 0 if value >= 100 else 1)} {unit}"


def _median(path: str, spell: Callable[[float], str] = _time) -> Callable[[Seeds], str]:
    return lambda seeds: spell(middle(seeds, path))


_whole = partial(number, digits=0)
_SERVER: Columns[Seeds] = {
    "policy": lambda seeds: server_name(seeds[0]),
    "req/s": lambda seeds: NOTHING if seeds[0].rate is None else _rate(seeds[0].rate),
}
_THROUGHPUT: Columns[Seeds] = {
    "useful tok/s": _median("useful_tokens_per_s", number),
    "compute tok/s": _median("compute_tokens_per_s", number),
    "padding": _median("padding_share", percent),
    "idle": _median("idle_share", percent),
    "capacity tok/s": _median("capacity_tokens_per_s", _whole),
    "capacity req/s": _median("capacity_requests_per_s", partial(number, digits=2)),
}
_LATENCY: Columns[Seeds] = {
    "TTFT p50": _median("ttft_ms.p50"),
    "TTFT p95": _median("ttft_ms.p95"),
    "TPOT p50": _median("tpot_ms.p50"),
    "longest step": _median("longest_step_ms"),
    "latency p50": _median("latency_ms.p50"),
    "latency p95": _median("latency_ms.p95"),
}


def _by_server(title: str, result: GenerationResult, columns: Columns[Seeds]) -> Grid:
    return grid(f"{title} (simulated)", by_server_and_rate(result.rows), {**_SERVER, **columns})


def key_figures(result: GenerationResult) -> Iterator[Block]:
    names = ("TTFT p50", "TTFT p95", "latency p95", "useful tok/s", "padding")
    columns = {name: {**_LATENCY, **_THROUGHPUT}[name] for name in names}
    yield _by_server("Time to first token, latency and throughput", result, columns)


def throughput_and_latency(result: GenerationResult) -> Iterator[Block]:
    yield _by_server("Throughput", result, _THROUGHPUT)
    title = "Time to first token, time per output token and end-to-end latency"
    yield _by_server(title, result, _LATENCY)


def classes(result: GenerationResult) -> Iterator[Block]:
    def p95(name: str, times: str, seeds: Seeds) -> str:
        return _time(middle([row.classes[name] for row in seeds], f"{times}.p95"))

    if result.settings and (above := result.settings.long_above) is not None:
        columns = {
            f"{name} {word}": partial(p95, name, times)
            for name in ("short", "long")
            for word, times in (("TTFT", "ttft_ms"), ("latency", "latency_ms"))
        }
        yield _by_server(f"p95 for outputs up to {above:,} tokens, and above", result, columns)


def outcomes(result: GenerationResult) -> Iterator[Block]:
    def count(outcome: str, seeds: Seeds) -> str:
        return _whole(median(row.outcomes[outcome] for row in seeds))

    columns: Columns[Seeds] = {
        "offered": _median("offered", _whole),
        **{name: partial(count, name) for name in ("completed", "expired", "rejected")},
        "attempts": _median("attempts", _whole),
        "abandoned tokens": _median("abandoned_share", percent),
    }
    if (result.settings and result.settings.timeout_ms) or any(map(_lost, result.rows)):
        yield _by_server("Outcomes of all offered requests", result, columns)


def published(result: GenerationResult) -> Iterator[Block]:
    def span(ends: tuple[float, float], digits: int | None) -> str:
        words = (f"{end:,g}" if digits is None else number(end, digits) for end in ends)
        return "–".join(dict.fromkeys(words))

    def line(each: PublishedFigure) -> list[str]:
        digits = 0 if each.published[1] >= 100 else 2 if each.published[1] < 5 else 1
        return [
            f"{each.figure}, {each.unit}",
            span(each.published, None),
            span(each.as_published, digits),
            "yes" if each.matches else Bad("NO"),
            span(each.causal, digits),
        ]

    headers = ["figure", "published", "look-ahead", "match", "causal"]
    title = "Beside the published study, over seeds (simulated)"
    yield Grid(title, headers, list(map(line, result.published)))


def highest_rates(result: GenerationResult) -> Iterator[Block]:
    columns: Columns[HighestRate] = {
        "policy": server_name,
        "req/s": lambda each: "none" if each.rate is None else _rate(each.rate),
        "TTFT p95": lambda each: _time(each.ttft_p95_ms),
        "bound by": lambda each: "the limit" if each.bound_by == "ttft" else "capacity",
    }
    if found := result.highest_rates:
        title = f"Highest rate with TTFT p95 within {_time(found[0].ttft_limit_ms)} for every seed"
        yield grid(f"{title} (simulated)", found, columns)


def notes(result: GenerationResult) -> Iterator[Block]:
    settings, workload = result.settings, result.workload
    assert settings and workload
    static = [row for row in result.rows if row.policy == "static"]
    if static and settings.as_published:
        yield Sentence(
            "Static batches here look ahead, as the study's do: each starts when its window "
            f"opens, yet holds requests of the next {settings.window_ms:g} ms. So "
            f"{sum(row.early_first_tokens for row in static):,} of "
            f"{sum(row.offered for row in static):,} first tokens come before their request. "
            "Without --as-published a batch waits for its window."
        )
    elif result.published:
        yield Sentence(
            f"Static batches here are causal: each waits up to {settings.window_ms:g} ms for its "
            "members. The study's batches look ahead and never pay that; "
            "--as-published does the same."
        )
    if result.published:
        matched = sum(each.matches for each in result.published)
        yield Sentence(
            f"With the look-ahead, {matched} of {len(result.published)} published figures match "
            "within 3% or their rounding (a lone figure, for one of the seeds). "
            "The last column shows what the causal batcher changes."
        )
    if any(_lost(row) for row in result.rows):
        yield Sentence('"never": the percentile lands on a request that expired or was rejected.')
    if any(row.outcomes["rejected"] for row in result.rows):
        yield Sentence(
            "Rejected prompts exceed --max-num-batched-tokens and can never fit. "
            "Raise it, or use --enable-chunked-prefill."
        )
    if (workload.trace or workload.prompts) and not settings.prompt_token_ms:
        yield Sentence(
            "Reading a prompt costs no time here. Give your server's cost as --prompt-token-ms."
        )


def answer(result: GenerationResult) -> str:
    """It names the best server, its nearest rival, and any other that the slots' chart draws."""

    def figures(seeds: Seeds) -> str:
        useful = f"{middle(seeds, 'useful_tokens_per_s'):,.0f} useful tokens/s"
        if math.isinf(p95 := middle(seeds, "ttft_ms.p95")):
            lost = median(_lost(row) / row.offered for row in seeds)
            return f"{server_name(seeds[0])} loses {lost:.0%} of its requests, with {useful}"
        return f"{server_name(seeds[0])} gives a TTFT p95 of {_time(p95)} and {useful}"

    if result.highest_rates:
        return _rate_answer(result.highest_rates)
    best, *others = ranked(result.rows)
    rival = [seeds for seeds in others if seeds[0].policy != best[0].policy] or others
    drawn = {server_name(timeline) for timeline in result.timelines}
    named = [s for s in others if s is rival[0] or server_name(s[0]) in drawn]
    load = "all at once" if best[0].rate is None else f"at {_rate(best[0].rate)} requests/s"
    return f"{load}, {'; '.join(map(figures, [best, *named]))}."


def _rate_answer(found: list[HighestRate]) -> str:
    best = max(found, key=lambda each: each.rate or 0)
    limit = f"a TTFT p95 of {_time(best.ttft_limit_ms)}"
    if best.rate is None:
        return f"no policy holds {limit}, even when nearly idle."
    return f"{server_name(best)} holds {limit} up to {_rate(best.rate)} requests/s."


def _lost(row: Row) -> int:
    return row.offered - row.outcomes["completed"]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
