"""The machine and the software that a result came from."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Protocol

from harness.machine.cpus import available_cpus, cpu_info, cpu_name
from harness.records.result import Provenance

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


class ManifestLike(Protocol):
    @property
    def digest(self) -> str: ...

    def as_dict(self) -> dict[str, Any]: ...


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of Python, and of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def provenance(
    manifest: ManifestLike | None, cost_model: dict[str, Any] | None = None
) -> Provenance:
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
