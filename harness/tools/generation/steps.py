"""`generation steps`: counting steps with all requests at once, and drawing each slot's use."""

from collections import defaultdict
from itertools import pairwise
from math import ceil
from string import ascii_letters

from rich.console import Console
from rich.text import Text

from harness.measuring.records.provenance import versions
from harness.report.page import Block, Fields, Grid, Sentence
from harness.report.terminal import show_verdict
from harness.report.text import say, table
from harness.system.checks import check_range
from harness.system.errors import InputError
from harness.system.messages import counted
from harness.tools.generation.engine import Decoder, make_timeline, simulate
from harness.tools.generation.records import GenerationResult, Seat, ServerSettings, Timeline
from harness.tools.generation.sweep import POLICIES
from harness.tools.generation.traffic import OfferedTraffic, Prompt
from harness.traces.trace import MAX_TOKENS

_UNIT_STEPS = ServerSettings(step_ms=1, sequence_ms=0, window_ms=0)
STEPS_HEADING = "Simulated steps of token generation"
PADDING, EMPTY = "-", "."
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_MAX_COLUMNS = 100
_MAX_SLOTS = 16
_MAX_LINES = 40


def count_steps(outputs_text: str, slots: int, command: list[str]) -> GenerationResult:
    try:
        outputs = [int(word) for word in outputs_text.split(",")]
    except ValueError:
        raise InputError(
            f"--outputs {outputs_text!r} is not a list of token counts. "
            "Give whole numbers with commas between them, as in 20,200,30."
        ) from None
    for tokens in outputs:
        check_range("--outputs", tokens, 1, MAX_TOKENS)
    check_range("--slots", slots, 1, 1e9)
    offer = OfferedTraffic([Prompt(0, 0, tokens) for tokens in outputs])
    steps: dict[str, int] = {}
    timelines = []
    for policy in POLICIES:
        size = 1 if policy == "sequential" else slots
        row, attempts = simulate(Decoder(policy, size, _UNIT_STEPS), offer)
        steps[policy] = row.steps
        timelines.append(make_timeline(row, attempts, "steps"))
    return GenerationResult(
        command=command,
        outputs=outputs,
        steps=steps,
        timelines=timelines,
        versions=versions(["batch-budget"]),
    )


def describe_outputs(result: GenerationResult) -> str:
    named = [f"{_name(i)}={tokens:,}" for i, tokens in enumerate(result.outputs[:_MAX_LINES])]
    return f"Output tokens: {'  '.join(named)}{' ...' if result.outputs[_MAX_LINES:] else ''}"


def step_counts(result: GenerationResult) -> list[Block]:
    rows = [[policy, f"{steps:,}"] for policy, steps in result.steps.items()]
    return [
        Sentence(describe_outputs(result)),
        Grid("Steps (simulated)", ("policy", "steps"), rows),
    ]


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
    show_verdict(console, steps_answer(result), False, None)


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
