"""From a spec to a policy. This runs users' code, so it is done under the watchdog."""

import dataclasses
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from harness.scheduling.cost import Cost
from harness.scheduling.limits import Limits
from harness.scheduling.policy import Policy, declare, plain
from harness.scheduling.specs import (
    BUILT_IN,
    arguments_of,
    handed,
    named_policies,
    parameters,
    spec_of,
    spell,
    split_contender,
    split_spec,
)
from harness.scheduling.watchdog import watched_call
from harness.system.errors import HarnessError, InputError, PolicyError, describe_exception, suggest
from harness.system.users_code import load_failure, load_module, pickled

_METHODS = ("lane", "layout", "decide", "should_pause")


def load_policy(
    spec: str | Policy, cost: Cost | None = None, limits: Limits | None = None
) -> Policy:
    """Make a policy, and hand it `cost` and `limits` if it declares them and has none yet."""
    given: dict[str, Any] = {"cost": cost, "limits": limits}
    if isinstance(spec, Policy):
        fields = handed(type(spec)).items()
        unset = {k: given[k] for k, f in fields if given[k] and getattr(spec, k) is f.default}
        remake = partial(dataclasses.replace, spec, **unset)
        return watched_call(type(spec).__name__, "__post_init__()", remake) if unset else spec
    if split_contender(spec_of(spec))[0] != spec:
        raise InputError(
            f"--policy {spec}: this command takes the policy alone. "
            "Give what follows the @ as --workers, --threads, --manifest and --engine."
        )
    target, settings = split_spec(spec)
    kind = policy_class(target)
    arguments = arguments_of(spec, kind, settings)
    arguments |= {name: given[name] for name in handed(kind) if given[name]}

    def make() -> Policy:
        try:
            return kind(**arguments)
        except (ValueError, TypeError) as error:
            raise InputError(f"--policy {spec}: {error}.") from error

    return watched_call(spec, "__post_init__()", make)


def policy_class(target: str) -> type[Policy]:
    if ":" not in target:
        if target.endswith(".py"):
            return policy_class(f"{target}:")
        names = BUILT_IN if target in BUILT_IN else named_policies()
        if target not in names and "@" in target:
            raise InputError(
                f"--policy {target}: write key=value after the @, as in @workers=2,threads=1."
            )
        if target not in names:
            raise InputError(
                f"--policy {target}: unknown policy. {suggest(target, names)} "
                "Your own is FILE.py:CLASS or MODULE:CLASS."
            )
        target = names[target]
    source, _, class_name = target.rpartition(":")
    if source in BUILT_IN:
        raise InputError(f"--policy {target}: write each parameter as key=value.")
    found = watched_call(target, "loading", lambda: _classes_in(source, target))
    if class_name in found:
        return _declared(target, found[class_name])
    remedy = suggest(class_name, found) if found else "Define a subclass of harness.Policy there."
    if not class_name:
        raise InputError(f"--policy {source} names no class. Write {source}:CLASS. {remedy}")
    raise InputError(f"--policy {target}: {source} has no Policy subclass {class_name}. {remedy}")


def _classes_in(source: str, target: str) -> dict[str, type[Policy]]:
    try:
        module = load_module(source)
        return {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, Policy) and value is not Policy
        }
    except (Exception, SystemExit) as error:
        failure = load_failure(source, error, "FILE.py:CLASS")
        raise PolicyError(f"--policy {target}: {failure}") from error


def _declared(target: str, kind: type[Policy]) -> type[Policy]:
    if all(getattr(kind, method) is getattr(Policy, method) for method in _METHODS):
        for name, value in vars(kind).items():
            if callable(value) and (near := get_close_matches(name.lower(), _METHODS, cutoff=0.8)):
                raise PolicyError(
                    f"--policy {target}: {name}() is never called, so this would run as `longest`. "
                    f"Did you mean {near[0]}()?"
                )
    try:
        declare(kind)
    except (TypeError, ValueError) as error:
        raise PolicyError(
            f"--policy {target}: a parameter cannot be declared ({error}). Give each a default "
            "that cannot change, as in `bounds: tuple[int, ...] = (16, 64)`."
        ) from error
    return kind


def portable(policy: Policy, name: str) -> bytes:
    try:
        return pickled(policy)
    except Exception as error:
        raise PolicyError(
            f"policy {name} cannot be copied to a trial's own process: {error}. "
            "Make locks, files and connections in new_state()."
        ) from error


def ranges_of(policy: Policy, name: str, lengths: Sequence[int]) -> dict[str, list[Any]]:
    def ask() -> dict[str, list[Any]]:
        try:
            given = policy.tuning_ranges(lengths)
            return {key: [*map(plain, values)] for key, values in given.items()}
        except Exception as error:
            raise PolicyError(
                f"policy {name}: tuning_ranges() gave {describe_exception(error)}. "
                'Return a dict of lists, as in {"step": [16, 32, 64]}.'
            ) from error

    ranges = watched_call(name, "tuning_ranges()", ask)
    known = [field.name for field in dataclasses.fields(policy)]
    for key, values in ranges.items():
        named = f"policy {name}: tuning_ranges() names {key}"
        if key not in known:
            raise PolicyError(f"{named}, with no such parameter. {suggest(key, known)}")
        if not values:
            raise PolicyError(f"{named}, with no value. List some.")
    return {key: ranges[key] for key in parameters(type(policy)) if key in ranges}


def source_digest(policy: Policy) -> str | None:
    """SHA-256 of the file that defines the policy."""
    try:
        return hashlib.sha256(Path(inspect.getfile(type(policy))).read_bytes()).hexdigest()
    except (OSError, TypeError):
        return None


@dataclass(frozen=True)
class Listing:
    name: str
    summary: str
    parameters: dict[str, str]
    """Each with its default, spelled as a spec takes it."""


def catalogue() -> list[Listing]:
    return [_listing(name) for name in named_policies()]


def _listing(name: str) -> Listing:
    try:
        kind = policy_class(name)
    except HarnessError as error:  # One broken plug-in must not hide the others.
        return Listing(name, f"Cannot be loaded: {error}", {})
    defaults = {
        key: "?" if field.default is dataclasses.MISSING else spell(field.default)
        for key, field in parameters(kind).items()
    }
    return Listing(name, (kind.__doc__ or "").strip().split("\n")[0], defaults)
