"""A contender: a policy with its model, engine, workers, threads and cost model, resolved once."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from harness.measuring.options import OPTIONS
from harness.model.cost import CostModel, cached_cost_model
from harness.model.engines.engine import Engine
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model, load_manifest
from harness.scheduling.batch import Layout
from harness.scheduling.cost import PositionCost
from harness.scheduling.limits import Limits
from harness.scheduling.loading import load_policy
from harness.scheduling.policies.packing import Packed
from harness.scheduling.policy import Policy, plain
from harness.scheduling.replay import Timetable
from harness.scheduling.request import Request
from harness.scheduling.specs import Overrides, set_by, spec_of, split_contender, with_settings
from harness.scheduling.trial import Conditions, Trial
from harness.scheduling.virtual import Timing, exact_timing, play_virtual
from harness.scheduling.watchdog import watched_call
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec, engine_name

Costs = dict[tuple[str, str, int], CostModel | None]
"""By an engine's name, its manifest's digest and its threads."""
FindCost = Callable[[Engine[Any]], CostModel | None]
_AS_FLAGS_SAY = Overrides()


@dataclass(frozen=True)
class Contender:
    spec: str
    """Its name in messages."""
    source: str | Policy
    """The policy as it was given: a spec with nothing after an @, or an object."""
    policy: Policy
    """With `cost` and `limits`, if it takes them."""
    engine: Engine[Any]
    """It has the model and the threads."""
    workers: int | None
    """Where its spec gives it a number of its own."""
    cost: CostModel | None
    limits: Limits | None = None

    @property
    def model(self) -> Model:
        return self.engine.model

    @cached_property
    def layers(self) -> int:
        """The steps of a packed batch. Only a policy that pauses needs to know them."""
        name = type(self.policy).__name__
        pauses = watched_call(name, "max_paused", lambda: self.policy.max_paused)
        return self.engine.layers if pauses else 0

    @property
    def largest_call(self) -> int | None:
        """The most texts that its policy could ever admit at once."""
        limits = self.policy.max_open, self.policy.max_call_texts
        return min((plain(limit) for limit in limits if limit), default=None)

    def afresh(self) -> "Contender":
        """With a copy of the policy, so that no trial sees what another left behind."""
        source = self.source
        with suppress(Exception):  # A live policy may hold a lock.
            source = copy.deepcopy(source)
        return replace(self, policy=load_policy(source, self.cost, self.limits))

    def timetable(self, requests: Sequence[Request]) -> Timetable:
        """For batches that run whole."""
        model = self.model
        return Timetable(requests, model.manifest.max_length, always_packed=model.always_packed)

    def play(
        self, timetable: Timetable, conditions: Conditions, timing: Timing | None = None
    ) -> Trial:
        """On the virtual clock. By default, each batch takes exactly what the cost model says."""
        timing = timing or exact_timing(self.cost or PositionCost())
        trial = play_virtual(timetable, self.policy, self.spec, conditions, timing)
        for kind in {batch.layout for batch in trial.batches or ()}:
            self.engine.require(Layout(kind))
        return trial

    def rehearse(self, timetable: Timetable, conditions: Conditions) -> Trial:
        """Play it, which shows most of a policy's mistakes, and prepare the layouts it used."""
        trial = self.afresh().play(timetable, conditions)
        for kind in sorted({batch.layout for batch in trial.batches or ()}):
            self.engine.prepare(Layout(kind))
        return trial


class ContenderResolver:
    """Resolves contenders. Those with the same model, engine or cost model share one object."""

    def __init__(
        self,
        manifest: str | Path | Manifest,
        threads: int | None = None,
        find_cost: FindCost = cached_cost_model,
        engine: EngineSpec = DEFAULT_ENGINE,
        others: Sequence[EngineSpec] = (),
        limits: Limits | None = None,
    ) -> None:
        """The manifest, threads and engine are for specs that set none.

        An engine that is an object, here or among `others`, goes by its `engine_name` in a spec.
        """
        if not isinstance(manifest, Manifest):
            OPTIONS["manifest"].accept([manifest], "manifest")
        self._manifest, self._threads, self._engine = manifest, threads, engine_name(engine)
        self._given = {engine_name(each): each for each in (*others, engine)}
        self._find_cost, self.limits = find_cost, limits
        self._models: dict[str | Path | Manifest, Model] = {}
        self._engines: dict[tuple[Model, int, str], Engine[Any]] = {}
        self.costs: Costs = {}
        self.contenders: dict[str, Contender] = {}

    def resolve(self, policy: str | Policy) -> Contender:
        """An object goes by its class's name."""
        if isinstance(policy, Policy):
            return self.contender(type(policy).__name__, policy)
        return self.contender(spec_of(policy))

    def contender(self, spec: str, policy: Policy | None = None) -> Contender:
        """`policy` is an object, for which `spec` stands from now on."""
        if spec not in self.contenders:
            source, own = split_contender(spec) if policy is None else (policy, _AS_FLAGS_SAY)
            engine = self.engine(own)
            cost = self.cost(engine)
            loaded = load_policy(source, cost, self.limits)
            if "packed" not in engine.layouts and isinstance(loaded, Packed):
                source = _padded(source)
                loaded = load_policy(source, cost, self.limits)
            self.contenders[spec] = Contender(
                spec, source, loaded, engine, own.workers, cost, self.limits
            )
        return self.contenders[spec]

    def engine(self, own: Overrides = _AS_FLAGS_SAY) -> Engine[Any]:
        model = self._model(own.manifest or self._manifest, own.engine or self._engine)
        threads = own.threads or self._threads or model.manifest.threads
        key = model, threads, (name := own.engine or self._engine)
        if key not in self._engines:
            self._engines[key] = open_engine(model, threads, self._given.get(name, name))
        return self._engines[key]

    def engine_for(self, manifest: Manifest, like: Engine[Any] | None = None) -> Engine[Any]:
        """The same kind of engine, on another manifest."""
        like = like or self.engine()
        return open_engine(Model(manifest), like.threads, self._given.get(like.name, like.name))

    def cost(self, engine: Engine[Any]) -> CostModel | None:
        if _cost_key(engine) not in self.costs:
            self.set_cost(engine, self._find_cost(engine))
        return self.costs[_cost_key(engine)]

    def set_cost(self, engine: Engine[Any], cost: CostModel | None) -> None:
        """For the contenders that are resolved after this."""
        self.costs[_cost_key(engine)] = cost

    def _model(self, given: str | Path | Manifest, engine: str) -> Model:
        if given not in self._models:
            manifest = given if isinstance(given, Manifest) else load_manifest(given, engine)
            self._models[given] = self._models.setdefault(manifest, Model(manifest))
        return self._models[given]


def _padded(source: Any) -> Any:
    """A spec that says whether to pack is left as it is."""
    if isinstance(source, Policy):
        return replace(cast(Packed, source), pack=False)
    return source if "pack" in set_by(source) else with_settings(source, {"pack": False})


def _cost_key(engine: Engine[Any]) -> tuple[str, str, int]:
    return engine.name, engine.model.manifest.digest, engine.threads
