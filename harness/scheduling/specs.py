"""Reading and writing a spec: `NAME`, `FILE.py:CLASS` or `MODULE:CLASS`, with `:key=value,...`.

After `@`, a spec may name its own workers, threads, manifest or engine.
"""

import dataclasses
import re
import types
import typing
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from harness.scheduling.cost import Cost
from harness.scheduling.limits import Limits
from harness.scheduling.policy import Policy
from harness.system.checks import NAME, THREADS, WORKERS, accepted
from harness.system.errors import InputError, suggest

ENTRY_POINT_GROUP = "batch_budget.policies"
BUILT_IN = {
    "single": "harness.scheduling.policies.article:Single",
    "fixed": "harness.scheduling.policies.article:Fixed",
    "longest": "harness.scheduling.policies.article:Longest",
    "buckets": "harness.scheduling.policies.article:Buckets",
    "token-budget": "harness.scheduling.policies.token_budget:TokenBudget",
    "packed": "harness.scheduling.policies.packing:Packed",
    "adaptive": "harness.scheduling.policies.packing:Adaptive",
    "continuous": "harness.scheduling.policies.continuous:Continuous",
    "deadline": "harness.scheduling.policies.deadline:Deadline",
    "tei": "harness.scheduling.policies.servers:Tei",
    "infinity": "harness.scheduling.policies.servers:Infinity",
    "triton": "harness.scheduling.policies.servers:Triton",
    "ray-serve": "harness.scheduling.policies.servers:RayServe",
}
_HANDED: dict[str, type] = {"cost": Cost, "limits": Limits}
_OVERRIDES = {"workers": WORKERS, "threads": THREADS, "manifest": NAME, "engine": NAME}


def named_policies() -> dict[str, str]:
    """Each name with its `MODULE:CLASS`. An installed package cannot take a built-in's name."""
    from importlib.metadata import entry_points  # Slow to import, and a built-in needs none.

    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return BUILT_IN | {name: installed[name] for name in sorted(installed.keys() - BUILT_IN)}


def handed(kind: type[Policy]) -> dict[str, dataclasses.Field[Any]]:
    """Return its fields for the cost model and the limits. A `cost: float` is no such field."""
    return {
        field.name: field
        for field in dataclasses.fields(kind)
        if (wanted := _HANDED.get(field.name))
        and field.type in (wanted, wanted.__name__, f"harness.{wanted.__name__}")
    }


def takes_cost(kind: type[Policy]) -> bool:
    return "cost" in handed(kind)


def parameters(kind: type[Policy]) -> dict[str, dataclasses.Field[Any]]:
    """What a spec may set."""
    return {f.name: f for f in dataclasses.fields(kind) if f.init and f.name not in handed(kind)}


def settings_of(policy: Policy) -> dict[str, str]:
    """Every parameter's value, spelled as a spec takes it."""
    return {name: spell(getattr(policy, name)) for name in parameters(type(policy))}


def spec_of(policy: str | Policy) -> str:
    """An instance's class, with the parameters that are not at their defaults."""
    if isinstance(policy, str):
        return policy
    if not isinstance(policy, Policy):
        raise InputError(
            f'policy is {policy!r}. Give a spec such as "adaptive", or an instance of a Policy.'
        )
    kind = type(policy)
    names = {target: name for name, target in BUILT_IN.items()}
    changed = {
        name: getattr(policy, name)
        for name, field in parameters(kind).items()
        if spell(getattr(policy, name)) != spell(field.default)
    }
    return with_settings(names.get(f"{kind.__module__}:{kind.__name__}", kind.__name__), changed)


def describe_cost(cost: Cost | None) -> str:
    created = getattr(cost, "created", None)
    return f"calibrated {created}" if created else "positions"


