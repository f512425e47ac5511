"""The report of a token-generation result: a sweep's tables, or the slots of `steps`."""

import math
from collections.abc import Iterator
from functools import partial
from string import ascii_letters

from rich.console import Console

from harness.report.page import Block, Fields, Grid, Page, Place, Section, Sentence, flat_facts
from harness.report.terminal import MORE, narrow, show, show_verdict
from harness.report.text import NEVER, NOTHING, Bad, number, percent, say
from harness.system.messages import counted
from harness.tools.generation.charts import gallery
from harness.tools.generation.records import (
    GenerationResult,
    HighestRate,
    Seeds,
    by_server_and_rate,
    middle,
    ranked,
)

_EVERYWHERE = Place.BRIEF | Place.DETAIL
_MOST_COLUMNS, _MOST_SLOTS = 70, 16
# From a column's header to its figure in a `Row`.
_THROUGHPUT = {
    "useful tok/s": "useful_tokens_per_s",
    "compute tok/s": "compute_tokens_per_s",
    "padding": "padding_share",
    "idle": "idle_share",
    "capacity tok/s": "capacity_tokens_per_s",
    "capacity req/s": "capacity_requests_per_s",
}
_LATENCY = {
    "TTFT p50": "ttft_ms.p50",
    "TTFT p95": "ttft_ms.p95",
    "TPOT p50": "tpot_ms.p50",
    "longest step": "longest_step_ms",
    "latency p50": "latency_ms.p50",
    "latency p95": "latency_ms.p95",
}
_KEY_FIGURES = {
    header: (_LATENCY | _THROUGHPUT)[header]
    for header in ("TTFT p50", "TTFT p95", "latency p95", "useful tok/s", "padding")
}
_CLASSES = {
    f"{name} {word}": f"classes.{name}.{word.lower()}_ms.p95"
    for name in ("short", "long")
    for word in ("TTFT", "latency")
}
_OUTCOMES = {
    "offered": "offered",
    **{name: f"outcomes.{name}" for name in ("completed", "expired", "rejected")},
    "attempts": "attempts",
    "abandoned tokens": "abandoned_share",
}


def _spell(path: str, value: float) -> str:
    """Write a figure in the unit that its name gives."""
    if "_ms" in path:
        return _time(value)
    if path.endswith("_share"):
        return percent(value)
    return _rate(value) if path.endswith("_per_s") else number(value, 0)


def _time(ms: float | None) -> str:
    if ms is None or math.isinf(ms):
        return NEVER
    if math.isnan(ms):
        return NOTHING
    value, unit = (ms, "ms") if ms < 1000 else (ms / 1000, "s")
    return f"{number(value, 0 if value >= 100 else 1)} {unit}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _lost_share(seeds: Seeds) -> float:
    return 1 - middle(seeds, "outcomes.completed") / seeds[0].offered


def _medians(title: str, columns: dict[str, str], result: GenerationResult) -> Iterator[Block]:
    rows = [
        [seeds[0].name, _rate(seeds[0].rate) if seeds[0].rate else NOTHING]
        + [_spell(path, middle(seeds, path)) for path in columns.values()]
        for seeds in by_server_and_rate(result.rows)
    ]
    yield Grid(f"{title} (simulated)", ["policy", "req/s", *columns], rows)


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


def further_figures(result: GenerationResult) -> Iterator[Block]:
    """Give the tables and the remarks that only some settings call for."""
    settings, workload = result.settings, result.workload
    assert settings and workload
    if above := settings.long_above:
        yield from _medians(f"p95 for outputs up to {above:,} tokens, and above", _CLASSES, result)
    rejected = any(row.outcomes["rejected"] for row in result.rows)
    if settings.timeout_ms or rejected:
        yield from _medians("Outcomes of all offered requests", _OUTCOMES, result)
        yield Sentence('"never": the percentile lands on a request that expired or was rejected.')
    if rejected:
        yield Sentence(
            "Rejected prompts exceed --max-num-batched-tokens and can never fit. "
            "Raise it, or use --enable-chunked-prefill."
        )
    if (workload.trace or workload.prompts) and not settings.prompt_token_ms:
        yield Sentence(
            "Reading a prompt costs no time here. Give your server's cost as --prompt-token-ms."
        )
    static = [row for row in result.rows if row.policy == "static"]
    if static and settings.as_published:
        yield Sentence(
            f"Static batches here look ahead by {settings.window_ms:g} ms, as the study's do. So "
            f"{sum(row.early_first_tokens for row in static):,} of "
            f"{sum(row.offered for row in static):,} first tokens come before their request."
        )


