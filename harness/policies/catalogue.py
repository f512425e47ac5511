"""The policies that have a name, for `batch-budget policies`."""

import dataclasses
from dataclasses import dataclass

from harness.core.errors import HarnessError
from harness.policies.spec import named_policies, parameters, policy_class, spell


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    parameters: dict[str, str]
    """Each with its default, spelled as a spec takes it."""


def catalogue() -> list[Entry]:
    return [_entry(name) for name in named_policies()]


def _entry(name: str) -> Entry:
    try:
        kind = policy_class(name)
    except HarnessError as error:  # One broken plug-in must not hide the others.
        return Entry(name, f"Cannot be loaded: {error}", {})
    defaults = {
        key: "?" if field.default is dataclasses.MISSING else spell(field.default)
        for key, field in parameters(kind).items()
    }
    return Entry(name, (kind.__doc__ or "").strip().split("\n")[0], defaults)
