"""A user's engine, a function or a subclass of `Engine`, and the files that it is made of."""

import ast
import hashlib
import inspect
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import cache, cached_property, partial
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from re import split
from typing import Any

from harness.model.download import sha256_of
from harness.model.engines.engine import Engine
from harness.model.model import Model
from harness.model.pooling import Floats
from harness.scheduling.batch import Layout
from harness.system.engine_names import EngineSpec, engine_name
from harness.system.errors import InputError
from harness.system.users_code import load_failure, load_named, not_found, pickled

SOURCE = "engine source"
"""The key of its digest, among an engine's versions."""
STATE = "engine state"
"""Among an object's versions: what tells it from others that its source file can make."""


class UsersCode:
    """Where an engine comes from. A copy in another process opens the same one."""

    def __init__(self, spec: EngineSpec) -> None:
        self.name = engine_name(spec)
        self._object: Any = None if isinstance(spec, str) else spec
        self._pickle = b""
        self.is_object = self._object is not None
        self._is_class = isinstance(spec, type)
        if not self.is_object:
            self._source, _, self._attribute = self.name.rpartition(":")
            self._file = self._located()
            self._digest = sha256_of(self._file)
            self._is_class = defines_class(self._file, self._attribute)

    def open(self, model: Model, threads: int) -> Engine[Any]:
        if not self._is_class:
            engine: Engine[Any] = Function(model, threads, self._find)
        else:
            with redirect_stdout(sys.stderr):
                engine = self._instance(self._find(), model, threads)
        engine.name, engine.origin = self.name, self
        return engine

    @cached_property
    def versions(self) -> dict[str, str]:
        if not self.is_object:
            return versions_behind(self._file, "" if self._source.endswith(".py") else self._source)
        inner = inspect.unwrap(self._object)
        inner = inner.func if isinstance(inner, partial) else inner
        inner = inner if inspect.isroutine(inner) or self._is_class else type(inner)
        state = {STATE: hashlib.sha256(_plain_state(self._object).encode()).hexdigest()}
        with suppress(OSError, TypeError):
            return versions_behind(Path(inspect.getfile(inner)), inner.__module__ or "") | state
        code = marshal.dumps(getattr(inner, "__code__", None), 2)  # It has no file: a notebook's.
        return {SOURCE: hashlib.sha256(code).hexdigest()} | state

    def _located(self) -> Path:
        source = self._source
        file = Path(source) if source.endswith(".py") else module_file(source)
        if file and file.is_file():
            return file.absolute()
        raise InputError(f"--engine {self.name}: {not_found(source, 'FILE.py:NAME')}")

    def _find(self) -> Any:
        if self.is_object:
            return pickle.loads(self._pickle) if self._object is None else self._object
        if not self._file.is_file() or sha256_of(self._file) != self._digest:
            raise InputError(
                f"engine {self.name}: its file changed while it was in use. Start again."
            )
        path = str(self._file) if self._source.endswith(".py") else ""
        try:
            return load_named(self._source, self._attribute, path=path)
        except InputError as error:
            raise InputError(f"--engine {self.name}: {error}") from error.__cause__

    def _instance(self, kind: Any, model: Model, threads: int) -> Engine[Any]:
        if not (isinstance(kind, type) and issubclass(kind, Engine)):
            raise InputError(
                f"--engine {self.name}: it is a class, and no subclass of harness.Engine. "
                "Make an instance, and name that or its method."
            )
        try:
            return kind(model, threads)
        except (Exception, SystemExit) as error:
            failure = load_failure(kind.__name__, error, "FILE.py:NAME")
            raise InputError(f"--engine {self.name}: {failure}") from error

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it with its object as bytes, which only a worker unpacks."""
        if self.is_object and not self._pickle:
            try:
                self._pickle = pickled(self._object)
            except Exception as error:
                raise InputError(
                    f"engine {self.name} cannot be copied to a worker's process: {error}. "
                    "Give it as FILE.py:NAME."
                ) from error
        return vars(self) | {"_object": None}


class Function(Engine[str]):
    takes_texts = True

    def __init__(self, model: Model, threads: int, find: Callable[[], Any]) -> None:
        super().__init__(model, threads)
        self._find = find

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        _ = self._function

    def run(self, inputs: list[str], layout: Layout) -> Floats:
        vectors: Floats = self._function(inputs)
        return vectors

    @cached_property
    def _function(self) -> Any:
        found = self._find()
        if inspect.iscoroutinefunction(found):
            remedy = "It is async. Give a plain function, or check it with `verify --function`."
        elif isinstance(found, type):
            remedy = "It is a class from another file. Name the file that defines it."
        elif not callable(found):
            remedy = f"It is of type {type(found).__name__}. Give a function of a list of texts."
        else:
            return found
        raise InputError(f"--engine {self.name}: {remedy}")


def _plain_state(value: Any) -> str:
    """Describe a callable by its line, and the numbers and strings that it holds."""
    held = [getattr(getattr(value, "__code__", None), "co_firstlineno", 0)]
    for cell in getattr(value, "__closure__", None) or ():
        with suppress(ValueError):
            held.append(cell.cell_contents)
    if isinstance(value, partial):
        held += [_plain_state(value.func), *value.args, *value.keywords.values()]
    held += getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    return repr([each for each in held if isinstance(each, str | int | float)])


def module_file(name: str, folders: list[str] | None = None) -> Path | None:
    """Find a module's file, without importing it or the packages that it is in."""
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
    """Walk a file's syntax tree. A file that is not Python has none; loading it will say why."""
    with suppress(SyntaxError, ValueError, OSError):
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imports(file: Path) -> Iterator[tuple[str, Path | None]]:
    """List what a file may import: each name, with its folder if the import is relative."""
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
