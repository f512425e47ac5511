"""`generation steps` and `generation simulate`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from harness.cli.flags import Group
from harness.cli.output import Force, Full, Output, Shown, progress, remark
from harness.measuring.records.store import result_folder, write_record
from harness.tools.generation.records import GenerationResult, ServerSettings


def steps(
    shown: Shown,
    outputs: Annotated[
        str, "Each request's output tokens, with commas between."
    ] = "20,200,30,25,180,40,15,35",
    slots: Annotated[int, "How many requests run at once."] = 4,
    out: Annotated[Path | None, "Store the result in this folder."] = None,
    force: Force = False,
) -> None:
    """Count steps one by one, in static batches and in continuous batching, and draw the slots."""
    from harness.tools.generation.sweep import count_steps

    with result_folder(out, "generation", force) if out else nullcontext() as folder:
        _deliver(count_steps(outputs, slots, sys.argv[1:]), folder, shown)


def simulate(
    *,
    policy: Annotated[
        list[str] | None, "sequential, static or continuous. Repeatable. All by default."
    ] = None,
    max_batch: Annotated[
        list[int] | None,
        "Slots. Repeatable. By default 8 and 32 for static, and 32 for continuous.",
        "--max-batch",
        "--max-num-seqs",
    ] = None,
    rate: Annotated[
        list[float] | None,
        "Requests a second. Repeatable. By default 0.2, 0.8, 1 and 1.5, or a trace's own.",
    ] = None,
    seed: Annotated[list[int] | None, "Repeatable. By default 101, 202 and 303."] = None,
    ttft_limit_ms: Annotated[
        float | None, "Also find the highest rate whose TTFT p95 holds this limit."
    ] = None,
    requests: Annotated[int | None, "In each run. By default 300, or all of a trace."] = None,
    outputs: Annotated[
        str | None,
        "Output lengths: 200, mixed:60=0.8,500=0.2, lognormal:median=145,sigma=0.6 or "
        "histogram:FILE. By default the study's.",
    ] = None,
    prompts: Annotated[str | None, "Prompt lengths, if any, written as for --outputs."] = None,
    trace: Annotated[
        str | None, "Real arrivals with prompt and output lengths (Azure, Mooncake)."
    ] = None,
    settings: Annotated[ServerSettings, "The server and its clients"],
    out: Annotated[Path | None, "The result's folder. By default a new one in runs/."] = None,
    force: Force = False,
    full: Full = False,
    shown: Shown,
) -> None:
    """Sweep rates, seeds, policies and batch limits. With no flags, run the published study."""
    from harness.tools.generation.sweep import plan_servers, sweep
    from harness.tools.generation.traffic import plan_traffic

    servers = plan_servers(settings, policy or (), max_batch or ())
    with result_folder(out, "generation", force) as folder:
        traffic = plan_traffic(trace, rate or (), seed or (), requests, outputs, prompts)
        with progress("Simulating") as update:
            result = sweep(servers, traffic, ttft_limit_ms, sys.argv[1:], update)
        _deliver(result, folder, shown, full)


def _deliver(
    result: GenerationResult, folder: Path | None, shown: Output, full: bool = True
) -> None:
    from harness.measuring.display.exports import export
    from harness.tools.generation.report import page, show_generation

    if folder is not None:
        write_record(folder, result)
        remark(f"Result: {folder}")
        export(page(result), folder / "report.html")
        remark(f"Report: {folder / 'report.html'}")
    show_generation(shown.console, result, full=full)
    shown.document(lambda: result)


GROUP = Group(
    "Simulate token generation. No model runs.",
    {"Commands": {"steps": steps, "simulate": simulate}},
)
