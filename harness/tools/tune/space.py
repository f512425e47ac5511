"""What `tune` may choose from: workers, threads, manifests and engines, and their policies."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from harness.measuring.options import Options
from harness.measuring.trials.contender import Contender
from harness.measuring.trials.runner import Simulator
from harness.measuring.workers.pool import USABLE_MEMORY
from harness.scheduling.loading import load_policy, ranges_of
from harness.scheduling.policies.servers import Preset, Tei
from harness.scheduling.specs import (
    BUILT_IN,
    Overrides,
    set_by,
    settings_of,
    split_contender,
    split_spec,
    with_settings,
)
from harness.system.cpus import available_cpus, free_memory_bytes
from harness.system.engine_names import engine_name
from harness.system.errors import InputError

PADDED = ("single", "longest", "buckets", "token-budget")
PACKED = ("packed", "adaptive", "continuous")
_THREADS = (1, 2, 4, 8)
"""Each needs a calibration of its own."""


@dataclass(frozen=True)
class Family:
    """A policy under one choice of workers, threads, manifest and engine."""

    spec: str
    defaults: dict[str, str]
    ranges: dict[str, list[Any]]
    """Of the parameters that `spec` leaves open."""

    @property
    def name(self) -> str:
        return split_contender(self.spec)[0]


def shapes(cpus: int, workers: int | None, threads: int | None) -> list[tuple[int, int]]:
    """Workers and threads that fit `cpus`. A number that is given stays, even if it is too high."""
    found = []
    for each in [threads] if threads else [n for n in _THREADS if n * (workers or 1) <= cpus]:
        most = max(cpus // each, 1)
        counts = [workers] if workers else sorted({1, max(most // 2, 1), most})
        found += [(count, each) for count in counts]
    return found or [(workers or 1, 1)]


def families(
    runner: Simulator, options: Options, baseline: str, lengths: list[int], largest_call: int
) -> list[Family]:
    """It calibrates for each manifest, engine and number of threads that has no cost model yet."""
    named = list(dict.fromkeys(map(str, options.policies[1:])))
    if named:
        specs = [own.on(name) for name in named for own in _configurations(runner, options, name)]
    elif isinstance(runner.lineup.contender(baseline).policy, Preset):
        if options.manifest[1:] or options.engine[1:]:
            raise InputError(
                f"--policy {baseline} is tuned within its server, which has one model. "
                "Give one --manifest and one --engine, or name families to search with more "
                "--policy flags."
            )
        specs = [_within_preset(runner, baseline, lengths)]
    else:
        specs = [
            own.on(name)
            for own in _configurations(runner, options)
            for name in _usual(runner.lineup.contender(own.on("single")), baseline)
        ]
    specs = [_taking(runner.lineup.contender(spec), largest_call) for spec in specs]
    return [_family(runner.lineup.contender(spec), lengths) for spec in dict.fromkeys(specs)]


def _taking(own: Contender, largest_call: int) -> str:
    """Its spec, with room for the traffic's calls, unless the user has set that."""
    is_open = isinstance(own.policy, Tei) and "max_client_batch_size" not in set_by(own.spec)
    if is_open and largest_call > (own.policy.max_call_texts or 0):
        return with_settings(own.spec, {"max_client_batch_size": largest_call})
    return own.spec


def _configurations(runner: Simulator, options: Options, family: str = "") -> list[Overrides]:
    """What the flags, or the family's own spec, leave open."""
    if options.cost_model is not None:  # It was made for one configuration.
        return [Overrides()]
    cpus, found = max(int(available_cpus()), 1), []
    usual, fixed = (options.workers or 1, runner.engine.threads), split_contender(family)[1]
    fitting = shapes(cpus, fixed.workers or options.workers, fixed.threads or options.threads)
    engines = [None] if fixed.engine else [None, *map(engine_name, options.engine[1:])]
    for manifest, engine in product([None, *map(str, options.manifest[1:])], engines):
        own = Overrides(manifest=manifest, engine=engine)
        room = USABLE_MEMORY * free_memory_bytes() / runner.lineup.engine(own).most_worker_bytes
        found += [
            own if shape == usual else Overrides(*shape, manifest, engine)
            for shape in fitting
            # In the replays it shares the memory with the baseline.
            if shape[0] in (usual[0], fixed.workers) or shape[0] + usual[0] <= room
        ]
    return found


def _usual(single: Contender, baseline: str) -> list[str]:
    # On an engine that cannot pack, the packing policies cut padded batches.
    if (single.cost and single.cost.packed) or "packed" not in single.engine.layouts:
        usable = [*PADDED, *PACKED]
    elif single.model.manifest.dtype == "int8":  # Its stock graph's vectors depend on their batch.
        usable = ["single", "continuous:pack=false,max_batch=1"]
    else:
        usable = [*PADDED, "continuous:pack=false"]
    if single.limits and single.limits.every_ms():  # With none, it is `continuous`.
        usable.append(usable[-1].replace("continuous", "deadline"))
    own = split_spec(baseline)[0]
    return usable if own in BUILT_IN else [*usable, own]


def _within_preset(runner: Simulator, baseline: str, lengths: list[int]) -> str:
    """A real server has its own workers and threads, so only its batching rule is searched."""
    name, preset = split_spec(baseline)[0], runner.lineup.contender(baseline).policy
    usual, searched = settings_of(load_policy(name)), ranges_of(preset, name, lengths)
    kept = {k: v for k, v in settings_of(preset).items() if k not in searched and v != usual[k]}
    return split_contender(baseline)[1].on(with_settings(name, kept))


def _family(own: Contender, lengths: list[int]) -> Family:
    spec, policy, fixed = own.spec, own.policy, set_by(own.spec)
    if isinstance(policy, Preset):  # A server must take any text that the model does.
        lengths = [*lengths, own.model.manifest.max_length]
    ranges = ranges_of(policy, spec, lengths)
    return Family(spec, settings_of(policy), {k: v for k, v in ranges.items() if k not in fixed})
