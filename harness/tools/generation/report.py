"""The report of a token-generation result."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from rich.console import Console

from harness.report.page import (
    Block,
    Facts,
    Fields,
    Grid,
    GridColumns,
    Page,
    Place,
    Section,
    Sentence,
    flat_facts,
    grid,
)
from harness.report.terminal import MORE, narrow, show, show_verdict
from harness.report.text import NEVER, NOTHING, Bad, number, percent, say
from harness.system.messages import counted
from harness.tools.generation import steps as slots
from harness.tools.generation.charts import gallery
from harness.tools.generation.records import (
    GenerationResult,
    HighestRate,
    PublishedFigure,
    Row,
    Seeds,
    by_server_and_rate,
    middle,
    ranked,
    server_name,
)

_whole = partial(number, digits=0)
_EVERYWHERE = Place.BRIEF | Place.DETAIL
_OF_STEPS: list[Section[GenerationResult]] = [Section(slots.step_counts, Place.FIGURES)]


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


_SERVER: GridColumns[Seeds] = {
    "policy": lambda seeds: server_name(seeds[0]),
    "req/s": lambda seeds: NOTHING if seeds[0].rate is None else _rate(seeds[0].rate),
}
_THROUGHPUT: GridColumns[Seeds] = {
    "useful tok/s": _median("useful_tokens_per_s", number),
    "compute tok/s": _median("compute_tokens_per_s", number),
    "padding": _median("padding_share", percent),
    "idle": _median("idle_share", percent),
    "capacity tok/s": _median("capacity_tokens_per_s", _whole),
    "capacity req/s": _median("capacity_requests_per_s", partial(number, digits=2)),
}
_LATENCY: GridColumns[Seeds] = {
    "TTFT p50": _median("ttft_ms.p50"),
    "TTFT p95": _median("ttft_ms.p95"),
    "TPOT p50": _median("tpot_ms.p50"),
    "longest step": _median("longest_step_ms"),
    "latency p50": _median("latency_ms.p50"),
    "latency p95": _median("latency_ms.p95"),
}


def _by_server(title: str, result: GenerationResult, columns: GridColumns[Seeds]) -> Grid:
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

    columns: GridColumns[Seeds] = {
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
    columns: GridColumns[HighestRate] = {
        "policy": server_name,
        "req/s": lambda each: "none" if each.rate is None else _rate(each.rate),
        "TTFT p95": lambda each: _time(each.ttft_p95_ms),
        "limited by": lambda each: "the limit" if each.bound_by == "ttft" else "capacity",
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


def answer(result: GenerationResult) -> Fields:
    """The server with the highest rate, or else the best at the highest rate that was tried."""

    def figures(seeds: Seeds) -> str:
        useful = f"{middle(seeds, 'useful_tokens_per_s'):,.0f} useful tokens/s"
        if math.isinf(p95 := middle(seeds, "ttft_ms.p95")):
            lost = median(_lost(row) / row.offered for row in seeds)
            return f"{server_name(seeds[0])} loses {lost:.0%} of its requests, with {useful}."
        return f"{server_name(seeds[0])} gives a TTFT p95 of {_time(p95)} and {useful}."

    def holds(each: HighestRate) -> str:
        upto = f"up to {_rate(each.rate)} requests/s" if each.rate else "at no rate"
        return f"{server_name(each)} holds a TTFT p95 of {_time(each.ttft_limit_ms)} {upto}."

    best, *others = ranked(result.rows)
    rivals = [seeds for seeds in others if seeds[0].policy != best[0].policy] or others
    load = (
        "With all requests at once"
        if best[0].rate is None
        else f"At {_rate(best[0].rate)} requests/s"
    )
    name, why = server_name(best[0]), f"{load}, {' '.join(map(figures, [best, *rivals[:1]]))}"
    if rates := sorted(result.highest_rates, key=lambda each: -(each.rate or 0)):
        name, why = server_name(rates[0]), " ".join(map(holds, rates[:2]))
        best = next((seeds for seeds in (best, *others) if server_name(seeds[0]) == name), best)
    sure = (
        f"The figures of {name} are simulated, from {counted(len(best), 'seed')}. No model was run."
    )
    lost = median(_lost(row) / row.offered for row in best)
    cost = f"At the highest rate that was tried, {name} loses {lost:.0%} of its requests."
    step = "Give your own server's --step-ms and --sequence-ms, and simulate again."
    run = "Nothing" if rates and not rates[0].rate else f"{name} (simulated)"
    return Fields(run, why, sure, cost, step)


def _lost(row: Row) -> int:
    return row.offered - row.outcomes["completed"]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


_OF_A_SWEEP: list[Section[GenerationResult]] = [
    Section(setting, _EVERYWHERE),
    Section(key_figures, Place.FIRST_SCREEN),
    Section(throughput_and_latency, Place.DETAIL),
    Section(classes, _EVERYWHERE),
    Section(outcomes, _EVERYWHERE),
    Section(published, _EVERYWHERE),
    Section(highest_rates, _EVERYWHERE),
    Section(notes, _EVERYWHERE),
]


def page(result: GenerationResult) -> Page[GenerationResult]:
    swept = not result.steps
    return Page(
        subject=result,
        sections=_OF_A_SWEEP if swept else _OF_STEPS,
        charts=gallery,
        title="Token generation",
        subtitle="Simulated token generation: no model was run" if swept else slots.STEPS_HEADING,
        basis=result.basis,
        source=" ".join(
            ["Simulated: no model was run.", *map(str, setting(result) if swept else ())]
        ),
        verdict=answer(result) if swept else slots.steps_answer(result),
        mood="failed"
        if result.highest_rates and not any(each.rate for each in result.highest_rates)
        else "settled",
        facts=_facts(result),
        words=result.command,
    )


def show_generation(console: Console, result: GenerationResult, *, full: bool = True) -> None:
    if result.steps:
        slots.show_steps(console, result)
        return
    shown, wrap = page(result), None if full else narrow(console)
    body = shown.at(Place.FULL if full else Place.BRIEF)
    show(console, [Sentence(shown.subtitle, "heading"), *body], wrap=wrap)
    if not full:
        say(console, MORE, "dim")
    console.print()
    show_verdict(console, shown.verdict, shown.mood == "failed", wrap)


def _facts(result: GenerationResult) -> Facts:
    sweep = {
        "servers": ", ".join(dict.fromkeys(map(server_name, result.rows))),
        "rates": list(dict.fromkeys(row.rate for row in result.rows if row.rate)),
        "seeds": list(dict.fromkeys(row.seed for row in result.rows if row.seed is not None)),
    }
    steps = {
        "outputs": result.outputs,
        "slots": max((t.max_batch for t in result.timelines), default=1),
    }
    return flat_facts(
        {
            "result": {"kind": result.kind, "basis": result.basis},
            "versions": result.versions,
            "server and clients": result.settings,
            "traffic": result.workload,
            "sweep": sweep if result.rows else steps,
        }
    )
