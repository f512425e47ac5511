"""`--manifest OWNER/NAME`: a repository is pinned once, and its manifest kept in the cache."""

import json
import sys
from functools import cache
from pathlib import Path

from harness.files.atomic import write_atomically
from harness.files.places import cache_folder


def manifest_of(repository: str, any_architecture: bool = False) -> Path:
    """The repository's manifest. Only the first use needs the network."""
    path = cache_folder() / "manifests" / f"{repository.replace('/', '--')}.toml"
    if not path.is_file():
        _pin(repository, path, any_architecture)
    _repeat_assumptions(repository, path)
    return path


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
    for line in path.read_text("utf-8", "replace").split("\n"):
        if line.startswith("#"):
            print(f"{repository}: {line.removeprefix('# ')}", file=sys.stderr)
