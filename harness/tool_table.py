"""The table of tools: the one way in which the core reaches a folder of `tools/`.

A tool with a command has that job in the module of the command's name. One with a command or with
keys has a `TOOL` in its `report.py`, which says what it adds to a result's verdict and report.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from harness.system.errors import MachineError


class ToolEntry(NamedTuple):
    command: str | None = None
    """The experiment that it runs, which is also the `kind` of its results."""
    keys: Mapping[str, object] = {}
    """Its keys in a stored result, each with its value where the tool had no part."""


TOOLS = {
    "predict": ToolEntry("simulate", {"predictions": [], "bounds": [], "least_padding": []}),
    "sweep": ToolEntry(keys={"sweep": None}),
    "capacity": ToolEntry("capacity", {"capacity": None}),
    "tune": ToolEntry("tune", {"tuning": None}),
    "review": ToolEntry("review"),
    "retrieval": ToolEntry(keys={"retrieval": None}),
    "blackbox": ToolEntry(keys={"verifications": []}),
    "compare": ToolEntry(),
    "logs": ToolEntry(),
    "pin": ToolEntry(),
    "generation": ToolEntry(),
}


def tool_module(name: str) -> Any:
    """Import a tool's module, named as in `sweep.run`."""
    if (tool := name.partition(".")[0]) not in TOOLS:
        raise MachineError(f"this needs the tool {tool}, which is not installed. Reinstall.")
    return import_module(f"harness.tools.{name}")


def experiments() -> dict[str, str]:
    """The module of each command that stores a result."""
    core = {name: f"harness.measuring.commands.{name}" for name in ("reproduce", "run", "verify")}
    return core | {
        entry.command: f"harness.tools.{tool}.{entry.command}"
        for tool, entry in TOOLS.items()
        if entry.command
    }
