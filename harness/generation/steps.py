"""Steps counted on the engine that `simulate` uses: all requests at once, a step a millisecond."""

from harness.core.errors import InputError
from harness.generation.clients import Prompt
from harness.generation.engine import Decoder
from harness.generation.metrics import simulate, timeline
from harness.generation.records import GenerationResult, Serving
from harness.generation.servers import POLICIES
from harness.generation.traffic import Offer
from harness.machine.provenance import versions
from harness.workloads.generate import check_range
from harness.workloads.trace import MAX_TOKENS

_UNIT_STEPS = Serving(step_ms=1, sequence_ms=0, window_ms=0)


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
    offer = Offer([Prompt(0, 0, tokens) for tokens in outputs])
    steps: dict[str, int] = {}
    timelines = []
    for policy in POLICIES:
        size = 1 if policy == "sequential" else slots
        row, attempts = simulate(Decoder(policy, size, _UNIT_STEPS), offer)
        steps[policy] = row.steps
        timelines.append(timeline(row, attempts, "steps"))
    return GenerationResult(
        command=command,
        outputs=outputs,
        steps=steps,
        timelines=timelines,
        versions=versions(["batch-budget"]),
    )