def spell(value: object) -> str:
    if isinstance(value, tuple | list):
        return "/".join(map(spell, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def with_settings(spec: str, settings: dict[str, Any]) -> str:
    """`spec`, with these parameters added."""
    target, given = split_spec(spec)
    pairs = ",".join(filter(None, [given, *(f"{k}={spell(v)}" for k, v in settings.items())]))
    return split_contender(spec)[1].on(f"{target}:{pairs}" if pairs else target)


def split_spec(spec: str) -> tuple[str, str]:
    """What names the class, and the `key=value,...` after it, up to any `@workers=...`."""
    spec = split_contender(spec)[0]
    target, colon, settings = spec.strip().rpartition(":")
    return (target, settings) if colon and ("=" in settings or not settings) else (spec.strip(), "")


def set_by(spec: str) -> set[str]:
    """The parameters to which `spec` gives a value."""
    return {pair.partition("=")[0].strip() for pair in split_spec(spec)[1].split(",") if pair}


def arguments_of(spec: str, kind: type[Policy], settings: str) -> dict[str, Any]:
    known = parameters(kind)
    arguments: dict[str, Any] = {}
    for pair in filter(None, settings.split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(
                f"--policy {spec}: {pair!r} is not key=value. Commas go between parameters, "
                "and slashes between a list's items: bounds=16/64/256,max_batch=16."
            )
        if key not in known and key in vars(kind) and key not in kind.__annotations__:
            raise InputError(
                f"--policy {spec}: {key} is no parameter until it has an annotation, "
                f"as in `{key}: int = 32`."
            )
        if key not in known:
            raise InputError(f"--policy {spec}: unknown parameter {key}. {suggest(key, known)}")
        if key in arguments:
            raise InputError(f"--policy {spec}: {key} is given twice. Keep one.")
        try:
            arguments[key] = _parse(text, typing.get_type_hints(kind)[key])
        except (msgspec.ValidationError, TypeError, NameError) as error:
            raise InputError(
                f"--policy {spec}: {key} cannot be {text!r}: {error}. "
                "Run `batch-budget policies` to see each parameter's form."
            ) from error
    return arguments


def _parse(text: str, hint: Any) -> Any:
    if hint in (tuple, list):
        hint = tuple[int | float, ...]
    options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    if text.lower() == "none" and types.NoneType in options:
        return None
    is_list = any(typing.get_origin(option) in (tuple, list) for option in options)
    items = text.split("/") if text else []
    return msgspec.convert(items if is_list else text, hint, strict=False)


@dataclass(frozen=True)
class Overrides:
    """None is as the command's flags say."""

    workers: int | None = None
    threads: int | None = None
    manifest: str | None = None
    engine: str | None = None

    def on(self, spec: str) -> str:
        """`spec` with these added. What it sets already stays."""
        policy, own = split_contender(spec)
        merged = {key: getattr(own, key) or value for key, value in asdict(self).items()}
        pairs = ",".join(f"{key}={value}" for key, value in merged.items() if value)
        return f"{policy}@{pairs}" if pairs else policy


def split_contender(spec: str) -> tuple[str, Overrides]:
    """Only an `@` or a comma before `key=` divides, so a file's path may hold either."""
    policy, *suffix = re.split(r"@(?=\w+=[^/]|manifest=|engine=|\w+=$)", spec, maxsplit=1)
    given: dict[str, Any] = {}
    for pair in re.split(r",\s*(?=\w+=)", suffix[0]) if suffix else ():
        key, _, text = (part.strip() for part in pair.partition("="))
        if key not in _OVERRIDES:
            raise InputError(
                f"--policy {spec}: {key} cannot follow the @. {suggest(key, _OVERRIDES)} "
                "The policy's own parameters come first, as in packed:max_batch=4@workers=2."
            )
        if key in given:
            raise InputError(f"--policy {spec}: {key} is given twice. Keep one.")
        if not text and _OVERRIDES[key] is NAME:
            raise InputError(f"--policy {spec}: {key} is empty. Give a name or a path.")
        given[key] = accepted(f"--policy {spec}: {key}", _OVERRIDES[key], text)
    return policy, Overrides(**given)
