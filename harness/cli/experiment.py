"""The commands that run an experiment: the typed flags go in, and its result is shown."""

import shlex
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import typer

from harness.cli.options.flags import Function, with_options
from harness.cli.output import Full, Json, Output, output, remark
from harness.cli.progress import progress
from harness.core.progress import Observer
from harness.report.text import say

if TYPE_CHECKING:
    from harness.experiments.result import ExperimentResult

EXPERIMENTS = {
    "reproduce": "Run the published experiment, and show it beside the published figures.",
    "run": "Measure policies, or servers, on a trace, and say which to run.\n\n"
    "With no --policy or --url it compares single, fixed, longest and buckets.",
    "verify": "Check that each request gets its own vector.\n\n"
    "By default: distinct texts on both sides of every lane bound, under every built-in policy. "
    "A server gets them in single and multi-input calls at once.",
    "review": "Take policies through the four release gates, at three loads.\n\n"
    "The baseline (single, unless --policy is given), longest, fixed and buckets always take part.",
    "simulate": "Predict what `run` would measure, on a virtual clock.",
    "capacity": "Find the highest load at which each policy holds the limits.",
    "tune": "Search policies, workers and threads on half a trace, and confirm on the other, "
    "for real.",
}


def experiment_command(kind: str) -> Function:
    def command(typed: dict[str, Any], full: Full = False, as_json: Json = False) -> None:
        job = getattr(import_module(f"harness.experiments.{kind}"), kind)
        with output(as_json) as out:
            with progress("Running") as advance:
                result = job.carry_out(typed, Observer(remark, advance), sys.argv[1:])
            present(out, result, full)
        raise typer.Exit(int(result.failed))

    command.__doc__ = EXPERIMENTS[kind]
    return with_options(kind)(command)


def present(out: Output, result: "ExperimentResult", full: bool) -> None:
    from harness.report.formats.terminal import narrow, show
    from harness.report.sections.brief import brief
    from harness.report.sections.outline import outline

    # Under --json the text goes to a script's log, where a sentence is searched for on one line.
    wrap = None if full or out.is_json else narrow(out.console)
    show(out.console, (outline if full else brief)(result._summary), wrap=wrap)
    out.console.print()
    if not full:
        say(out.console, "The rest is in the report, or printed with --full.", "dim")
    for name, path in result._paths.items():
        say(out.console, f"{name.capitalize()}: {path}", "dim", wrap=False)
    tuning, chosen = result._summary.result.tuning, result.verdict.policy
    if tuning and chosen and chosen not in tuning.server_flags:
        folder = shlex.quote(str(result._paths["result"]))
        say(out.console, f"To serve it: batch-budget serve --from {folder}", "bold", wrap=False)
    say(out.console, result.verdict.sentence, "bold red" if result.failed else "bold", wrap=wrap)
    out.document(result.to_dict)