def published(result: GenerationResult) -> Iterator[Block]:
    def span(ends: tuple[float, float]) -> str:
        return "–".join(dict.fromkeys(map(_rate, ends)))

    rows = [
        [
            f"{each.figure}, {each.unit}",
            *map(span, (each.published, each.as_published, each.causal)),
            "yes" if each.matches else Bad("NO"),
        ]
        for each in result.published
    ]
    headers = ["figure", "published", "look-ahead", "causal", "match"]
    yield Grid("Beside the published study, over seeds (simulated)", headers, rows)
    yield Sentence(
        "The study's static batches look ahead, as ours do with --as-published. A causal one "
        "waits for its members. A match is a look-ahead figure within 3% of the published one, "
        "or within its rounding; for a lone figure, that of one seed."
    )


def highest_rates(result: GenerationResult) -> Iterator[Block]:
    rows = [
        [
            each.name,
            _rate(each.rate) if each.rate else "not even the lowest",
            _time(each.ttft_p95_ms),
            "TTFT" if each.bound_by == "ttft" else "capacity",
        ]
        for each in result.highest_rates
    ]
    limit = _time(result.highest_rates[0].ttft_limit_ms)
    title = f"Highest rate with TTFT p95 within {limit} for every seed (simulated)"
    yield Grid(title, ["policy", "req/s", "TTFT p95", "limited by"], rows)


def answer(result: GenerationResult) -> Fields:
    """The server with the highest rate, or else the best at the highest rate that was tried."""

    def figures(seeds: Seeds) -> str:
        useful = f"{middle(seeds, 'useful_tokens_per_s'):,.0f} useful tokens/s"
        if math.isinf(p95 := middle(seeds, "ttft_ms.p95")):
            return f"{seeds[0].name} loses {_lost_share(seeds):.0%} of its requests, with {useful}."
        return f"{seeds[0].name} gives a TTFT p95 of {_time(p95)} and {useful}."

    def holds(each: HighestRate) -> str:
        upto = f"up to {_rate(each.rate)} requests/s" if each.rate else "at no rate"
        return f"{each.name} holds a TTFT p95 of {_time(each.ttft_limit_ms)} {upto}."

    best, *others = ranked(result.rows)
    name, rate = best[0].name, best[0].rate
    rivals = [seeds for seeds in others if seeds[0].policy != best[0].policy] or others
    load = f"At {_rate(rate)} requests/s" if rate else "With all requests at once"
    why = f"{load}, {' '.join(map(figures, [best, *rivals[:1]]))}"
    if rates := sorted(result.highest_rates, key=lambda each: -(each.rate or 0)):
        name, why = rates[0].name, " ".join(map(holds, rates[:2]))
        best = next((seeds for seeds in others if seeds[0].name == name), best)
    lost = _lost_share(best)
    return Fields(
        "Nothing" if rates and not rates[0].rate else f"{name} (simulated)",
        why,
        f"The figures are simulated, from {counted(len(best), 'seed')}. No model was run.",
        f"{load}, {name} loses {f'{lost:.1%} of its requests' if lost else 'no request'}.",
        "Give your own server's --step-ms and --sequence-ms, and simulate again.",
    )


def _letter(request: int) -> str:
    return ascii_letters[request % len(ascii_letters)]


