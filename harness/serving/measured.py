"""What a result's verdict names, checked against what is here now."""

import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from harness.measuring.given_options import complete, given_in
from harness.measuring.options import OPTIONS
from harness.measuring.records.provenance import provenance
from harness.measuring.records.result import PolicyInfo, Provenance, Result, Verdict
from harness.measuring.records.store import read_result
from harness.measuring.verdict.answer import verdict
from harness.measuring.verdict.summary import summarise
from harness.model.cost import CostModel
from harness.model.download import sha256_of
from harness.model.engines.engine import Engine
from harness.model.engines.registry import open_engine
from harness.model.engines.users import SOURCE, STATE
from harness.model.manifest import Manifest
from harness.model.model import Model, load_manifest
from harness.scheduling.cost import PositionCost
from harness.scheduling.limits import Limits
from harness.scheduling.loading import load_policy, source_digest
from harness.scheduling.policy import Policy
from harness.scheduling.specs import (
    BUILT_IN,
    settings_of,
    split_contender,
    split_spec,
    with_settings,
)
from harness.scheduling.trial import Conditions
from harness.system.cpus import available_cpus
from harness.system.engine_names import EngineSpec
from harness.system.errors import HarnessError, InputError
from harness.system.places import builtins

_RUN_SETTINGS = ("inter_op_threads", "spinning", "warmups")
"""They change the speed, and not the digest."""


@dataclass(frozen=True)
class Measured:
    spec: str
    policy: Policy
    """With the settings, cost model and limits that it had then."""
    manifest: Manifest
    engine: EngineSpec
    conditions: Conditions
    limits: Limits | None
    warnings: list[str]
    changeable: list[str]
    """The limits that nobody asked for, as `tune` chose them."""


def measured(
    path: Path, manifest: str | Path | None = None, engine: EngineSpec | None = None
) -> Measured:
    """`manifest` says where the result's manifest is now, and `engine` takes its engine's place."""
    result = read_result(path)
    if any(trial.batches is None for trial in result.trials):
        raise InputError(f"{path} measured servers behind URLs. Give a result of policies.")
    if result.verdict is None:
        raise InputError(
            f"{path} is unfinished, so its verdict may change. Finish it, or run it again."
        )
    summary = summarise(result)
    today = verdict(summary)
    if (number := summary.chosen) is None:
        raise InputError(
            f"{path} names nothing to serve. {today.sentence} "
            "Loosen the limits or lower the load, and measure again."
        )
    info, then = result.plan.policies[number], result.provenance_of(number)
    conditions = result.plan.conditions_of(number)
    pinned = _manifest(
        path, then, manifest, split_contender(info.spec)[1].manifest or _typed(result)
    )
    if engine is None and info.engine.endswith("()"):
        raise InputError(
            f"{path} was measured on an object, {info.engine}. Say which engine to serve, "
            "with engine= or --engine."
        )
    engine = info.engine if engine is None else OPTIONS["engine"].accept([engine], "engine")[0]
    opened = open_engine(Model(pinned), conditions.threads, engine)
    if is_changed_file(opened, engine, then):
        raise InputError(
            f"{path}: engine {then.engine}, or a file that it imports, has changed since it was "
            "measured. Restore it, or measure again."
        )
    doubts = engine_doubts(opened, then, conditions)
    return Measured(
        info.spec,
        _policy(path, info, then, result.plan.limits),
        pinned,
        engine,
        conditions,
        result.plan.limits,
        [*_warnings(path, result, today, conditions), *(f"{path} {each}" for each in doubts)],
        getattr(result.parts.get("tuning"), "chosen_bounds", []),
    )


def admission(path: Path, found: Measured, added: dict[str, Any]) -> dict[str, Any]:
    """The result's limits, and those of `added` that it left open."""
    for name, value in added.items():
        then = getattr(found.conditions, name)
        if value is not None and then not in (None, value) and name not in found.changeable:
            raise InputError(
                f"{path} was measured with --{name.replace('_', '-')} {then:g}, not {value}. "
                "Leave it out, or measure again."
            )
    return {name: value or getattr(found.conditions, name) for name, value in added.items()}


def _policy(path: Path, info: PolicyInfo, then: Provenance, limits: Limits | None) -> Policy:
    target = split_spec(info.spec)[0]
    file = Path(target.rpartition(":")[0])
    changed = InputError(
        f"{path}: policy {target} has changed since it was measured. Restore it, or measure again."
    )
    # Loading a file runs it, so its digest comes first.
    is_file = file.suffix == ".py" and file.is_file()
    try:
        cost = msgspec.convert(then.cost_model, CostModel | None) or PositionCost()
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: its cost model is damaged ({error}). Measure again.") from None
    if is_file and sha256_of(file) != info.source_sha256:
        raise changed
    spec = split_contender(info.spec)[0]
    if target in BUILT_IN:  # Its defaults may have changed since, or not have suited its engine.
        spec = with_settings(target, info.settings)
    try:
        policy = load_policy(spec, cost, limits)
    except HarnessError as error:
        raise InputError(
            f"{path}: its policy cannot be loaded here. Start in the folder where it was measured, "
            f"and measure a policy of your own as FILE.py:CLASS or MODULE:CLASS. {error}"
        ) from error
    # An upgrade may rewrite a built-in's file, but not its settings.
    same_source = is_file or target in BUILT_IN or source_digest(policy) == info.source_sha256
    if not (same_source and info.settings.items() <= settings_of(policy).items()):
        raise changed
    return policy


