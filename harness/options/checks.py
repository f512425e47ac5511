"""The kinds of value that an option can have."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from harness.core.errors import suggest
from harness.core.policy import Policy
from harness.records.plan import Fault

_UNBOUNDED = 2**63 - 1
_FAULT = re.compile(r"(raise|die|stall)@(\d{1,12}(?:\.\d+)?)(?:\+(\d{1,9}(?:\.\d+)?))?")


@dataclass(frozen=True)
class Check:
    accept: Callable[[Any], Any]
    """Returns the value as `Options` holds it, or raises ValueError with the remedy."""
    typed: Any = str
    """What the command line reads it as."""


def whole(low: int = 1, high: int = _UNBOUNDED, also: str | None = None) -> Check:
    def accept(value: Any) -> int | str:
        if also and value == also:
            return also
        if re.fullmatch(r"\d{1,19}", str(value)) and low <= int(value) <= high:
            return int(value)
        span = f"from {low} to {high}" if high < _UNBOUNDED else f"of {low} or more"
        raise ValueError(f"give a whole number {span}{f', or {also}' if also else ''}.")

    return Check(accept, str if also else int)


def instance_of(*types: type, remedy: str) -> Check:
    def accept(value: Any) -> Any:
        if isinstance(value, types):
            return value
        raise ValueError(remedy)

    return Check(accept)


def one_of(choices: Sequence[str]) -> Check:
    def accept(value: Any) -> Any:
        if value in choices:
            return value
        raise ValueError(f"it is unknown. {suggest(str(value), choices)}")

    return Check(accept)


def _number(value: Any) -> float:
    """NaN for what is no number, so that it is in no range."""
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


def _model_name(value: Any) -> str:
    if value.strip() and value.isprintable():
        return str(value)
    raise ValueError("it is empty, or not printable. Give the name that clients send.")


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


def _fault(value: Any) -> Fault:
    found = _FAULT.fullmatch(str(value))
    if found is None or (found[3] and found[1] != "stall"):
        raise ValueError(
            "it is not a fault. Write raise@MS, die@MS, stall@MS (for ever) or stall@MS+MS, "
            "as in die@500."
        )
    kind: Any = found[1]
    return Fault(kind, float(found[2]), float(found[3]) if found[3] else None)


POSITIVE, NOT_NEGATIVE = Check(_positive, float), Check(_not_negative, float)
SHARE, GAIN, SWITCH = Check(_share), Check(_gain), Check(_switch, bool)
MODEL_NAME, FAULT = Check(_model_name), Check(_fault)
FUNCTION, JSON = Check(_function), Check(_json)
TEXT = instance_of(str, remedy="give a string.")
NAME = instance_of(str, Path, remedy="give a name or a path.")
PATH = Check(lambda value: Path(NAME.accept(value)), Path)
ENGINE = Check(_engine)
POLICY = instance_of(str, Policy, remedy="give a policy's spec, or an instance of a Policy.")
