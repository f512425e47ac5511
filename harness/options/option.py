"""One option's declaration. Its flag, its keyword, its help and its check all come from this."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness.core.errors import InputError
from harness.options.checks import Check


@dataclass(frozen=True)
class Option:
    default: Any
    """A tuple, if the option holds several values."""
    check: Check
    takers: str
    """The commands and Python objects that take it."""
    help: str
    name: str = ""
    spelt: str | None = None
    """The flag, where that is not its name. It is a keyword too."""
    metavar: str | None = None
    shown: str | None = None
    """The default in words, for `--help`."""
    panel: str | None = None
    once: bool = False
    """It takes one value here, though elsewhere it may be repeated."""
    required: bool = False
    needs: str = ""
    """Options of which one must be given too."""
    local_only: str | None = None
    """What to do instead, if it is given with a server or a function."""
    own: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For some takers, the fields that differ."""

    @property
    def flag(self) -> str:
        return "--" + (self.spelt or self.name).replace("_", "-")

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    def under(self, taker: str) -> "Option":
        found = self
        for takers, changes in self.own.items():
            found = replace(found, **changes) if taker in takers.split() else found
        return found

    def accept(self, value: Any, named: str | None = None) -> Any:
        """An error gives `named` in place of the flag."""
        several = self.is_list and isinstance(value, list | tuple)
        named = named or self.flag
        values = tuple(accepted(named, self.check, v) for v in (value if several else [value]))
        return values if self.is_list else values[0]


def option(default: Any, check: Check, takers: str, help: str, **more: Any) -> Any:
    """A field of `Options`."""
    return field(default=default, metadata={"option": Option(default, check, takers, help, **more)})


def accepted(named: str, check: Check, value: Any) -> Any:
    try:
        return check.accept(value)
    except ValueError as remedy:
        shown = value if isinstance(value, str) and value.strip() else reprlib.repr(value)
        raise InputError(f"{named} {shown}: {remedy}") from None
