"""`--slo`: a TOML file of limits, or the limits themselves, as in `query:p95=50`."""

import math
from contextlib import suppress
from pathlib import Path

import msgspec

from harness.core.errors import InputError
from harness.core.percentiles import STATISTICS
from harness.files.decode import read_text
from harness.files.toml import read_toml
from harness.records.plan import Limits

LATENCIES = (*STATISTICS, *(f"call_{statistic}" for statistic in STATISTICS))
"""Of texts, and of whole calls."""
_BUDGET = "error_budget"


def read_limits(given: str | Path) -> Limits:
    return _inline(str(given)) if is_typed(given) else _from_file(Path(given))


def is_typed(given: str | Path) -> bool:
    """Whether these are the limits themselves. A file of that name comes first."""
    text = str(given)
    typed = ("=" in text or ":" in text) and not text.endswith(".toml")
    with suppress(OSError):  # Many limits are too long for a file's name.
        typed = typed and not Path(text).exists()
    return typed


def _from_file(path: Path) -> Limits:
    limits = read_toml(path, Limits)
    if limits == Limits() and _BUDGET not in read_text(path):
        raise InputError(f"{path} sets no limit. Add p95_ms = 50, alone or under [classes.short].")
    for name, wanted in limits.classes.items():
        if not wanted.given():
            raise InputError(
                f"{path}: [classes.{name}] sets no limit. Add one, such as p95_ms = 50."
            )
    return limits


def _inline(text: str) -> Limits:
    classes: dict[str, dict[str, float]] = {}
    shared: dict[str, float] = {}
    for item in text.split(","):
        key, equals, value = (part.strip() for part in item.rpartition("="))
        name, _, statistic = (part.strip() for part in key.rpartition(":"))
        if not equals or not (key == _BUDGET or statistic in LATENCIES):
            raise InputError(
                f"--slo {text}: {item.strip()!r} is neither a file nor a limit. Write "
                f"STATISTIC=MS or CLASS:STATISTIC=MS with one of {', '.join(LATENCIES)}, as in "
                f"query:p95=50,ingest:call_p95=5000, or {_BUDGET}=0.01."
            )
        timed = key != _BUDGET
        target = classes.setdefault(name, {}) if name else shared
        if (field := f"{statistic}_ms" if timed else key) in target:
            raise InputError(f"--slo {text}: {key} is given twice. Keep one.")
        number = target[field] = _number(value.removesuffix("ms") if timed else value)
        if not (0 < number < math.inf if timed else 0 <= number <= 1):
            wanted = (
                "milliseconds above 0, as in 50" if timed else "a share from 0 to 1, as in 0.01"
            )
            raise InputError(f"--slo {text}: {key} cannot be {value!r}. Give {wanted}.")
    return msgspec.convert({**shared, "classes": classes}, Limits)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
