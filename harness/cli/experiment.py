"""The commands that run an experiment: the typed flags go in, and its result is shown."""

import sys
from importlib import import_module
from typing import Any

import typer

from harness.cli.options.flags import Function, with_options
from harness.cli.output import Full, Json, output, remark
from harness.cli.progress import progress
from harness.core.progress import Observer

EXPERIMENTS = {
    "reproduce": "Run the published experiment, and show it beside the published figures.",
    "run": "Measure policies, or servers, on a trace, and say which to run.\n\n"
    "With no --policy or --url it compares single, fixed, longest and buckets.",
    "verify": "Check that each request gets its own vector.\n\n"
    "By default: distinct texts on both sides of every lane bound, under every built-in policy. "
    "Your own batcher, as --function or --url, gets callers who leave, refused and repeated "
    "texts, and large calls. Use --url only on a server that you may overload.",
    "review": "Take policies through the four release gates, at four loads.\n\n"
    "The baseline (single, unless --policy is given), longest, fixed and buckets always take part.",
    "simulate": "Predict what `run` would measure, on a virtual clock.",
    "capacity": "Find the highest load at which each policy holds the limits.",
    "tune": "Search policies, workers and threads on half a trace, and confirm on the other, "
    "for real.",
}


def experiment_command(kind: str) -> Function:
    def command(typed: dict[str, Any], full: Full = False, as_json: Json = False) -> None:
        from harness.experiments.result import show_result

        job = getattr(import_module(f"harness.experiments.{kind}"), kind)
        with output(as_json) as out:
            with progress("Running") as advance:
                result = job.carry_out(typed, Observer(remark, advance), sys.argv[1:])
            show_result(out.console, result, full=full, logged=as_json)
            out.document(result.to_dict)
        raise typer.Exit(int(result.failed))

    command.__doc__ = EXPERIMENTS[kind]
    return with_options(kind)(command)
