"""The options that a result holds: in its plan if that has their name, and else beside it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict

from harness.core.engine import engine_name
from harness.core.words import flag_values
from harness.options.checks import SWITCH
from harness.options.declared import OPTIONS
from harness.options.given import taken_by
from harness.records.plan import Conditions, Plan
from harness.records.result import Result

_NOT_BESIDE = {
    *Conditions.__struct_fields__,
    *Plan.__struct_fields__,
    "slo",
    "out",
    "force",
    "resume",
}


def to_store(given: Mapping[str, Any]) -> dict[str, Any]:
    beside = {name: value for name, value in given.items() if name not in _NOT_BESIDE}
    return dict(msgspec.to_builtins(beside, enc_hook=_in_words))


def _in_words(value: Any) -> str:
    return engine_name(value) if callable(value) else str(value)


def given_in(result: Result) -> dict[str, Any]:
    """The options that would make this result again. Its limits are those of its plan."""
    plan, known = result.plan, taken_by(result.kind)
    beside = _typed(result) if result.options is None else result.options
    planned = asdict(plan.conditions) | asdict(plan)
    return {
        **{name: known[name].accept(value) for name, value in beside.items() if name in known},
        **{name: value for name, value in planned.items() if name in OPTIONS},
        "repeats": plan.repeats or ("auto" if plan.least_rounds == 1 else None),
        "policies": [policy.spec for policy in plan.policies],
    }


def _typed(result: Result) -> dict[str, Any]:
    """The first releases stored these only as the words of the command."""
    found: dict[str, Any] = {}
    for name, each in taken_by(result.kind).items():
        if each.check is SWITCH:
            found |= {name: True} if each.flag in result.command else {}
        elif values := flag_values(result.command, each.flag):
            found[name] = values if each.is_list and not each.once else values[-1]
    return {name: value for name, value in found.items() if name not in _NOT_BESIDE}
