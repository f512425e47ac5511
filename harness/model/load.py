"""From what a user types to a manifest."""

import os
from pathlib import Path

from harness.core.engine import DEFAULT_ENGINE, EngineSpec, needs_our_graphs
from harness.files.places import locate
from harness.model.manifest import NO_MODEL, Manifest, is_repository_name, read_manifest


def load_manifest(name_or_path: str | Path, engine: EngineSpec = DEFAULT_ENGINE) -> Manifest:
    """A built-in manifest, a user's, or a repository's, which is pinned if `engine` can run it."""
    if name_or_path == NO_MODEL.name:
        return NO_MODEL
    if _names_repository(name_or_path):
        from harness.model.pin.first_use import manifest_of

        name_or_path = manifest_of(str(name_or_path), any_architecture=not needs_our_graphs(engine))
    return read_manifest(locate("manifest", name_or_path))


def refuse_guesses(given: str | Path | Manifest) -> None:
    """Refuse to make vectors that a user keeps from settings that nobody stated or wrote down."""
    if not isinstance(given, Manifest) and _names_repository(given):
        from harness.model.pin.first_use import refuse_assumptions

        refuse_assumptions(str(given))


def _names_repository(given: str | Path) -> bool:
    """OWNER/NAME, unless it may be a path: a mistyped one should not be sent to the hub."""
    owner, slash, name = str(given).partition("/")
    is_path = owner == "manifests" or name.lower().endswith(".toml") or os.path.lexists(owner)
    return bool(slash) and is_repository_name(str(given)) and not is_path
