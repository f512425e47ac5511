"""The command tree, and the one place where errors become exit statuses."""

import io
import sys
import traceback
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from harness.cli import generation, models, results, serving, trace
from harness.cli.flags import Function, Group, Subcommand, with_options
from harness.cli.output import Full, Json, output, progress, remark
from harness.report.text import printable
from harness.system.errors import (
    HarnessError,
    InputError,
    MachineError,
    PolicyError,
    describe_exception,
)
from harness.system.messages import Observer
from harness.tool_table import experiments

EXPERIMENTS = {
    "reproduce": "Run the published experiment, and show it beside the published figures.",
    "run": "Measure policies, or servers, on a trace, and say which to run.\n\n"
    "With no --policy or --url it compares single, fixed, longest and buckets.",
    "verify": "Check that each request gets its own vector.\n\n"
    "By default: distinct texts on both sides of every bucket's edge, under every built-in policy. "
    "Your own batcher, as --function or --url, gets callers who leave, refused and repeated "
    "texts, and large calls. Use --url only on a server that you may overload.",
    "review": "Check that policies are safe to release, at four loads.\n\n"
    "The baseline (single, unless --policy is given), longest, fixed and buckets always take part.",
    "simulate": "Predict what `run` would measure, without running the model.",
    "capacity": "Find the highest request rate at which each policy meets your SLO.",
    "tune": "Find the best policy, workers and threads for your traffic.\n\n"
    "It simulates many settings on half of the trace, and measures the best on the other half.",
}
COMMANDS: dict[str, Function | typer.Typer] = {
    "trace": trace.app,
    "manifest": models.app,
    "policies": models.policies,
    "embed": serving.embed,
    "report": results.report,
    "compare": results.compare,
    "serve": serving.serve,
    "calibrate": models.calibrate,
    "generation": generation.app,
}
PANELS = {
    "Start here": ["reproduce", "run", "verify"],
    "Predict and search": ["simulate", "calibrate", "capacity", "tune"],
    "Check a release": ["review", "compare", "report"],
    "Build an index and serve": ["embed", "serve"],
    "Your traffic, model and policy": ["trace", "manifest", "policies"],
    "Token generation": ["generation"],
}


def experiment_command(kind: str) -> Function:
    def command(typed: dict[str, Any], full: Full = False, as_json: Json = False) -> None:
        from harness.measuring.commands.result import show_result

        job = getattr(import_module(experiments()[kind]), kind)
        with output(as_json) as out:
            with progress("Running") as advance:
                result = job.carry_out(typed, Observer(remark, advance), sys.argv[1:])
            show_result(out.console, result, full=full, logged=as_json)
            out.document(result.to_dict)
        raise typer.Exit(int(result.failed))

    command.__doc__ = EXPERIMENTS[kind]
    return with_options(kind)(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"batch-budget {version('batch-budget')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Which batching policy should you run for embeddings on a CPU, and is every vector right?"""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=Group, callback=_root, add_completion=False, pretty_exceptions_enable=False
    )
    for panel, names in PANELS.items():
        for name in names:
            command = COMMANDS.get(name) or experiment_command(name)
            if isinstance(command, typer.Typer):
                for member in command.registered_commands:
                    member.cls = Subcommand
                app.add_typer(
                    command, name=name, cls=Group, rich_help_panel=panel, no_args_is_help=True
                )
            else:
                app.command(name, cls=Subcommand, rich_help_panel=panel)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no block characters.
    try:
        status = build_app()(
            sys.argv[1:] or ["--help"], prog_name="batch-budget", standalone_mode=False
        )
    except HarnessError as error:
        fail(error)
    except typer.TyperException as error:
        fail(InputError(_usage_message(error)))
    except OSError as error:
        fail(MachineError(f"{error}. Check the path, its permissions and the free disk space."))
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # as under `| head`
            raise
        fail(PolicyError(f"a policy raised {describe_exception(error)}. Fix it there."))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:  # Python's own status would be 1, which is that of a finding.
        traceback.print_exc()
        fail(MachineError("batch-budget itself failed. Please report it, with the lines above."))
    sys.exit(status or 0)


def _usage_message(error: Any) -> str:
    message = str(error.format_message())
    if message.startswith("Usage:"):
        return f"a command is missing.\n{message}"
    path = getattr(getattr(error, "ctx", None), "command_path", "batch-budget")
    return f"{message.rstrip('.')}. See `{path} --help`."


def fail(error: HarnessError) -> NoReturn:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    sys.exit(error.exit_status)
