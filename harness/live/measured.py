"""What a result's verdict names, checked against what is here now."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from harness.core.cost import PositionCost
from harness.core.engine import EngineSpec
from harness.core.errors import HarnessError, InputError
from harness.core.policy import Policy
from harness.files.places import builtins
from harness.live.same_engine import engine_doubts, is_changed_file
from harness.machine.cpus import available_cpus
from harness.machine.provenance import provenance
from harness.model.cost.model import CostModel
from harness.model.download import sha256_of
from harness.model.engines.registry import open_engine
from harness.model.load import load_manifest
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.options.declared import OPTIONS
from harness.options.given import complete
from harness.options.stored import given_in
from harness.policies.contender import split_contender
from harness.policies.continuous import Continuous
from harness.policies.load import load_policy, source_digest
from harness.policies.packing import Packed
from harness.policies.spec import BUILT_IN, settings_of, split_spec
from harness.records.findings import Verdict
from harness.records.plan import Conditions, Limits, PolicyInfo
from harness.records.result import Provenance, Result
from harness.records.store import read_result

_RUN_SETTINGS = ("inter_op_threads", "spinning", "warmups")
"""They change the speed, and not the digest."""


@dataclass(frozen=True)
class Measured:
    spec: str
    policy: Policy
    """With the cost model that it had then."""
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
    if (verdict := result.verdict) is None:
        raise InputError(
            f"{path} is unfinished, so its verdict may change. Finish it, or run it again."
        )
    specs = [info.spec for info in result.plan.policies]
    if verdict.policy is None or verdict.policy not in specs:
        raise InputError(
            f"{path} names nothing to serve. {verdict.sentence} "
            "Loosen the limits or lower the load, and measure again."
        )
    number = specs.index(verdict.policy)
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
        _policy(path, info, then),
        pinned,
        engine,
        conditions,
        result.plan.limits,
        [*_warnings(path, result, verdict, conditions), *(f"{path} {each}" for each in doubts)],
        result.tuning.chosen_bounds if result.tuning else [],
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


def _policy(path: Path, info: PolicyInfo, then: Provenance) -> Policy:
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
    try:
        policy = load_policy(split_contender(info.spec)[0], cost)
    except HarnessError as error:
        raise InputError(
            f"{path}: its policy cannot be loaded here. Start in the folder where it was measured, "
            f"and measure a policy of your own as FILE.py:CLASS or MODULE:CLASS. {error}"
        ) from error
    if isinstance(policy, Packed | Continuous) and info.settings.get("pack") == "false":
        policy = dataclasses.replace(policy, pack=False)  # Its engine could not.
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


def _warnings(path: Path, result: Result, verdict: Verdict, conditions: Conditions) -> list[str]:
    then, now = result.provenance, provenance(None)
    wanted = conditions.workers * conditions.threads
    doubts = {
        f"was made on {then.cpu}, and this is {now.cpu}. Its figures may not hold here: "
        "measure again on this machine.": then.cpu != now.cpu,
        f"needs {wanted} CPUs, and {available_cpus():g} are available here. "
        "Its figures will not hold.": wanted > available_cpus(),
        "is predicted, not measured. Confirm it with `run`.": result.basis == "predicted",
        "checked vectors, and compared no speeds.": result.kind == "verify",
        "is inconclusive, so this serves its baseline.": verdict.decision == "inconclusive",
    }
    return [f"{path} {doubt}" for doubt, holds in doubts.items() if holds]
