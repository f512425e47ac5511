"""Reading `--vary NAME=a/b/c`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.core.errors import InputError
from harness.options.declared import OPTIONS
from harness.records.sweep import CONDITIONS


def as_typed(vary: Any) -> Any:
    """Python may also give `{"max_batch": [2, 4]}`."""

    def joined(values: Any, joint: str, inner: str | None) -> str:
        if inner is None or isinstance(values, str) or not isinstance(values, Iterable):
            return str(values)
        return joint.join(joined(value, inner, inner) for value in values)

    if not isinstance(vary, Mapping):
        return vary
    return [f"{name}={joined(values, '/', '+')}" for name, values in vary.items()]


def read_vary(flags: Sequence[str]) -> dict[str, list[Any]]:
    """A parameter's values stay words, since only its policy knows their type."""
    varied: dict[str, list[Any]] = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.partition("="))
        name, words = name.replace("-", "_"), [word.strip() for word in text.split("/")]
        if not (name.isidentifier() and all(words)) or "," in text or "@" in text:
            raise InputError(
                f"--vary {flag}: write a name, and its values with slashes between them, as in "
                "max_batch=2/4/8. Repeat --vary for another name."
            )
        if name in varied:
            raise InputError(f"--vary {name} is given twice. Put its values together.")
        if name in CONDITIONS:
            varied[name] = sorted({OPTIONS[name].accept(word, f"--vary {name}") for word in words})
        else:
            varied[name] = list(dict.fromkeys(words))
    return varied
