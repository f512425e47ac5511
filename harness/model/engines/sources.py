"""What a user's engine is made of, found by reading its source. Nothing here runs it."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from re import split

SOURCE = "engine source"
"""The key of its digest, among an engine's versions."""


def module_file(name: str, folders: list[str] | None = None) -> Path | None:
    """Without importing it, or the packages that it is in."""
    top, *inner = name.split(".")
    with suppress(ImportError, ValueError):
        spec = find_spec(top) if folders is None else PathFinder.find_spec(top, folders)
        for part in inner:
            places = list((spec and spec.submodule_search_locations) or ())
            spec = PathFinder.find_spec(part, places)
        if spec and spec.origin and spec.has_location:
            return Path(spec.origin)
    return None


def defines_class(file: Path, name: str) -> bool:
    return any(isinstance(node, ast.ClassDef) and node.name == name for node in _nodes(file))


def versions_behind(file: Path, module: str = "") -> dict[str, str]:
    """A digest of the file and the user's files that it imports, and their libraries' versions."""
    files, libraries = [file], set(_distributions().get(module.partition(".")[0], ()))
    for each in files if not libraries else ():
        for name, folder in _imports(each):
            found = module_file(name, [str(folder or each.parent), str(file.parent)])
            top = name.partition(".")[0]
            if not (found or folder or top == "harness" or top in sys.stdlib_module_names):
                libraries.update(_distributions().get(top, ()))
                found = None if top in _distributions() else module_file(name)
            if found and found not in files and top != "harness":
                files.append(found)
    # What a library requires counts too: sentence-transformers' speed is PyTorch's.
    versions = {}
    for name in libraries.union(*map(_required_by, libraries)):
        with suppress(metadata.PackageNotFoundError):
            versions[name.lower().replace("_", "-")] = metadata.version(name)
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()
    return {SOURCE: digest} | dict(sorted(versions.items()))


def _nodes(file: Path) -> Iterator[ast.AST]:
    """None of a file that is not Python. Loading it will say what is wrong."""
    with suppress(SyntaxError, ValueError, OSError):
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imports(file: Path) -> Iterator[tuple[str, Path | None]]:
    """What may be a module's name, with its folder if the import is relative."""
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder = file.joinpath(*[".."] * node.level).resolve() if node.level else None
            inner = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            yield from ((name, folder) for name in (node.module, *inner) if name)


@cache
def _distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _required_by(name: str) -> set[str]:
    lines = metadata.requires(name) or ()
    return {split(r"[^\w.-]", line)[0] for line in lines if "extra ==" not in line}
