"""Turning declared options into flags, and showing them in `--help`.

Typer's own boxes cut long flags short, and show Python's types.
"""

import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from harness.cli.output import remark
from harness.measuring.given_options import taken_by
from harness.system.checks import SWITCH, Option
from harness.system.errors import InputError, InputWarning

_ONLY = inspect.Parameter.KEYWORD_ONLY
Function = Callable[..., None]
_UNITS = {"ms": "MS", "s": "SECONDS", "column": "NAME"}
_TYPES = {"int": "N", "float": "X", "path": "PATH"}


def flag(help: str, *names: str, **more: Any) -> Any:
    """Declare one of a command's own flags. Without `names`, it is called after its parameter."""
    return typer.Option(*names, help=help, **more)


def panel(title: str) -> Callable[..., Any]:
    """Return a `flag` whose flags `--help` lists under this title."""
    return partial(flag, rich_help_panel=title)


def with_options(taker: str) -> Callable[[Function], Function]:
    """Give a command the flags declared for `taker`. Its first parameter gets the typed ones."""

    def decorate(function: Function) -> Function:
        declared = taken_by(taker)

        def command(context: typer.Context, **values: Any) -> None:
            sources = {name: context.get_parameter_source(name) for name in declared}
            typed = [
                name for name, source in sources.items() if source and source.name == "COMMANDLINE"
            ]
            own = {name: value for name, value in values.items() if name not in declared}
            function({name: values[name] for name in typed}, **own)

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [
            inspect.Parameter("context", _ONLY, annotation=typer.Context),
            *map(_parameter, declared.values()),
            *(parameter.replace(kind=_ONLY) for parameter in own),
        ]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = function.__doc__
        return command

    return decorate


def _parameter(option: Option) -> inspect.Parameter:
    kind, name = option.check.typed, option.flag
    if option.is_list and not option.once:
        kind = list[kind]  # type: ignore[valid-type]
    if option.check is SWITCH and option.default:
        name += f"/--no-{name[2:]}"
    shown = flag(
        option.help,
        name,
        metavar=option.metavar,
        show_default=option.shown or True,
        rich_help_panel=option.panel,
    )
    default = None if option.default in ((), "") else option.default
    return inspect.Parameter(option.name, _ONLY, default=default, annotation=Annotated[kind, shown])


class _PlainHelp:
    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list)
        for name, command in getattr(self, "commands", {}).items():
            summary = (command.help or "").strip().split("\n\n")[0]
            sections[_panel(command, "Commands")].append((name, summary))
        arguments = [p for p in self.params if p.param_type_name == "argument"]
        words = ["COMMAND"] if sections else [_placeholder(argument) for argument in arguments]
        formatter.write_usage(ctx.command_path, " ".join([*words, "[OPTIONS]"]))
        self.format_help_text(ctx, formatter)
        for parameter in self.get_params(ctx):
            title = "Arguments" if parameter in arguments else _panel(parameter, "Options")
            sections[title].append((_name(parameter), _description(parameter)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


class Group(_PlainHelp, TyperGroup):
    """A command of commands."""


class Subcommand(_PlainHelp, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second value for a flag that takes one: the parser would drop the first."""
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        parameter: Any
        for parameter, times in Counter(given).items():
            if times > 1 and not (parameter.multiple or parameter.is_flag or parameter.count):
                raise InputError(
                    f"{parameter.opts[0]} takes one value, and was given {times} times. "
                    "Give it once."
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        show_other, remark_once = warnings.showwarning, cache(remark)

        def show(message: Warning | str, *details: Any, **more: Any) -> None:
            if isinstance(message, InputWarning):
                remark_once(f"Warning: {message}", "yellow")
            else:
                show_other(message, *details, **more)

        with warnings.catch_warnings(action="always", category=InputWarning):
            warnings.showwarning = show
            return super().invoke(ctx)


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
