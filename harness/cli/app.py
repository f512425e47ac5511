"""The command tree, and the one place where errors become exit statuses."""

import io
import sys
import traceback
from importlib import import_module
from typing import Any, NoReturn

import click

from harness.cli import models, results, serving, trace
from harness.cli.flags import Deferred, Function, Group, Typed
from harness.cli.output import Full, Shown, progress, remark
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
_GENERATION = "Simulate static against continuous batching for token generation."


def _experiment(kind: str) -> Function:
    def command(typed: Typed, shown: Shown, full: Full = False) -> int:
        from harness.measuring.commands.result import show_result

        job = getattr(import_module(experiments()[kind]), kind)
        with progress("Running") as advance:
            result = job.carry_out(typed, Observer(remark, advance), sys.argv[1:])
        show_result(shown.console, result, full=full, logged=shown.json)
        shown.document(result.to_dict)
        return int(result.failed)

    command.__doc__ = EXPERIMENTS[kind]
    return command


def build_app() -> Group:
    def named(*commands: Function | str) -> dict[str, Function]:
        return dict(
            (each, _experiment(each)) if isinstance(each, str) else (each.__name__, each)
            for each in commands
        )

    app = Group(
        "Which batching policy should you run for embeddings on a CPU, and is every vector right?",
        {
            "Start here": named("reproduce", "run", "verify"),
            "Predict and search": named("simulate", models.calibrate, "capacity", "tune"),
            "Check a release": named("review", results.compare, results.report),
            "Build an index and serve": named(serving.embed, serving.serve),
            "Your traffic, model and policy": {
                "trace": trace.GROUP,
                "manifest": models.GROUP,
                "policies": models.policies,
            },
            "Token generation": {"generation": Deferred(_GENERATION, "harness.cli.generation")},
        },
    )
    app.sections["Output"] += [("--version", "Show the version.")]
    return click.version_option(package_name="batch-budget", message="%(prog)s %(version)s")(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no block characters.
    try:
        status = build_app()(
            sys.argv[1:] or ["--help"], prog_name="batch-budget", standalone_mode=False
        )
    except HarnessError as error:
        fail(error)
    except click.ClickException as error:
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
    stop = "" if message.endswith((".", "?", "?)")) else "."
    return f"{message}{stop} See `{path} --help`."


def fail(error: HarnessError) -> NoReturn:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    sys.exit(error.exit_status)
