"""A pinned manifest as a TOML file, with a comment on each assumption."""

import os
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from harness.model.manifest import FORMAT, PinnedFile
from harness.model.pin.infer import Inferred

_SHOWN_DEFAULTS = ("tolerance", "threads", "inter_op_threads", "spinning", "warmups")


def as_toml(inferred: Inferred, folder: Path) -> bytes:
    """Local files are named from `folder`, where the manifest will lie."""
    manifest = inferred.manifest
    parts = [_comment(f" that {assumption}") for assumption in inferred.assumptions]
    parts += [tomli_w.dumps({"format": FORMAT, "name": manifest.name}), "\n"]
    for key, setting in inferred.settings.items():
        if setting.assumed:
            parts.append(_comment(f" {key}: {setting.origin}"))
        if key not in ("prompts", "added_tokens"):
            parts.append(tomli_w.dumps({key: setting.value}))
    rest = {key: getattr(manifest, key) for key in _SHOWN_DEFAULTS}
    tables = {
        "prompts": manifest.prompts,
        "added_tokens": msgspec.to_builtins(manifest.added_tokens),
        "model": _table(manifest.model, folder),
        "config": manifest.config and _table(manifest.config, folder),
        "dense": [_table(module, folder) for module in manifest.dense],
        "tokenizer": _table(manifest.tokenizer, folder),
    }
    rest |= {name: table for name, table in tables.items() if table}
    return "".join([*parts, "\n", tomli_w.dumps(rest)]).encode()


def _table(pinned: PinnedFile, folder: Path) -> dict[str, Any]:
    table: dict[str, Any] = msgspec.to_builtins(pinned)
    return table if pinned.repository else table | {"file": os.path.relpath(pinned.file, folder)}


def _comment(rest: str) -> str:
    return f"# Assumed{rest.encode('unicode_escape').decode()}.\n"
