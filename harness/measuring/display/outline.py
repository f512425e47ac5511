"""What the report of a result says, in order, and where. A new section is one more entry."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from harness.measuring.display import story, tables, vectors
from harness.measuring.display.charts import gallery
from harness.measuring.records.provenance import facts, method_of
from harness.measuring.records.result import Result
from harness.measuring.verdict.advice import advice, next_steps
from harness.measuring.verdict.answer import fields, other_traffic
from harness.measuring.verdict.summary import Summary
from harness.measuring.verdict.warnings import ASIDE, caveats
from harness.report.page import Block, Page, Place, Section, Sentence, warn
from harness.report.text import per_second
from harness.system.messages import counted

_FAULTS = {"raise": "raises an error", "die": "dies", "stall": "stalls"}
_METHODS = {
    "interleaved": " Policies took turns, and other programs' CPU time is left out.",
    "real-time": " Each trial ran whole, in real time, on the wall clock.",
    "alternated": " The servers took turns in short blocks, and latency is in real time.",
    "simulated": "",
}
_compares = attrgetter("compares")


def _setting(summary: Summary) -> Iterator[Block]:
    """Say on what, and how, the result was made."""
    result, loads = summary.result, list(summary.loads.values())
    provenance, conditions = result.provenance, result.plan.conditions
    parts = [f"manifest {provenance.manifest['name']}"] if provenance.manifest else []
    replica = f"{counted(conditions.workers, 'worker')} × {counted(conditions.threads, 'thread')}"
    if any(policy.workers or policy.variant for policy in result.plan.policies):
        replica += " unless a spec says otherwise"
    parts.append("as a client" if any(t.batches is None for t in result.trials) else replica)
    if (rounds := len({trial.round for trial in result.trials})) > 1:
        parts.append(f"medians of {'' if result.plan.repeats else 'up to '}{rounds} rounds")
    verb = "Measured on" if result.basis == "measured" else "Predicted for"
    how = "" if summary.verifies else _METHODS[method_of(result)[0]]
    told = f"{verb} {provenance.cpu}: {', '.join(parts)}.{how}"
    if len(loads) == 1 and not summary.verifies and result.trials:
        told = f"{tables.describe_scenario(loads[0])}. {told}"
    yield Sentence(told, "note")


def _remedies(summary: Summary) -> Iterator[Block]:
    for each in (*next_steps(summary), *advice(summary)):
        why = f"Under {each.policy}, {each.symptom}: {each.mechanism}."
        yield Sentence(f"For {each.policy}, {each.change}.", "step", why)


def _injected(summary: Summary) -> Iterator[Block]:
    conditions = summary.result.plan.conditions
    flags = [f"--inject {conditions.inject}"] if conditions.inject else []
    flags += [f"a worker {_FAULTS[f.kind]} at {f.at_ms:,g} ms (--fault)" for f in conditions.faults]
    if flags:
        yield Sentence(f"A failure was injected on purpose: {'; '.join(flags)}.", "warning")


def _gates_matter(summary: Summary) -> bool:
    failed = any(contender.failures for contender in summary.contenders)
    return summary.compares and (failed or summary.result.plan.limits is not None)


def _warnings(place: Place) -> Section[Summary]:
    return Section(lambda s: [warn(each.text) for each in caveats(s) if each.place == place], place)


_OPENING: list[Section[Summary]] = [
    Section(_setting, Place.BRIEF, lambda summary: "verifications" not in summary.result.parts),
    Section(_setting, Place.DETAIL),
    Section(tables.measurements, Place.FIRST_SCREEN | Place.FULL, _compares),
    Section(tables.distances, Place.FIRST_SCREEN | Place.FULL),
    Section(tables.loads, Place.DETAIL, _compares),
    Section(tables.comparisons, Place.DETAIL, _compares),
]
_REST: list[Section[Summary]] = [
    Section(story.slowest_tables, Place.FULL | Place.SLOWEST, _compares),
    Section(tables.gates, Place.FULL, _gates_matter),
    Section(tables.gates, Place.GATES, lambda summary: summary.compares or summary.verifies),
    Section(_remedies, Place.FULL | Place.ADVICE),
    Section(vectors.mismatches, Place.TERMINAL | Place.WARNINGS),
    _warnings(Place.FULL | Place.WARNINGS),
    _warnings(ASIDE),
    Section(other_traffic, Place.TERMINAL | Place.VERDICT),
    Section(_injected, Place.TERMINAL | Place.VERDICT),
    _warnings(Place.TERMINAL | Place.VERDICT),
]


def _describe_source(result: Result) -> str:
    """Name what a result was made with, each thing once."""
    policies = range(len(result.plan.policies))
    loads = [each for each in result.scenarios if each.role == "load"]
    rates = [per_second(each.rate_per_s) for each in loads if each.rate_per_s and result.trials]
    named: dict[str, Sequence[str | None]] = {
        "Trace": [each.trace for each in loads],
        "Requests a second": rates,
        "Model": [(result.provenance_of(n).manifest or {}).get("name") for n in policies],
        "Engine": [result.engine_of(n) for n in policies],
        "Machine": [f"{result.provenance.cpu}, {result.provenance.cpus:g} CPUs"],
    }
    told = [
        f"{topic}: {', '.join(dict.fromkeys(filter(None, names)))}."
        for topic, names in named.items()
        if any(names)
    ]
    return " ".join([f"{result.basis.capitalize()}, {result.provenance.created[:10]}.", *told])


def page(summary: Summary) -> Page[Summary]:
    result, (method, clock) = summary.result, method_of(summary.result)
    undecided = summary.answer.decision == "inconclusive"
    undecided |= any(tool.falls_short(summary) for tool in summary.tools)
    traces = ", ".join(dict.fromkeys(load.trace for load in summary.loads.values()))
    added = [section for tool in summary.tools for section in tool.sections]
    closing = [section for tool in summary.tools for section in tool.closing]
    return Page(
        subject=summary,
        sections=[*_OPENING, *added, *_REST, *closing],
        charts=next((tool.gallery for tool in summary.tools if tool.gallery), gallery),
        title=f"{result.kind.capitalize()}: {traces}" if traces else result.kind,
        subtitle=f"{result.provenance.cpu} · {result.provenance.created[:10]} · "
        f"{method}, {clock} clock",
        basis=result.basis,
        source=_describe_source(result),
        verdict=fields(summary),
        mood="failed" if summary.failed else "open" if undecided else "settled",
        facts=facts(result),
        words=result.command,
    )
