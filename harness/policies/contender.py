"""A contender's spec: a policy's, and after `@` its own workers, threads, manifest or engine."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from harness.core.errors import InputError, suggest
from harness.options.declared import OPTIONS

_KEYS = ("workers", "threads", "manifest", "engine")
_NAMES = _KEYS[2:]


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
        if key not in _KEYS:
            raise InputError(
                f"--policy {spec}: {key} cannot follow the @. {suggest(key, _KEYS)} "
                "The policy's own parameters come first, as in packed:max_batch=4@workers=2."
            )
        if key in given:
            raise InputError(f"--policy {spec}: {key} is given twice. Keep one.")
        if key in _NAMES and not text:
            raise InputError(f"--policy {spec}: {key} is empty. Give a name or a path.")
        named = f"--policy {spec}: {key}"
        given[key] = text if key in _NAMES else OPTIONS[key].accept(text, named)
    return policy, Overrides(**given)
