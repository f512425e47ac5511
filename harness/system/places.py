"""Where built-in files, the cache and the API key live."""

import os
from pathlib import Path
from typing import Literal

from harness.system.errors import InputError, suggest

KEY_VARIABLE = "BATCH_BUDGET_API_KEY"
Kind = Literal["manifest", "trace"]
_SUFFIXES = {"manifest": ".toml", "trace": ".jsonl"}


def builtins(kind: Kind) -> dict[str, Path]:
    """The shipped manifests or traces by name: inside a wheel, or at the top of a checkout."""
    package = Path(__file__).parent.parent
    root = package / "builtin" if (package / "builtin").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / f"{kind}s").glob(f"*{_SUFFIXES[kind]}"))}


def locate(kind: Kind, name_or_path: str | Path) -> Path:
    """Find a manifest or a trace: the user's file of that name, or else the built-in."""
    path, known = Path(name_or_path), builtins(kind)
    if path.exists() and not path.is_dir():
        return path
    name = str(name_or_path).removeprefix(f"{kind}s/")
    if name in known:
        return known[name]
    cause = "is a folder" if path.is_dir() else "is neither a file nor a built-in name"
    raise InputError(
        f"{kind} {name_or_path} {cause}. {suggest(name, known)} Or give a file's path."
    )


def cache_folder() -> Path:
    """The folder for what can be made again: downloads, derived graphs and cost models."""
    if chosen := os.environ.get("BATCH_BUDGET_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batch-budget"
