"""Reading `--vary NAME=a/b/c`, and making a contender of each combination."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from harness.measuring.options import OPTIONS, Options
from harness.measuring.trials.contender import ContenderResolver
from harness.scheduling.loading import load_policy
from harness.scheduling.policy import Policy
from harness.scheduling.specs import (
    Overrides,
    arguments_of,
    parameters,
    set_by,
    spec_of,
    spell,
    split_contender,
    split_spec,
    with_settings,
)
from harness.scheduling.watchdog import watched_call
from harness.system.errors import InputError, suggest
from harness.tools.sweep.points import CONDITIONS, Sweep, Value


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


@dataclass(frozen=True)
class Combination:
    origin: int
    policy: str | Policy
    overrides: Overrides
    values: dict[str, Value]

    def enter(self, lineup: ContenderResolver) -> str | Policy:
        """What names it among a runner's contenders. An object has no `@` to say its workers."""
        if isinstance(self.policy, str):
            return self.overrides.on(self.policy)
        if self.overrides == Overrides():
            return self.policy
        name = spec_of(self.policy)
        while (spec := self.overrides.on(name)) in lineup.contenders:
            name += "'"
        engine = lineup.engine(self.overrides)
        lineup.contenders[spec] = dataclasses.replace(
            lineup.contender(spec, self.policy),
            policy=load_policy(self.policy, lineup.cost(engine), lineup.limits),
            engine=engine,
            workers=self.overrides.workers,
            cost=lineup.cost(engine),
        )
        return spec


class SweepGrid:
    """A policy that lacks a name, or whose spec fixes it, takes part once, as it is."""

    def __init__(self, options: Options, policies: Sequence[str | Policy]) -> None:
        self.policies, self.varied = policies, read_vary(options.vary)
        self.loads: list[float] = self.varied.get("load", [])
        self._loaded = [
            load_policy(split_contender(each)[0] if isinstance(each, str) else each)
            for each in policies
        ]
        known = [name for policy in self._loaded for name in parameters(type(policy))]
        self._names = [self._free(*pair) for pair in zip(policies, self._loaded, strict=True)]
        flags = {"load": options.load != 1, "workers": options.workers, "threads": options.threads}
        for name in self.varied:
            if flags.get(name) and not options.resume:
                raise InputError(f"--vary {name} does not go with --{name}. Keep one.")
            if name not in (*CONDITIONS, *known):
                choices = dict.fromkeys([*CONDITIONS, *known])
                raise InputError(f"--vary {name}: no policy here has it. {suggest(name, choices)}")
            if name != "load" and not any(name in names for names in self._names):
                raise InputError(f"--vary {name}: each --policy fixes it. Take it out of a spec.")
        sizes = (math.prod(len(self.varied[name]) for name in names) for names in self._names)
        self.points = sum(sizes) * max(len(self.loads), 1)

    def settings(self) -> list[Combination]:
        found = [
            self._setting(origin, dict(zip(names, words, strict=True)))
            for origin, names in enumerate(self._names)
            for words in product(*(self.varied[name] for name in names))
        ]
        return list({(s.origin, *s.values.values()): s for s in found}.values())

    def record(self, settings: Sequence[Combination]) -> Sweep:
        def taken(name: str) -> list[Value]:
            return list(dict.fromkeys(s.values[name] for s in settings if name in s.values))

        return Sweep(
            varied={name: taken(name) or [*self.loads] for name in self.varied},
            policies=list(map(spec_of, self.policies)),
            origins=[setting.origin for setting in settings],
            values=[setting.values for setting in settings],
        )

    def _free(self, given: str | Policy, policy: Policy) -> list[str]:
        free, fixed = {"workers", "threads", *parameters(type(policy))}, {"load"}
        if isinstance(given, str):
            fixed |= set_by(given)
            fixed |= {name for name, value in vars(split_contender(given)[1]).items() if value}
        return [name for name in self.varied if name in free - fixed]

    def _setting(self, origin: int, chosen: dict[str, Any]) -> Combination:
        given, policy = self.policies[origin], self._loaded[origin]
        own = {name: chosen.pop(name) for name in ("workers", "threads") if name in chosen}
        for name, word in chosen.items():  # Slashes are taken, so a plus joins a list's items.
            if isinstance(getattr(policy, name), tuple | list):
                chosen[name] = word.replace("+", "/")
        try:
            if isinstance(given, str):
                given = with_settings(given, chosen)
                policy = load_policy(split_contender(given)[0])
            elif chosen:
                spec = with_settings(type(given).__name__, chosen)
                arguments = arguments_of(spec, type(given), split_spec(spec)[1])
                remake = partial(dataclasses.replace, given, **arguments)
                given = policy = watched_call(spec, "__post_init__()", remake)
        except InputError as error:
            raise InputError(f"--vary gives {str(error).removeprefix('--policy ')}") from None
        values = {name: _plain(getattr(policy, name)) for name in chosen}
        return Combination(origin, given, Overrides(**own), values | own)


def _plain(value: Any) -> Value:
    finite = isinstance(value, float) and math.isfinite(value)
    return value if value is None or finite or isinstance(value, int) else spell(value)
