"""Why a request was slow: each policy's slowest, with where their time went."""

from collections.abc import Iterator
from dataclasses import replace

from harness.measuring.metrics.delays import PHASES, largest_part
from harness.measuring.metrics.runs import Run, ending, typical_run
from harness.measuring.verdict.summary import Summary
from harness.report.page import Block, Grid, RequestLink
from harness.report.text import NOTHING, number, shorten
from harness.scheduling.request import Outcome

_MEMBERS_IN_A_CELL, _MEMBERS_IN_DETAILS = 3, 64
_LONGEST_ID = 40


def slowest_table(summary: Summary, scenario: int) -> Grid:
    """Tabulate each policy's slowest requests, from the runs that the timeline draws."""
    rows, links, split = [], [], False
    for policy, runs in summary.runs_at(scenario):
        run = typical_run(runs)
        split = split or run.delays_ns is not None
        for index in run.slowest:
            rows.append([policy.label, *_cells(run, index)])
            links.append(RequestLink(run.trial.policy, index, _details(run, index)))
    headers = ("policy", "request", "class", "batch", "cause", "total", *PHASES)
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
    """Name a request's batch and its company. Batches count from 0, as in the CSV."""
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
