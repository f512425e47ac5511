"""The command tree, and the one place where errors become exit statuses."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from harness.core.errors import HarnessError, MachineError
from harness.report.text import printable

# A command's module has either a function `command` or a typer group `app`.
PANELS = {
    "Start here": ["reproduce", "run", "verify"],
    "Your traffic and model": ["trace", "manifest", "policies", "embed"],
    "Decide and ship": ["review", "report", "compare", "serve"],
    "Predict and search": ["calibrate", "simulate", "capacity", "tune", "generation"],
}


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
        callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for panel, names in PANELS.items():
        for name in names:
            module = import_module(f"harness.cli.{name}")
            if hasattr(module, "app"):
                app.add_typer(module.app, name=name, rich_help_panel=panel, no_args_is_help=True)
            else:
                app.command(name, rich_help_panel=panel)(module.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no block characters.
    try:
        build_app()(prog_name="batch-budget")
    except HarnessError as error:
        _fail(error)
    except OSError as error:
        _fail(MachineError(f"{error}. Check the path, its permissions and the free disk space."))
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(error: HarnessError) -> None:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    sys.exit(error.exit_status)
