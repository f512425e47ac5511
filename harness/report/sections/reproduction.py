"""The published figures beside ours, and the article's sketch for real batches."""

import math
from collections.abc import Iterator
from itertools import zip_longest

from harness.analysis import reproduction as article
from harness.analysis.reproduction import POLICIES, replicate
from harness.analysis.runs import Run, equalities, typical_run
from harness.analysis.summary import Summary
from harness.report.blocks import Block, Grid, Sentence
from harness.report.text import NOTHING, Bad, Good, difference, number, percent
from harness.report.words.reproduction import load_in_words, tell_claims

_NAMES = {
    "completed": "completed, of 64",
    "used_positions": "used positions",
    "occupied_positions": "occupied positions",
    "padding_share": "padding share",
    "mean_batch_size": "mean batch",
}
_HELD = {True: Good("held"), False: Bad("did not hold"), None: "cannot tell"}
_POSITIONS_A_MARK = 12
_SKETCHED_REQUESTS = 8


def headline(summary: Summary) -> Iterator[Block]:
    if (found := replicate(summary)) is None:
        return
    held = f"{sum(map(bool, found.held.values()))} of its {len(found.held)} findings held"
    if differing := [_NAMES[figure.name] for figure in found.exact if not figure.matches]:
        told = f"The article's figures did not reproduce ({'; '.join(differing)}), and {held}."
        yield Sentence(told, "failure")
    else:
        _, fixed, _, buckets = next(f.virtual for f in found.exact if f.name == "padding_share")
        padding = f"{fixed:.2%} padding under fixed, and {buckets:.2%} under buckets"
        yield Sentence(f"The article's figures reproduced: {padding}. Here, {held}.")


def beside_the_article(summary: Summary) -> Iterator[Block]:
    """The published policies' figures over ours, and any finding that did not hold."""
    if (found := replicate(summary)) is None:
        return
    rows, spelt = [], [_spell(figure) for figure in found.exact]
    for place, policy in enumerate(POLICIES):
        if (published_wait := article.LONGEST_WAIT_MS[place]) is not None:
            published, virtual, measured = ([each[n][place] for each in spelt] for n in range(3))
            rows.append([f"{policy}, article", *published, number(published_wait)])
            rows.append([f"{policy}, here", *measured, number(found.longest_wait_ms[place])])
            if virtual != measured:  # The virtual clock decides whether the figures reproduced.
                rows.append([f"{policy}, virtual", *virtual, NOTHING])
    title = "Beside the published experiment, from real-time trials on the wall clock"
    yield Grid(title, ["policy", *_NAMES.values(), "longest wait, ms"], rows)
    yield from headline(summary)
    for claim, held, evidence in tell_claims(found):
        if not held:
            yield Sentence(f"{claim}: {_HELD[held]}; {evidence}.")


def figures(summary: Summary) -> Iterator[Block]:
    if (found := replicate(summary)) is None:
        return
    yield Sentence("Beside the published experiment", "heading")
    rows, unpublished = [], POLICIES.index("longest")
    for figure in found.exact:
        published, virtual, measured = _spell(figure)
        published[unpublished] = f"({published[unpublished]})"
        rows += [
            [_NAMES[figure.name], "published", *published, ""],
            ["", "virtual clock", *virtual, Good("match") if figure.matches else Bad("DIFFER")],
            ["", "measured", *measured, ""],
        ]
    title = "Figures that must match on any machine (bracketed: not published, our arithmetic)"
    yield Grid(title, ("figure", "source", *POLICIES, ""), rows, left=2)

    columns = [_sketch(typical_run(runs)) for runs in article.real_time_runs(summary)[1:]]
    title = (
        f"The first burst's batches (█ used, · padding; a mark is {_POSITIONS_A_MARK} positions)"
    )
    lines = list(zip_longest(*columns, fillvalue=""))
    yield Grid(title, summary.labels[1:], lines, left=len(columns), sketch=True)

    differences = [
        max(equality.max_abs_diff or 0 for equality in equalities(contender.runs))
        for contender in summary.contenders
    ]
    rows = [
        ["queue age max, ms", "published", *map(number, article.LONGEST_WAIT_MS)],
        ["", "measured", *map(number, found.longest_wait_ms)],
        ["largest difference", "published", *map(difference, article.LARGEST_DIFFERENCE)],
        ["", "measured", *map(difference, differences)],
    ]
    title = "Figures that depend on the machine, in real time"
    yield Grid(title, ("figure", "source", *POLICIES), rows, left=2)


def load(summary: Summary) -> Iterator[Block]:
    if found := replicate(summary):
        yield Sentence(load_in_words(found))


def claims(summary: Summary) -> Iterator[Block]:
    if found := replicate(summary):
        rows = [[claim, _HELD[held], evidence] for claim, held, evidence in tell_claims(found)]
        yield Grid("The article's findings", ("finding", "here", "evidence"), rows, left=3)


def _spell(figure: article.ExactFigure) -> list[list[str]]:
    """For each policy: as published, on the virtual clock, and as measured."""
    spell = percent if figure.name == "padding_share" else number
    digits = 2 if figure.name in ("padding_share", "mean_batch_size") else 0
    sources = (figure.published, figure.virtual, figure.measured)
    return [[spell(value, digits) for value in values] for values in sources]


def _sketch(run: Run) -> list[str]:
    lines: list[str] = []
    for batch in run.trial.batches or ():
        if min(batch.members) < _SKETCHED_REQUESTS:
            for index in batch.members:
                length = run.scenario.length[index]
                used, width = (
                    math.ceil(n / _POSITIONS_A_MARK) for n in (length, batch.width or length)
                )
                lines.append("█" * used + "·" * (width - used))
            lines.append("")
    return lines[:-1]
