"""`generation steps` and `generation simulate`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli.flags import flag, panel
from harness.cli.output import Force, Full, Json, output, progress, remark

if TYPE_CHECKING:
    from harness.tools.generation.records import GenerationResult

app = typer.Typer(help="Simulate static against continuous batching for token generation.")

_sweep, _traffic, _server, _clients = map(panel, ("Sweep", "Traffic", "Server", "Clients"))


@app.command()
def steps(
    outputs: Annotated[
        str, flag("Each request's output tokens, with commas between.")
    ] = "20,200,30,25,180,40,15,35",
    slots: Annotated[int, flag("How many requests run at once.")] = 4,
    out: Annotated[Path | None, flag("Store the result in this folder.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Count steps one by one, in static batches and in continuous batching, and draw the slots."""
    from harness.measuring.records.store import result_folder
    from harness.tools.generation.sweep import count_steps

    with result_folder(out, "generation", force) if out else nullcontext() as folder:
        _deliver(count_steps(outputs, slots, sys.argv[1:]), folder, as_json)


@app.command()
def simulate(
    context: typer.Context,
    policy: Annotated[
        list[str] | None, _sweep("sequential, static or continuous. Repeatable. All by default.")
    ] = None,
    max_batch: Annotated[
        list[int] | None,
        _sweep(
            "Slots. Repeatable. By default 8 and 32 for static, and 32 for continuous.",
            "--max-batch",
            "--max-num-seqs",
        ),
    ] = None,
    rate: Annotated[
        list[float] | None,
        _sweep("Requests a second. Repeatable. By default 0.2, 0.8, 1 and 1.5, or a trace's own."),
    ] = None,
    seed: Annotated[list[int] | None, _sweep("Repeatable. By default 101, 202 and 303.")] = None,
    ttft_limit_ms: Annotated[
        float | None, _sweep("Also find the highest rate whose TTFT p95 holds this limit.")
    ] = None,
    requests: Annotated[
        int | None, _traffic("Requests in each run. By default 300, or all of a trace.")
    ] = None,
    outputs: Annotated[
        str | None,
        _traffic(
            "Output lengths: 200, mixed:60=0.8,500=0.2, lognormal:median=145,sigma=0.6 or "
            "histogram:FILE. By default the study's."
        ),
    ] = None,
    prompts: Annotated[
        str | None, _traffic("Prompt lengths, written as for --outputs. None by default.")
    ] = None,
    trace: Annotated[
        str | None, _traffic("Real arrivals with prompt and output lengths (Azure, Mooncake).")
    ] = None,
    step_ms: Annotated[float, _server("The fixed cost of a step.")] = 15.0,
    sequence_ms: Annotated[float, _server("What each occupied slot adds to a step.")] = 1.2,
    prompt_token_ms: Annotated[float, _server("What each prompt token adds to a step.")] = 0.0,
    window_ms: Annotated[float, _server("How long a static batch waits to fill.")] = 150.0,
    max_num_batched_tokens: Annotated[
        int | None, _server("The token budget of a step. No limit by default.")
    ] = None,
    enable_chunked_prefill: Annotated[
        bool, _server("Read a prompt in pieces. Without it, one over the budget is rejected.")
    ] = True,
    long_above: Annotated[
        int | None, _server("Also try separate pools, the long one for outputs above this.")
    ] = None,
    long_slots: Annotated[
        int | None, _server("The long pool's slots in continuous batching. Half by default.")
    ] = None,
    as_published: Annotated[
        bool, _server("Let static batches look ahead, as the study's do.", "--as-published")
    ] = False,
    timeout_ms: Annotated[
        float | None, _clients("Give up on an output that is not whole by then.")
    ] = None,
    retries: Annotated[int, _clients("How often to ask again after a timeout.")] = 0,
    backoff_ms: Annotated[float, _clients("The pause before a retry; it doubles each time.")] = 0.0,
    abort_on_timeout: Annotated[
        bool, _clients("The server drops work whose client has gone.", "--abort-on-timeout")
    ] = False,
    out: Annotated[Path | None, flag("The result's folder. By default a new one in runs/.")] = None,
    force: Force = False,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Sweep rates, seeds, policies and batch limits. With no flags, run the published study."""
    from harness.measuring.records.store import result_folder
    from harness.tools.generation.records import ServerSettings
    from harness.tools.generation.sweep import plan_servers, sweep
    from harness.tools.generation.traffic import plan_traffic

    settings = ServerSettings(
        **{name: context.params[name] for name in ServerSettings.__struct_fields__}
    )
    servers = plan_servers(settings, policy or (), max_batch or ())
    with result_folder(out, "generation", force) as folder:
        traffic = plan_traffic(trace, rate or (), seed or (), requests, outputs, prompts)
        with progress("Simulating") as update:
            result = sweep(servers, traffic, ttft_limit_ms, sys.argv[1:], update)
        _deliver(result, folder, as_json, full)


def _deliver(
    result: "GenerationResult", folder: Path | None, as_json: bool, full: bool = True
) -> None:
    from harness.measuring.display.exports import export
    from harness.measuring.records.store import write_record
    from harness.tools.generation.report import page, show_generation

    if folder is not None:
        write_record(folder, result)
        remark(f"Result: {folder}")
        export(page(result), folder / "report.html")
        remark(f"Report: {folder / 'report.html'}")
    with output(as_json) as out:
        show_generation(out.console, result, full=full)
        out.document(lambda: result)