def slots(result: GenerationResult) -> Iterator[Block]:
    """Draw each slot as a strip of letters: those of the requests that hold it."""
    outputs = result.outputs[: len(ascii_letters)]
    named = "  ".join(f"{_letter(request)}={tokens:,}" for request, tokens in enumerate(outputs))
    yield Sentence(f"Output tokens: {named}{'' if outputs == result.outputs else ' ...'}")
    scale = math.ceil(max(result.steps.values()) / _MOST_COLUMNS)
    yield Sentence(f"A column is {counted(scale, 'step')}; - is padding, . an empty slot.", "note")
    for timeline in result.timelines:
        steps = result.steps[timeline.policy]
        strips = {seat.slot: ["."] * math.ceil(steps / scale) for seat in timeline.seats}
        for seat in timeline.seats:
            for column in range(math.ceil(seat.start / scale), math.ceil(seat.end / scale)):
                is_padding = column * scale >= seat.last_token
                strips[seat.slot][column] = "-" if is_padding else _letter(seat.request)
        rows = [[str(slot + 1), "".join(strips[slot])] for slot in sorted(strips)[:_MOST_SLOTS]]
        title = f"{timeline.policy}: {counted(steps, 'step')}"
        yield Grid(title, ["slot", "request"], rows, left=2, sketch=True)
        if more := len(strips) - len(rows):
            yield Sentence(f"and {counted(more, 'more slot')}; --json has them all", "note")


def steps_answer(result: GenerationResult) -> Fields:
    sequential, static, continuous = (result.steps[each.policy] for each in result.timelines)
    return Fields(
        f"{'continuous' if continuous < static else 'static'} (simulated)",
        f"It takes {counted(sequential, 'step')} one by one, {static:,} in static batches and "
        f"{continuous:,} in continuous batching.",
        "The steps are counted exactly, for these output lengths.",
        "This count leaves out that a fuller step takes longer.",
        "batch-budget generation simulate",
    )


_OF_A_SWEEP: list[Section[GenerationResult]] = [
    Section(setting, _EVERYWHERE),
    Section(partial(_medians, "Latency and throughput", _KEY_FIGURES), Place.FIRST_SCREEN),
    Section(partial(_medians, "Throughput", _THROUGHPUT), Place.DETAIL),
    Section(partial(_medians, "Time to first token, per token and in all", _LATENCY), Place.DETAIL),
    Section(further_figures, _EVERYWHERE),
    Section(published, _EVERYWHERE, lambda result: result.published),
    Section(highest_rates, _EVERYWHERE, lambda result: result.highest_rates),
]


def page(result: GenerationResult) -> Page[GenerationResult]:
    swept, rates = not result.steps, [each.rate for each in result.highest_rates]
    subtitle = "Simulated token generation: no model was run"
    facts = {
        "result": {"kind": result.kind, "basis": result.basis},
        "versions": result.versions,
        "server and clients": result.settings,
        "traffic": result.workload or {"outputs": result.outputs},
        "sweep": {"seeds": sorted({row.seed for row in result.rows if row.seed is not None})},
    }
    return Page(
        subject=result,
        sections=_OF_A_SWEEP if swept else [Section(slots, _EVERYWHERE)],
        charts=gallery,
        title="Token generation",
        subtitle=subtitle,
        basis=result.basis,
        source=" ".join([f"{subtitle}.", *map(str, setting(result) if swept else ())]),
        verdict=answer(result) if swept else steps_answer(result),
        mood="failed" if rates and not any(rates) else "settled",
        facts=flat_facts(facts),
        words=result.command,
    )


def show_generation(console: Console, result: GenerationResult, *, full: bool = True) -> None:
    full = full or bool(result.steps)
    shown, wrap = page(result), None if full else narrow(console)
    body = shown.at(Place.FULL if full else Place.BRIEF)
    show(console, [Sentence(shown.subtitle, "heading"), *body], wrap=wrap)
    if not full:
        say(console, MORE, "dim")
    console.print()
    show_verdict(console, shown.verdict, shown.mood == "failed", wrap)
