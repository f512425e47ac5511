"""Why a request was slow: each policy's slowest, with where their time went."""

from collections.abc import Iterator
from dataclasses import replace

from harness.analysis.delays import PARTS, largest_part
from harness.analysis.runs import Run, by_load, typical_run
from harness.analysis.summary import Summary
from harness.core.request import Outcome
from harness.report.blocks import Block, Grid, RequestLink, Sentence
from harness.report.text import NOTHING, number, shorten
from harness.report.words.advice import ending

_MEMBERS_IN_A_CELL, _MEMBERS_IN_DETAILS = 3, 64
_LONGEST_ID = 40


def slowest_table(summary: Summary, scenario: int) -> Grid:
    """From the runs that the timeline draws."""
    rows, links, split = [], [], False
    for policy, runs in summary.runs_at(scenario):
        run = typical_run(runs)
        split = split or run.delays_ns is not None
        for index in run.slowest:
            rows.append([policy.label, *_cells(run, index)])
            links.append(RequestLink(run.trial.policy, index, _details(run, index)))
    headers = ("policy", "request", "class", "batch", "cause", "total", *PARTS)
    kept = range(len(headers)) if split else (0, 1, 2, 4, 5)
    return Grid(
        "Slowest requests, ms",
        [headers[n] for n in kept],
        [[row[n] for n in kept] for row in rows],
        left=5 if split else 4,
        links=links,
    )


def tables(summary: Summary) -> Iterator[Block]:
    for place, scenario in summary.loads.items():
        table = slowest_table(summary, place)
        yield replace(table, title=f"{table.title}: {scenario.name}")


def worst_requests(summary: Summary) -> list[Sentence]:
    """The slowest of all; and that of the policy to run, where it is another."""
    runs = [typical_run(runs) for each in summary.contenders for runs in by_load(each.runs)]
    runs = [run for run in runs if run.slowest]
    if not runs:
        return []
    worst = max(runs, key=_badness)
    told = f"Slowest: under {_worst_of(summary, worst)}."
    if own := [run for run in runs if run.trial.policy == summary.chosen != worst.trial.policy]:
        told += f" Under {_worst_of(summary, max(own, key=_badness))}."
    if any(len(each.timed_runs) > len(summary.loads) for each in summary.contenders):
        told += " This covers each policy's median run."
    return [Sentence(told)]


def _badness(run: Run) -> tuple[bool, float]:
    index = run.slowest[0]
    return run.trial.outcome[index] is not Outcome.COMPLETED, run.took_ms(index)


def _worst_of(summary: Summary, run: Run) -> str:
    index, scenario = run.slowest[0], run.scenario
    about = scenario.class_name[index] + f", {scenario.name}" * (len(summary.loads) > 1)
    told = f"request {shorten(scenario.id[index], _LONGEST_ID)} ({about}) {_ending(run, index)}"
    if run.delays_ns is not None and run.delays_ns[index].any():
        part, share = largest_part(run.delays_ns, [index])
        told += f", {share:.0%} of it {part}"
    return f"{summary.labels[run.trial.policy]}, {told}"


def _ending(run: Run, index: int) -> str:
    outcome, took = run.trial.outcome[index], f"{number(run.took_ms(index))} ms"
    if outcome is Outcome.COMPLETED:
        return f"took {took}"
    verb = "was " * (outcome in (Outcome.REJECTED, Outcome.UNFINISHED))
    return f"{verb}{ending(outcome, run.trial.reason[index])} after {took}"


def _cells(run: Run, index: int) -> list[str]:
    delays, outcome = run.delays_ns, run.trial.outcome[index]
    cause = "the server" if delays is None else largest_part(delays, [index])[0]
    return [
        shorten(run.scenario.id[index], _LONGEST_ID),
        shorten(run.scenario.class_name[index], _LONGEST_ID),
        _batch(run, index, _MEMBERS_IN_A_CELL) or NOTHING,
        cause if outcome is Outcome.COMPLETED else ending(outcome, run.trial.reason[index]),
        *map(number, (run.took_ms(index), *run.parts_ms(index).values())),
    ]


def _batch(run: Run, index: int, most: int) -> str | None:
    """Numbered from 0, as in the CSV."""
    place, batch = run.trial.batch[index], run.trial.batch_of(index)
    if batch is None:
        return None
    others = [member for member in batch.members if member != index]
    names = ", ".join(shorten(run.scenario.id[member], _LONGEST_ID) for member in others[:most])
    more = f" and {len(others) - most:,} more" if len(others) > most else ""
    return f"#{place}, with {names}{more}" if others else f"#{place}, alone"


def _details(run: Run, index: int) -> str:
    scenario = run.scenario
    name, class_name = (shorten(c[index], _LONGEST_ID) for c in (scenario.id, scenario.class_name))
    told = f"Request {name} ({class_name}, {scenario.length[index]:,} tokens) {_ending(run, index)}"
    if run.delays_ns is None:
        return f"{told}. A client cannot see where the time went."
    spent = run.parts_ms(index).items()
    told += f": {', '.join(f'{number(ms)} ms {part}' for part, ms in spent)}."
    batch = _batch(run, index, _MEMBERS_IN_DETAILS)
    return f"{told} It ran in batch {batch}." if batch else f"{told} It never joined a batch."
