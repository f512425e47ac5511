"""`--help` in plain sections. Typer's own boxes cut long flags short, and show Python's types."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_UNITS = {"ms": "MS", "s": "SECONDS", "column": "NAME"}
_TYPES = {"int": "N", "float": "X", "path": "PATH"}


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write(self, ctx, formatter, {})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            summary = (command.help or "").strip().split("\n\n")[0]
            sections.setdefault(_panel(command, "Commands"), []).append((name, summary))
        _write(self, ctx, formatter, sections)


def _write(
    command: Any, ctx: Any, formatter: Any, sections: dict[str, list[tuple[str, str]]]
) -> None:
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    words = ["COMMAND"] if sections else [_placeholder(argument) for argument in arguments]
    formatter.write_usage(ctx.command_path, " ".join([*words, "[OPTIONS]"]))
    command.format_help_text(ctx, formatter)
    for parameter in command.get_params(ctx):
        title = "Arguments" if parameter in arguments else _panel(parameter, "Options")
        sections.setdefault(title, []).append((_name(parameter), _description(parameter)))
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(rows, col_max=24)


def _panel(owner: Any, default: str) -> str:
    panel = getattr(owner, "rich_help_panel", None)
    return panel if isinstance(panel, str) else default


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return _placeholder(parameter)
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {_placeholder(parameter)}"


def _placeholder(parameter: Any) -> str:
    if parameter.metavar:
        return str(parameter.metavar)
    last = parameter.opts[0].rpartition("-")[2]
    kind = str(parameter.display_type(None))
    if "|" in kind:
        return kind.strip("<>")
    kind = kind.lower()
    return _UNITS.get(last) or next((v for k, v in _TYPES.items() if k in kind), last.upper())


def _description(parameter: Any) -> str:
    shown, default = parameter.show_default, parameter.default
    if isinstance(shown, str):
        default = shown
    elif isinstance(default, float):
        default = f"{default:g}"
    notes = ["Required."] if parameter.required and parameter.param_type_name == "option" else []
    if default is not None and not isinstance(default, bool) and not parameter.required:
        notes.append(f"Default: {default}.")
    return " ".join([parameter.help or "", *notes])
