"""Turns declared options into a command's flags."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from harness.options.checks import SWITCH
from harness.options.given import taken_by
from harness.options.option import Option

_ONLY = inspect.Parameter.KEYWORD_ONLY
Function = Callable[..., None]


def panel(title: str) -> Callable[..., Any]:
    """Makes flags that `--help` lists under this title, each from its help and any names."""
    return lambda help, *names, **more: typer.Option(
        *names, help=help, rich_help_panel=title, **more
    )


def with_options(taker: str) -> Callable[[Function], Function]:
    """Gives a command the flags declared for `taker`. Its first parameter gets the typed ones."""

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
    kind, flag = option.check.typed, option.flag
    if option.is_list and not option.once:
        kind = list[kind]  # type: ignore[valid-type]
    if option.check is SWITCH and option.default:
        flag += f"/--no-{flag[2:]}"
    shown = typer.Option(
        flag,
        help=option.help,
        metavar=option.metavar,
        show_default=option.shown or True,
        rich_help_panel=option.panel,
    )
    default = None if option.default in ((), "") else option.default
    return inspect.Parameter(option.name, _ONLY, default=default, annotation=Annotated[kind, shown])
