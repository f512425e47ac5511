"""What a result's verdict names, checked against what is here now."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
from harness.system.cpus import available_cpus
from harness.system.engine_names import EngineSpec
from harness.system.errors import HarnessError, InputError
from harness.system.places import builtins

_RUN_SETTINGS = ("inter_op_threads", "spinning", "warmups")
"""They change the speed, and not the digest."""
_LABELS = {"name", "guesses"}


class Measured(NamedTuple):
    result: Result
    spec: str
    keywords: dict[str, Any]
    """For `Batcher`. The policy has the settings, cost model and limits that it had then."""
    doubts: list[str]
    """Each completes a sentence that starts with the result's path."""


def measured(
    path: Path,
    manifest: str | Path | None = None,
    engine: EngineSpec | None = None,
    **added: float | None,
) -> Measured:
    """Find what a result says to serve, with those limits of `added` that it left open.

    `manifest` says where the result's manifest is now, and `engine` takes its engine's place.
    """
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
    typed = complete(result.kind, given_in(result)).first_manifest
    pinned = _manifest(path, then, manifest, split_contender(info.spec)[1].manifest or str(typed))
    if engine is None and info.engine.endswith("()"):
        raise InputError(
            f"{path} was measured on an object, {info.engine}. Say which engine to serve, "
            "with engine= or --engine."
        )
    engine = info.engine if engine is None else OPTIONS["engine"].accept([engine], "engine")[0]
    opened = open_engine(Model(pinned), conditions.threads, engine)
    if _is_changed_file(opened, engine, then):
        raise InputError(
            f"{path}: engine {then.engine}, or a file that it imports, has changed since it was "
            "measured. Restore it, or measure again."
        )
    keywords: dict[str, Any] = {"policy": _policy(path, info, then, result.plan.limits)}
    keywords |= {"manifest": pinned, "engine": engine}
    for name in ("workers", "threads", "batch_timeout_ms", *added):
        had, wanted = getattr(conditions, name), added.get(name)
        was_chosen = name in getattr(result.parts.get("tuning"), "chosen_bounds", [])  # By `tune`.
        if wanted is not None and had not in (None, wanted) and not was_chosen:
            raise InputError(
                f"{path} was measured with {OPTIONS[name].flag} {had:g}, not {wanted}. "
                "Leave it out, or measure again."
            )
        keywords[name] = wanted or had
    return Measured(result, info.spec, keywords, [*_doubts(result, today, number, opened)])


def _policy(path: Path, info: PolicyInfo, then: Provenance, limits: Limits | None) -> Policy:
    target = split_spec(info.spec)[0]
    file = Path(target.rpartition(":")[0])
    changed = InputError(
        f"{path}: policy {target} has changed since it was measured. Restore it, or measure again."
    )
    # Loading a file runs it, so its digest comes first.
    is_file = file.suffix == ".py" and file.is_file()
    if is_file and sha256_of(file) != info.source_sha256:
        raise changed
    cost = _stored(path, "cost model", then.cost_model, CostModel | None) or PositionCost()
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


def _stored(path: Path, name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: its {name} is damaged ({error}). Measure again.") from None


def _manifest(path: Path, then: Provenance, given: str | Path | None, typed: str) -> Manifest:
    stored = then.manifest or {}
    if given or typed in (*builtins("manifest"), "none") or Path(typed).is_file():
        manifest = load_manifest(given or typed)
    else:  # As on another machine. The result holds it whole, but for its local files' folders.
        manifest = _stored(path, "manifest", stored, Manifest)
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
        keys = [key for key in sorted({*now, *stored} - _LABELS) if now.get(key) != stored.get(key)]
        raise InputError(
            f"{path}: manifest {given or typed} is not the one that was measured; it differs in "
            f"{', '.join(keys) or 'its digest'}. Restore it, or measure again."
        )
    return manifest


def _doubts(result: Result, today: Verdict, number: int, engine: Engine[Any]) -> Iterator[str]:
    then, conditions = result.provenance_of(number), result.plan.conditions_of(number)
    if then.cpu != (cpu := provenance(None).cpu):
        yield f"was made on {then.cpu}, and this is {cpu}. Measure again on this machine."
    if (wanted := conditions.workers * conditions.threads) > (cpus := available_cpus()):
        yield f"needs {wanted} CPUs, and {cpus:g} are available here. Its figures will not hold."
    if result.basis == "predicted":
        yield "is predicted, not measured. Confirm it with `run`."
    if result.kind == "verify":
        yield "checked vectors, and compared no speeds."
    if today.decision == "inconclusive":
        yield f"is inconclusive. This serves {today.policy}, as its verdict says."
    if (stored := (result.verdict and result.verdict.policy) or "no policy") != today.policy:
        yield f"named {stored} when it was stored. Today's rule serves {today.policy}."
    # A file may have moved, and its function may now be given as an object.
    names = {re.split("[.:]", name.removesuffix("()"))[-1] for name in (engine.name, then.engine)}
    if len(names) > 1 or engine.versions.get(SOURCE) != then.versions.get(SOURCE):
        yield (
            f"was measured on engine {then.engine}, and {engine.name} may not be the same: its "
            "name or source differs. If it runs another model, or runs it otherwise, measure again."
        )
    for name, version in engine.versions.items():
        if name not in (SOURCE, STATE) and then.versions.get(name, version) != version:
            yield f"was made with {name} {then.versions[name]}, and this is {version}."
    if engine.origin and engine.origin.is_object and conditions.workers > 1:
        yield (
            f"was measured with {conditions.workers} worker processes. Here as many threads share "
            "one object, and call it at once. For processes, give it as FILE.py:NAME."
        )


def _is_changed_file(engine: Engine[Any], spec: EngineSpec, then: Provenance) -> bool:
    """Tell whether it comes from the file or module that was measured, and that has changed."""
    source, _, attribute = then.engine.rpartition(":")
    if not source or engine.versions.get(SOURCE) == then.versions.get(SOURCE):
        return False
    if isinstance(spec, str):  # By whichever path.
        return Path(spec).name == Path(then.engine).name
    module = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    code = getattr(inspect.unwrap(spec), "__code__", None)
    return code is not None and (Path(code.co_filename).stem, code.co_name) == (module, attribute)
