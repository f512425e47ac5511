"""Checking the options that were typed or passed, storing them, and reading them from a result."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import asdict

from harness.measuring.options import OPTIONS, Options, options_under
from harness.measuring.records.result import Plan, Result
from harness.scheduling.trial import Conditions
from harness.system.checks import SWITCH, Option
from harness.system.engine_names import engine_name
from harness.system.errors import InputError, suggest
from harness.system.messages import flag_values, without_flags

_UNSEEN = ("encoder-time", "peak-rss", "padding", "occupied-positions")
"""The objectives that a server's client cannot measure."""
_THERE = ("engine", "workers", "threads", "max_queue", "max_bulk_queue", "batch_timeout_ms")
_HERE = ("vary", "retrieval", "faults", "inject", "truncate_at")
_LOCAL_ONLY = {
    **dict.fromkeys(_THERE, "Set it where the batcher starts."),
    **dict.fromkeys(_HERE, "It needs a local --policy."),
    "policies": "To compare a policy with a server, start it with `serve` and give both URLs.",
}
"""What to do in place of an option that does not go with a server or a function."""
_APART = (
    ("function", "urls", "Verify each by itself."),
    ("reference", "manifest", "Each is a reference, so give one of them."),
    ("request", "models", "Write the model's name into the request."),
)
_PLANNED = (*Conditions.__struct_fields__, *Plan.__struct_fields__, "slo")
_OF_THE_FOLDER = ("out", "force", "resume")


@cache
def taken_by(taker: str) -> dict[str, Option]:
    return {n: each for n, each in options_under(taker).items() if taker in each.takers.split()}


def complete(taker: str, given: Mapping[str, Any]) -> Options:
    """What `checked` returned, and the defaults for the rest."""
    return Options(**{n: given.get(n, each.default) for n, each in options_under(taker).items()})


def checked(taker: str, keywords: Mapping[str, Any], *, as_flags: bool = False) -> dict[str, Any]:
    """The options that were given, under the names and with the types that `Options` has.

    None is the same as leaving an option out. An error names its keyword, or else its flag.
    """
    known, given = taken_by(taker), {}
    names = {each.spelt: name for name, each in known.items()}
    for keyword, value in keywords.items():
        name = names.get(keyword, keyword)
        if name in given:
            raise InputError(f"{taker}(): the keyword {keyword} is given twice.")
        if name not in known:
            raise InputError(f"{taker}(): the keyword {keyword} is unknown. {suggest(name, known)}")
        if value is not None:
            given[name] = known[name].accept(value, None if as_flags else keyword)
    _check_together(taker, given)
    return given


def _check_together(taker: str, given: Mapping[str, Any]) -> None:
    """An option that would have no effect is an error."""
    resumes, urls = given.get("resume"), given.get("urls")
    target = "--url" if urls else "--function" if "function" in given else None
    for name, each in taken_by(taker).items():
        needs = [other for other in each.needs.split() if other in taken_by(taker)]
        if name not in given:
            if each.required and not resumes:
                raise InputError(f"{each.flag} is missing. See `batch-budget {taker} --help`.")
        elif each.once and len(given[name]) > 1:
            own = f" Give a policy its own, as in single@{name}=NAME."
            remedy = own if name in ("manifest", "engine") else ""
            raise InputError(f"{taker} takes one {each.flag}.{remedy}")
        elif needs and not resumes and not any(given.get(other) for other in needs):
            flags = " or ".join(OPTIONS[other].flag for other in needs)
            raise InputError(f"{each.flag} has no effect by itself. Add {flags}, or leave it out.")
        elif name in _LOCAL_ONLY and target:
            raise InputError(f"{each.flag} does not go with {target}. {_LOCAL_ONLY[name]}")
    for one, other, remedy in _APART:
        if given.get(one) and given.get(other) not in (None, (), ("none",)):
            raise InputError(
                f"{OPTIONS[one].flag} does not go with {OPTIONS[other].flag}. {remedy}"
            )
    if len(given.get("manifest", ())) > 1 and target:
        raise InputError(f"{target} takes one --manifest. Run each apart.")
    for name in ("manifest", "engine"):
        if len(given.get(name, ())) > 1 and "cost_model" in given:
            raise InputError(f"--cost-model fits one {name}. Leave it out to compare several.")
    if urls and (objective := given.get("objective")) in _UNSEEN:
        raise InputError(
            f"--objective {objective} cannot be seen from a client. Choose a latency, as p95."
        )


def to_store(given: Mapping[str, Any]) -> dict[str, Any]:
    beside = {n: value for n, value in given.items() if n not in (*_PLANNED, *_OF_THE_FOLDER)}
    return dict(msgspec.to_builtins(beside, enc_hook=_in_words))


def _in_words(value: Any) -> str:
    return engine_name(value) if callable(value) else str(value)


def given_in(result: Result) -> dict[str, Any]:
    """The options that would make this result again. Its limits are those of its plan."""
    plan, known = result.plan, taken_by(result.kind)
    beside = to_store(
        _typed_in(result.command, known) if result.options is None else result.options
    )
    planned = asdict(plan.conditions) | asdict(plan)
    return {
        **{name: known[name].accept(value) for name, value in beside.items() if name in known},
        **{name: value for name, value in planned.items() if name in OPTIONS},
        "repeats": plan.repeats or ("auto" if plan.least_rounds == 1 else None),
        "policies": [policy.spec for policy in plan.policies],
    }


def _typed_in(words: Sequence[str], known: Mapping[str, Option]) -> dict[str, Any]:
    """Read the options from a command's words, which are all that the first releases stored."""
    found: dict[str, Any] = {}
    for name, each in known.items():
        if each.check is SWITCH:
            found |= {name: True} if each.flag in words else {}
        elif values := flag_values(words, each.flag):
            found[name] = values if each.is_list and not each.once else values[-1]
    return found


def as_typed(vary: Any) -> Any:
    """Python may also give `{"max_batch": [2, 4]}`."""

    def joined(values: Any, joint: str, inner: str | None) -> str:
        if inner is None or isinstance(values, str) or not isinstance(values, Iterable):
            return str(values)
        return joint.join(joined(value, inner, inner) for value in values)

    if not isinstance(vary, Mapping):
        return vary
    return [f"{name}={joined(values, '/', '+')}" for name, values in vary.items()]


def repeat_command(
    result: Result, kind: str | None = None, without: Sequence[str] = (), more: Sequence[str] = ()
) -> str:
    """The result's own command with every condition that `kind` takes, for a new result."""
    kind = kind or result.kind
    dropped = {*_OF_THE_FOLDER, *without} | (OPTIONS.keys() - taken_by(kind).keys())
    words = without_flags(
        result.command[2:],
        {OPTIONS[name].flag: OPTIONS[name].check is not SWITCH for name in dropped}
        | {"--json": False, "--full": False},
    )
    return shlex.join(["batch-budget", kind, *words, *more])
