"""Making a command of a function: its parameters become flags, and its docstring the help.

A parameter is `Annotated` with its help, and then with its placeholder or its spellings if those do
not follow from its name. One before `/` is an argument. One that is a dataclass or a Struct stands
for its fields, and is annotated with their title. One called `typed` gets those of the command's
flags in `measuring/options.py` that the user typed.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click

from harness.cli.output import showing_warnings
from harness.measuring.given_options import taken_by
from harness.system.errors import InputError

Function = Callable[..., Any]
Typed = Annotated[dict[str, Any], "Options"]
_PLACEHOLDERS = {"ms": "MS", "s": "SECONDS", "column": "NAME", int: "N", float: "X", Path: "PATH"}
_REQUIRED = inspect.Parameter.empty


class _Sectioned(click.Command):
    def __init__(self, help: str | None) -> None:
        super().__init__(None, help=help)
        self.sections = defaultdict[str, list[tuple[str, str]]](list)
        self.sections["Output"].append(("--help", "Show this message and exit."))

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        for title, rows in sorted(self.sections.items(), key=lambda each: each[0] == "Output"):
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


class Deferred(click.Command):
    """Stands for the `GROUP` of a module that imports a tool, until that group is called."""

    def __init__(self, help: str, module: str) -> None:
        super().__init__(None, help=help)
        self.module = module


class Group(_Sectioned, click.Group):
    """A command of commands, which `--help` lists in these panels."""

    def __init__(self, help: str, panels: Mapping[str, Mapping[str, Function]]) -> None:
        super().__init__(help)
        for title, members in panels.items():
            for name, member in members.items():
                command = member if isinstance(member, click.Command) else Command(name, member)
                self.add_command(command, name)
                self.sections[title].append((name, str(command.help).split("\n\n")[0]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        found = super().get_command(ctx, cmd_name)
        return import_module(found.module).GROUP if isinstance(found, Deferred) else found


class Command(_Sectioned):
    """Calls a function with the values that were typed. It may return an exit status."""

    def __init__(self, name: str, function: Function) -> None:
        super().__init__(inspect.getdoc(function))
        self._function, self._declared = function, taken_by(name)
        self._add_parameters(function, "Options")

    def _add_parameters(self, function: Function, title: str) -> None:
        for name, each in inspect.signature(function).parameters.items():
            kind, help, *more = get_args(each.annotation)
            if name == "typed":
                self._add_declared(help)
            elif _is_group(kind):
                self._add_parameters(kind, help)
            elif each.kind is each.POSITIONAL_ONLY:
                self.params.append(click.Argument([name], type=kind))
                self.sections["Arguments"].append((name.upper(), help))
            else:
                spellings = [word for word in more if word.startswith("--")]
                placeholder = next((word for word in more if word not in spellings), None)
                spellings = spellings or ["--" + name.replace("_", "-")]
                self._add_flag(name, spellings, placeholder, kind, each.default, help, title)

    def _add_declared(self, title: str) -> None:
        for name, each in self._declared.items():
            kind: Any = each.check.typed
            kind = list[kind] if each.is_list and not each.once else kind
            default, panel = each.shown or each.default, each.panel or title
            self._add_flag(name, [each.flag], each.metavar, kind, default, each.help, panel)

    def _add_flag(
        self,
        name: str,
        spellings: list[str],
        placeholder: str | None,
        kind: Any,
        default: Any,
        help: str,
        title: str,
    ) -> None:
        kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
        is_list, required = get_origin(kind) is list, default is _REQUIRED
        kind = get_args(kind)[0] if is_list else kind
        if kind is bool:
            spellings[0] += "" if default is False else f"/--no-{spellings[0][2:]}"
            self.params.append(click.Option([*spellings, name], is_flag=True))
            self.sections[title].append((", ".join(spellings), help))
            return
        last = spellings[0].rpartition("-")[2]
        usual = _PLACEHOLDERS.get(last) or _PLACEHOLDERS.get(kind, last.upper())
        if get_origin(kind) is Literal:
            usual, kind = "|".join(get_args(kind)), click.Choice(get_args(kind))
        if required:
            help += " Required."
        elif default not in (None, (), ""):
            help += f" Default: {default:{'g' if isinstance(default, float) else ''}}."
        flag = click.Option([*spellings, name], type=kind, multiple=is_list, required=required)
        self.params.append(flag)
        self.sections[title].append((f"{', '.join(spellings)} {placeholder or usual}", help))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a second value for a flag that takes one: the parser would drop the first."""
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        flag: Any
        for flag, times in Counter(given).items():
            if times > 1 and not (flag.multiple or flag.is_flag):
                raise InputError(
                    f"{flag.opts[0]} takes one value, and was given {times} times. Give it once."
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with showing_warnings():
                return self._call(self._function, typed_values())
        except KeyboardInterrupt:
            return 130

    def _call(self, function: Function, values: dict[str, Any]) -> Any:
        bound = (signature := inspect.signature(function)).bind_partial()
        for name, each in signature.parameters.items():
            if name == "typed":
                bound.arguments[name] = {
                    key: values[key] for key in self._declared if key in values
                }
            elif _is_group(kind := get_args(each.annotation)[0]):
                bound.arguments[name] = self._call(kind, values)
            elif name in values:
                bound.arguments[name] = values[name]
        return function(*bound.args, **bound.kwargs)


def typed_values() -> dict[str, Any]:
    """The values that the user typed for the running command, by their parameters' names."""
    context = click.get_current_context()
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }


def _is_group(kind: Any) -> bool:
    return is_dataclass(kind) or hasattr(kind, "__struct_fields__")
