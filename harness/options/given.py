"""From what was typed or passed to `Options`. Every way in has the same checks."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from harness.core.errors import InputError, suggest
from harness.options.declared import OPTIONS, Options
from harness.options.option import Option

_UNSEEN = ("encoder-time", "peak-rss", "padding", "occupied-positions")
"""The objectives that a server's client cannot measure."""
_APART = (
    ("function", "urls", "Verify each by itself."),
    ("reference", "manifest", "Each is a reference, so give one of them."),
    ("request", "models", "Write the model's name into the request."),
)


@cache
def taken_by(taker: str) -> dict[str, Option]:
    return {n: each.under(taker) for n, each in OPTIONS.items() if taker in each.takers.split()}


def complete(taker: str, given: Mapping[str, Any]) -> Options:
    """What `checked` returned, and the defaults for the rest."""
    return Options(
        **{name: each.under(taker).default for name, each in OPTIONS.items()} | {**given}
    )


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
            own *= name in ("manifest", "engine")
            raise InputError(f"{taker} takes one {each.flag}.{own}")
        elif needs and not resumes and not any(given.get(other) for other in needs):
            flags = " or ".join(OPTIONS[other].flag for other in needs)
            raise InputError(f"{each.flag} has no effect by itself. Add {flags}, or leave it out.")
        elif each.local_only and target:
            raise InputError(f"{each.flag} does not go with {target}. {each.local_only}")
    for one, other, remedy in _APART:
        if given.get(one) and given.get(other) not in (None, (), ("none",)):
            raise InputError(
                f"{OPTIONS[one].flag} does not go with {OPTIONS[other].flag}. {remedy}"
            )
    if len(given.get("manifest", ())) > 1 and target:
        raise InputError(f"{target} takes one --manifest. Run each apart.")
    for name in ("manifest", "engine"):
        if len(given.get(name, ())) > 1 and "cost_model" in given:
            raise InputError(f"--cost-model fits one {name}. Leave it out to weigh several.")
    if urls and (objective := given.get("objective")) in _UNSEEN:
        raise InputError(
            f"--objective {objective} cannot be seen from a client. Choose a latency, as p95."
        )
