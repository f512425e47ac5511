"""Declaring an option, and checking the values that users give to flags, keywords and specs."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from harness.system.errors import InputError, suggest

_UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class ValueCheck:
    accept: Callable[[Any], Any]
    """Returns the value as `Options` holds it, or raises ValueError with the remedy."""
    typed: Any = str
    """What the command line reads it as."""
    metavar: str | None = None


def whole(low: int = 1, high: int = _UNBOUNDED, also: str | None = None) -> ValueCheck:
    def accept(value: Any) -> int | str:
        if also and value == also:
            return also
        if re.fullmatch(r"\d{1,19}", str(value)) and low <= int(value) <= high:
            return int(value)
        span = f"from {low} to {high}" if high < _UNBOUNDED else f"of {low} or more"
        raise ValueError(f"give a whole number {span}{f', or {also}' if also else ''}.")

    return ValueCheck(accept, str, f"N|{also}") if also else ValueCheck(accept, int)


def instance_of(*types: type, remedy: str) -> ValueCheck:
    def accept(value: Any) -> Any:
        if isinstance(value, types):
            return value
        raise ValueError(remedy)

    return ValueCheck(accept)


def one_of(choices: Sequence[str]) -> ValueCheck:
    def accept(value: Any) -> Any:
        if value in choices:
            return value
        raise ValueError(f"it is unknown. {suggest(str(value), choices)}")

    return ValueCheck(accept, metavar="|".join(choices))


def _number(value: Any) -> float:
    """Convert to a float. What is no number becomes NaN, which is in no range."""
    try:
        return float(value) if isinstance(value, Real | str) and value is not True else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _positive(value: Any) -> float:
    if 0 < (number := _number(value)) <= 1e12:
        return number
    raise ValueError("give a finite number above 0.")


def _not_negative(value: Any) -> float:
    if 0 <= (number := _number(value)) <= 1e12:
        return number
    raise ValueError("give a finite number of 0 or more.")


def _share(value: Any) -> float:
    text = str(value)
    number, is_percent = _number(text.removesuffix("%")), text.endswith("%")
    # A bare 5 most likely means 5%, and as a share it would mean 500%.
    if 0 <= number <= (1e6 if is_percent else 1):
        return number / 100 if is_percent else number
    raise ValueError("it is not a share from 0 to 1. Write 0.05, or 5%.")


def _gain(value: Any) -> float:
    if (gain := _share(value)) < 1:
        return gain
    raise ValueError("it must be below 100%, or nothing could win. Try 5%.")


def _switch(value: Any) -> bool:
    # Python takes every word for true, which is right for these alone.
    if str(value).lower() in ("true", "1", "yes", "on") or value in (True, False, ""):
        return bool(value)
    raise ValueError("give True or False.")


def _engine(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and value.strip()):
        return value
    raise ValueError("give an engine's name, FILE.py:NAME, or in Python the function itself.")


def _function(value: Any) -> Any:
    if isinstance(value, str | Path) or (callable(value) and not isinstance(value, type)):
        return str(value) if isinstance(value, Path) else value
    raise ValueError(
        "give a function from a list of texts to their vectors, such as batcher.embed."
    )


def _json(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except TypeError:
        raise ValueError("give JSON, or a dict that can be written as JSON.") from None


POSITIVE, NOT_NEGATIVE = ValueCheck(_positive, float), ValueCheck(_not_negative, float)
SHARE, GAIN, SWITCH = ValueCheck(_share), ValueCheck(_gain), ValueCheck(_switch, bool)
FUNCTION, JSON = ValueCheck(_function, metavar="FILE.py:NAME"), ValueCheck(_json, metavar="JSON")
TEXT = instance_of(str, remedy="give a string.")
NAME = instance_of(str, Path, remedy="give a name or a path.")
PATH = ValueCheck(lambda value: Path(NAME.accept(value)), Path)
ENGINE = ValueCheck(_engine, metavar="ENGINE")


@dataclass(frozen=True)
class Option:
    default: Any
    """A tuple, if the option holds several values."""
    check: ValueCheck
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

    @property
    def flag(self) -> str:
        return "--" + (self.spelt or self.name).replace("_", "-")

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    def accept(self, value: Any, named: str | None = None) -> Any:
        """Check a value, and return it as `Options` holds it. Errors name `named`, or the flag."""
        several = self.is_list and isinstance(value, list | tuple)
        named = named or self.flag
        values = tuple(accepted(named, self.check, v) for v in (value if several else [value]))
        return values if self.is_list else values[0]


def accepted(named: str, check: ValueCheck, value: Any) -> Any:
    try:
        return check.accept(value)
    except ValueError as remedy:
        shown = value if isinstance(value, str) and value.strip() else reprlib.repr(value)
        raise InputError(f"{named} {shown}: {remedy}") from None


WORKERS, THREADS = whole(1, 256), whole(1, 1024)


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise InputError(f"{name} is {value}. Give a number from {least:,.10g} to {most:,.10g}.")
