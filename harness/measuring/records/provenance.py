"""The machine and the software that a result came from, and the list of all that it rests on."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from harness.measuring.records.result import PolicyInfo, Provenance, Result
from harness.report.page import Facts, flat_facts
from harness.scheduling.trial import Clock, Method
from harness.system.cpus import available_cpus, cpu_info, cpu_name

if TYPE_CHECKING:
    from harness.model.manifest import Manifest

_PACKAGES = (
    "batch-budget",
    "onnxruntime",
    "tokenizers",
    "numpy",
    "onnx",
    "huggingface_hub",
    "psutil",
)
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm", "sve")


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of Python, and of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def provenance(manifest: "Manifest | None", cost_model: dict[str, Any] | None = None) -> Provenance:
    info = cpu_info()
    flags = (info.get("flags") or info.get("Features", "")).split()
    return Provenance(
        created=timestamp(),
        manifest=manifest.as_dict() if manifest else None,
        manifest_digest=manifest.digest if manifest else None,
        versions=versions(_PACKAGES),
        cpu=cpu_name(),
        cpu_features=[feature for feature in _FEATURES if feature in flags],
        cpus=available_cpus(),
        system=f"{platform.system()} {platform.machine()}",
        cost_model=cost_model,
    )


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def facts(result: Result) -> Facts:
    provenance, plan = result.provenance, result.plan
    judging = {
        "repeats": plan.repeats or "auto",
        "seed": plan.seed,
        "objective": plan.objective,
        "min_gain": plan.min_gain,
        **dict(zip(("method", "clock"), method_of(result), strict=True)),
    }
    topics: dict[str, object] = {
        "result": {"kind": result.kind, "basis": result.basis, "created": provenance.created},
        "machine": {
            key: getattr(provenance, key) for key in ("cpu", "cpu_features", "cpus", "system")
        },
        "versions": provenance.versions,
        "manifest": {**(provenance.manifest or {}), "digest": provenance.manifest_digest},
        "cost model": provenance.cost_model,
        "conditions": plan.conditions,
        "plan": judging,
        "limits": plan.limits,
    }
    for number, scenario in enumerate(result.scenarios, 1):
        keys = ("name", "trace", "load", "trace_digest", "inputs_digest", "origin")
        described = {"requests": len(scenario.id)} | {key: getattr(scenario, key) for key in keys}
        topics[f"scenario {number}"] = described
    for number, policy in enumerate(plan.policies):
        source = {"source_sha256": policy.source_sha256, "cost": policy.cost}
        own = {"engine": result.engine_of(number), "workers": policy.workers, "own": policy.variant}
        topics[topic_of(policy)] = {**policy.settings, **source, **own}
    return flat_facts(topics)


def topic_of(policy: PolicyInfo) -> str:
    return f"policy {policy.label}"


def method_of(result: Result) -> tuple[Method, Clock]:
    if result.basis == "predicted":
        return "simulated", "virtual"
    if result.trials:
        return result.trials[0].method, result.trials[0].clock
    return ("interleaved", "cpu") if result.plan.interleave else ("real-time", "wall")
