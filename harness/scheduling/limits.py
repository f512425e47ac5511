"""Latency limits, and reading them from `--slo`: a TOML file, or as in `query:p95=50`."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from harness.system.checks import POSITIVE, SHARE
from harness.system.errors import InputError
from harness.system.inputs import read_text
from harness.system.percentiles import STATISTICS
from harness.system.typed_files import read_toml

Milliseconds = Annotated[float, Meta(gt=0)]
LATENCIES = (*STATISTICS, *(f"call_{statistic}" for statistic in STATISTICS))
"""Of texts, and of whole calls."""
_BUDGET = "error_budget"
_A_TIME = POSITIVE, "ms", "milliseconds above 0, as in 50"
_A_SHARE = SHARE, "", "a share from 0 to 1, as in 0.01"
_LATE_SHARES = {"p50": 0.5, "p95": 0.05, "p99": 0.01, "max": 0.0}


class Limit(NamedTuple):
    """One limit on a latency, as a policy sees it."""

    ms: float
    late_share: float
    """How many may take longer: 0.05 under a p95, and 0 under a max."""
    of_calls: bool
    """It counts whole calls, and not texts."""
    class_name: str | None
    """None is all classes together."""


class ClassLimits(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    p50_ms: Milliseconds | None = None
    p95_ms: Milliseconds | None = None
    p99_ms: Milliseconds | None = None
    max_ms: Milliseconds | None = None
    call_p50_ms: Milliseconds | None = None
    call_p95_ms: Milliseconds | None = None
    call_p99_ms: Milliseconds | None = None
    call_max_ms: Milliseconds | None = None

    def given(self) -> dict[str, float]:
        """The limits that are set, keyed by statistic: `{"p95": 50.0}`."""
        return {key[:-3]: ms for key, ms in asdict(self).items() if key.endswith("_ms") and ms}


class Limits(ClassLimits, frozen=True, kw_only=True, omit_defaults=False, dict=True):
    """The `--slo` file. A limit outside `classes` is on all requests together."""

    format: int = 1
    error_budget: Annotated[float, Meta(ge=0, le=1)] = 0.0
    classes: dict[str, ClassLimits] = {}

    def every_ms(self) -> list[float]:
        """Each limit on a latency, whatever its class and statistic."""
        return [limit.ms for limit in self._all]

    def on(self, class_name: str) -> list[Limit]:
        """Return the limits on a request of this class, the tightest first."""
        return [limit for limit in self._all if limit.class_name in (None, class_name)]

    @cached_property
    def _all(self) -> list[Limit]:
        found = [
            Limit(ms, _LATE_SHARES[key.removeprefix("call_")], key.startswith("call_"), name)
            for name, each in [(None, self), *self.classes.items()]
            for key, ms in each.given().items()
        ]
        return sorted(found, key=lambda limit: limit.ms)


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
        target = classes.setdefault(name, {}) if name else shared
        if (field := key if key == _BUDGET else f"{statistic}_ms") in target:
            raise InputError(f"--slo {text}: {key} is given twice. Keep one.")
        check, unit, wanted = _A_SHARE if key == _BUDGET else _A_TIME
        try:
            target[field] = check.accept(value.removesuffix(unit))
        except ValueError:
            raise InputError(f"--slo {text}: {key} cannot be {value!r}. Give {wanted}.") from None
    return msgspec.convert({**shared, "classes": classes}, Limits)
