"""`--manifest OWNER/NAME`: a repository is pinned once, and its manifest kept in the cache."""

import json
import sys
from functools import cache
from pathlib import Path

from harness.core.errors import InputError
from harness.files.atomic import write_atomically
from harness.files.places import cache_folder
from harness.model.manifest import read_manifest

_HARMLESS = ("Assumed prefix:", "Assumed max_length:")
"""A prompt has a rule of its own, and a text that is over the limit is refused."""


def manifest_of(repository: str, any_architecture: bool = False) -> Path:
    """The repository's manifest. Only the first use needs the network."""
    path = _path_of(repository)
    if not path.is_file():
        _pin(repository, path, any_architecture)
    _repeat_assumptions(repository, path)
    return path


def refuse_assumptions(repository: str) -> None:
    """Refuse a pinned repository whose files leave open which vector a text gets."""
    found = [line for line in _assumptions(_path_of(repository)) if not line.startswith(_HARMLESS)]
    if found:
        raise InputError(
            f"the files of {repository} do not settle its vectors. {' '.join(found)} Write a "
            f"manifest with `batch-budget manifest init {repository}`, check it against the "
            "model's card, and give that file as the manifest."
        )


def _path_of(repository: str) -> Path:
    return cache_folder() / "manifests" / f"{repository.replace('/', '--')}.toml"


def _assumptions(path: Path) -> list[str]:
    lines = path.read_text("utf-8", "replace").split("\n")
    return [line.removeprefix("# ") for line in lines if line.startswith("# Assumed")]


def _pin(repository: str, path: Path, any_architecture: bool) -> None:
    from harness.model.pin.infer import infer
    from harness.model.pin.source import open_repository
    from harness.model.pin.toml import as_toml
    from harness.model.tokenizer import Tokenizer

    source = open_repository(repository)
    inferred = infer(source, any_architecture=any_architecture)
    Tokenizer(inferred.manifest)  # A manifest that cannot tokenise is not worth keeping.
    write_atomically(path, as_toml(inferred, path.parent))
    lines = [f"Pinned {inferred.manifest.model.file} of {repository} at commit {source.revision}:"]
    for key, setting in inferred.settings.items():
        origin = "assumed" if setting.assumed else setting.origin
        lines.append(f"  {key} = {json.dumps(setting.value, ensure_ascii=False)} ({origin})")
    lines += inferred.notes
    lines.append(f"Kept as {path}. For other settings: batch-budget manifest init {repository}")
    print("\n".join(lines), file=sys.stderr)


@cache
def _repeat_assumptions(repository: str, path: Path) -> None:
    """Once in each process: its comments are its assumptions, and nobody reads them in a cache."""
    for line in _assumptions(path):
        if not (line.startswith("Assumed prefix:") and read_manifest(path).needs_prompt_name):
            print(f"{repository}: {line}", file=sys.stderr)