def _typed(result: Result) -> str:
    """The `--manifest` that counted."""
    return str(complete(result.kind, given_in(result)).first_manifest)


def _manifest(path: Path, then: Provenance, given: str | Path | None, typed: str) -> Manifest:
    stored = then.manifest or {}
    if given or typed in (*builtins("manifest"), "none") or Path(typed).is_file():
        manifest = load_manifest(given or typed)
    else:  # As on another machine. The result holds it whole, but for its local files' folders.
        try:
            manifest = msgspec.convert(stored, Manifest)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: its manifest is damaged ({error}). Measure again.") from None
        files = (manifest.model, manifest.tokenizer, manifest.config, *manifest.dense)
        if any(file and not file.repository for file in files):
            raise InputError(
                f"{path}: its manifest {typed} is not here, and pins local files. "
                "Say where it is now with --manifest."
            )
    now = manifest.as_dict()
    if manifest.digest != then.manifest_digest or any(
        now[key] != stored.get(key) for key in _RUN_SETTINGS
    ):
        keys = sorted(key for key in {*now, *stored} - {"name"} if now.get(key) != stored.get(key))
        raise InputError(
            f"{path}: manifest {given or typed} is not the one that was measured; it differs in "
            f"{', '.join(keys) or 'its digest'}. Restore it, or measure again."
        )
    return manifest


def _warnings(path: Path, result: Result, today: Verdict, conditions: Conditions) -> list[str]:
    then, now = result.provenance, provenance(None)
    wanted = conditions.workers * conditions.threads
    stored = (result.verdict and result.verdict.policy) or "no policy"
    is_new = stored != today.policy
    doubts = {
        f"was made on {then.cpu}, and this is {now.cpu}. Its figures may not hold here: "
        "measure again on this machine.": then.cpu != now.cpu,
        f"needs {wanted} CPUs, and {available_cpus():g} are available here. "
        "Its figures will not hold.": wanted > available_cpus(),
        "is predicted, not measured. Confirm it with `run`.": result.basis == "predicted",
        "checked vectors, and compared no speeds.": result.kind == "verify",
        f"is inconclusive. This serves {today.policy}, as its verdict says.": today.decision
        == "inconclusive",
        f"named {stored} when it was stored. Today's rule serves {today.policy}.": is_new,
    }
    return [f"{path} {doubt}" for doubt, holds in doubts.items() if holds]


def is_changed_file(engine: Engine[Any], spec: EngineSpec, then: Provenance) -> bool:
    """Tell whether it comes from the file or module that was measured, and that has changed."""
    source, _, attribute = then.engine.rpartition(":")
    if not source or engine.versions.get(SOURCE) == then.versions.get(SOURCE):
        return False
    if isinstance(spec, str):  # By whichever path.
        return Path(spec).name == Path(then.engine).name
    module = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    code = getattr(inspect.unwrap(spec), "__code__", None)
    return code is not None and (Path(code.co_filename).stem, code.co_name) == (module, attribute)


def engine_doubts(engine: Engine[Any], then: Provenance, conditions: Conditions) -> Iterator[str]:
    """Each completes a sentence that starts with the result's path."""
    now = engine.versions
    same_source = now.get(SOURCE) == then.versions.get(SOURCE)
    # A file may have moved, and its function may now be given as an object.
    same_name = _last_word(engine.name) == _last_word(then.engine) if engine.origin else False
    if engine.name != then.engine and not (same_name and same_source):
        yield (
            f"was measured on engine {then.engine}, and {engine.name} may not be the same. "
            "If it runs another model, or runs it otherwise, measure again."
        )
    elif engine.origin and not same_source:
        yield (
            f"was measured on engine {then.engine}, whose source has changed since. "
            "If its work has, measure again."
        )
    for name, version in now.items():
        if name not in (SOURCE, STATE) and then.versions.get(name, version) != version:
            yield f"was made with {name} {then.versions[name]}, and this is {version}."
    if not (engine.origin and engine.origin.is_object):
        return
    if conditions.workers > 1:
        yield (
            f"was measured with {conditions.workers} worker processes. Here as many threads share "
            "one object, and call it at once. For processes, give it as FILE.py:NAME."
        )
    # Only its owner may limit an object's threads. This is the library that most of them use.
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() != conditions.threads:
        yield (
            f"was measured with --threads {conditions.threads}, and PyTorch has "
            f"{torch.get_num_threads()} here. Call torch.set_num_threads({conditions.threads})."
        )


def _last_word(name: str) -> str:
    return re.split("[.:]", name.removesuffix("()"))[-1]
