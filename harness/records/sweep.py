"""Which settings a sweep's contenders and scenarios stand for."""

from msgspec import Struct

Value = bool | int | float | str | None
"""A list is spelled as a spec has it."""
CONDITIONS = ("load", "workers", "threads")
"""What a policy is given, and does not choose. Only points that share these are rivals."""


class Sweep(Struct, frozen=True, kw_only=True):
    varied: dict[str, list[Value]]
    """In the order given. The values of `load` are the scenarios'."""
    policies: list[str]
    """As they were given."""
    origins: list[int]
    """For each of the plan's contenders, its place in `policies`."""
    values: list[dict[str, Value]]
    """For each of them too. It lacks a name that its policy has not, or that its spec fixes."""
