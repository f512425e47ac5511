"""The report of a token-generation result: its sections in order, and how the terminal shows it."""

from rich.console import Console

from harness.analysis.provenance import Facts, flat_facts
from harness.generation import sections, slots
from harness.generation.charts import gallery
from harness.generation.ranking import server_name
from harness.generation.records import GenerationResult
from harness.report.blocks import Sentence
from harness.report.formats.terminal import MORE, narrow, show
from harness.report.page import Page, Place, Section
from harness.report.text import say

_EVERYWHERE = Place.BRIEF | Place.DETAIL
_OF_STEPS: list[Section[GenerationResult]] = [Section(slots.step_counts, Place.FIGURES)]
_OF_A_SWEEP: list[Section[GenerationResult]] = [
    Section(sections.setting, _EVERYWHERE),
    Section(sections.key_figures, Place.BRIEF),
    Section(sections.throughput_and_latency, Place.DETAIL),
    Section(sections.classes, _EVERYWHERE),
    Section(sections.outcomes, _EVERYWHERE),
    Section(sections.published, _EVERYWHERE),
    Section(sections.highest_rates, _EVERYWHERE),
    Section(sections.notes, _EVERYWHERE),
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
        verdict=f"Simulated: {sections.answer(result)}" if swept else slots.steps_answer(result),
        mood="settled",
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
    say(console, shown.verdict, "bold", wrap=wrap)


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
