"""Who sits in which slot at each step, for the terminal."""

from collections import defaultdict
from itertools import pairwise
from math import ceil
from string import ascii_letters

from rich.console import Console
from rich.text import Text

from harness.core.words import counted
from harness.generation.records import GenerationResult, Seat, Timeline
from harness.report.blocks import Block, Grid, Sentence
from harness.report.text import say, table

STEPS_HEADING = "Simulated steps of token generation"
PADDING, EMPTY = "-", "."
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_MAX_COLUMNS = 100
_MAX_SLOTS = 16
_MAX_LINES = 40


def describe_outputs(result: GenerationResult) -> str:
    named = [f"{_name(i)}={tokens:,}" for i, tokens in enumerate(result.outputs[:_MAX_LINES])]
    return f"Output tokens: {'  '.join(named)}{' ...' * (len(result.outputs) > _MAX_LINES)}"


def step_counts(result: GenerationResult) -> list[Block]:
    rows = [[policy, f"{steps:,}"] for policy, steps in result.steps.items()]
    return [
        Sentence(describe_outputs(result)),
        Grid("Steps (simulated)", ("policy", "steps"), rows),
    ]


def steps_answer(result: GenerationResult) -> str:
    sequential, static, continuous = (result.steps[each.policy] for each in result.timelines)
    return (
        f"Simulated: {counted(sequential, 'step')} one by one, {static:,} in static batches and "
        f"{continuous:,} in continuous batching."
    )


def show_steps(console: Console, result: GenerationResult) -> None:
    say(console, STEPS_HEADING, "bold")
    say(console, describe_outputs(result))
    longest = max(result.steps.values())
    per_column = ceil(longest / max(10, min(_MAX_COLUMNS, console.width - 10)))
    scale = "one step" if per_column == 1 else f"{per_column:,} steps"
    say(console, f"A column is {scale}; {PADDING} is padding, {EMPTY} an empty slot.", "dim")
    for timeline in result.timelines:
        steps = result.steps[timeline.policy]
        slots: dict[int, list[Seat]] = defaultdict(list)
        for seat in timeline.seats:
            slots[seat.slot].append(seat)
        shown = [slots[slot] for slot in sorted(slots)[:_MAX_SLOTS]]
        console.print()
        say(console, f"{timeline.policy}: {counted(steps, 'step')}", "bold")
        for slot, seats in enumerate(shown, 1):
            strip = Text(f"slot {slot:<3}")
            for step in range(0, steps, per_column):
                strip.append(*_mark(seats, step))
            console.print(strip)
        if len(slots) > len(shown):
            say(console, f"and {len(slots) - len(shown):,} more slots; --json has them all", "dim")
        elif timeline.policy != "sequential":
            _show_seating(console, timeline, shown)
    console.print()
    say(console, steps_answer(result), "bold")


def _show_seating(console: Console, timeline: Timeline, slots: list[list[Seat]]) -> None:
    """The exact seating: a line for each step of a short run, or else for each change."""
    changes = sorted({0} | {round(t) for s in timeline.seats for t in (s.last_token, s.end)})
    if changes[-1] <= 12:
        changes = list(range(changes[-1] + 1))
    lines = [
        [f"{end:,}" if end == start + 1 else f"{start + 1:,}–{end:,}"]
        + [_cell(seats, start) for seats in slots]
        for start, end in pairwise(changes[: _MAX_LINES + 1])
    ]
    console.print()
    console.print(table(["step", *(f"slot {n}" for n in range(1, len(slots) + 1))], lines))
    if len(changes) > _MAX_LINES + 1:
        say(console, "and so on; --json has every seat", "dim")


def _sitter(seats: list[Seat], step: int) -> Seat | None:
    return next((seat for seat in seats if seat.start <= step < seat.end), None)


def _cell(seats: list[Seat], step: int) -> str:
    if (seat := _sitter(seats, step)) is None:
        return EMPTY
    return _name(seat.request) if step < seat.last_token else PADDING


def _mark(seats: list[Seat], step: int) -> tuple[str, str]:
    seat = _sitter(seats, step)
    style = "dim" if seat is None else _COLOURS[seat.request % len(_COLOURS)]
    return _cell(seats, step)[0], style


def _name(request: int) -> str:
    lap, letter = divmod(request, len(ascii_letters))
    return ascii_letters[letter] + (str(lap + 1) if lap else "")
