"""Loading a user's policy, engine or function, and copying it to another process."""

import hashlib
import sys
import types
from importlib import import_module
from importlib.machinery import PathFinder
from inspect import getmembers_static
from pathlib import Path
from typing import Any

from harness.system.errors import InputError, describe_exception, suggest
from harness.system.outputs import check_input


def load_module(source: str, *, own_process: bool = False) -> types.ModuleType:
    """Load FILE.py or MODULE. Only in a process of its own may it hide a module of that name."""
    if not source.endswith(".py"):
        if own_process:
            sys.path.insert(0, str(Path.cwd()))
        return import_module(source)
    path, real = Path(source), Path(source).resolve()
    file = str(real if own_process else path)
    check_input(path)
    # Compiled afresh: cached bytecode can hide an edit made within the same second.
    code = compile(path.read_bytes(), file, "exec")
    # It may import its neighbours, as a script does or as a package's module does.
    root = next((up for up in real.parents if not (up / "__init__.py").exists()), real.parent)
    *package, stem = real.relative_to(root).with_suffix("").parts
    for folder in (str(real.parent), str(root)):
        if folder not in sys.path:
            sys.path.append(folder)
    if own_process:
        sys.path[:] = [str(root), *sys.path, str(Path.cwd())]
        module = types.ModuleType(".".join([*package, stem]))
        sys.modules.setdefault(module.__name__, module)
    else:
        name = f"batch_budget_policy_{hashlib.sha256(bytes(real)).hexdigest()[:12]}"
        module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = file, ".".join(package)
    exec(code, vars(module))
    return module


def load_named(source: str, name: str, *, path: str = "", own_process: bool = False) -> Any:
    """Load what SOURCE:NAME names. `path` is its file, if that was found earlier."""
    caught = BaseException if own_process else (Exception, SystemExit)
    try:
        found = load_module(path or source, own_process=own_process)
    except caught as error:
        raise InputError(load_failure(source, error, "FILE.py:NAME")) from error
    *owners, last = name.split(".")
    try:
        for part in (*owners, last):
            found = getattr(found, part)
    except AttributeError:
        members = [(key, value) for key, value in getmembers_static(found) if key[0] != "_"]
        names = [key for key, value in members if callable(value) or part in owners]
        remedy = suggest(part, names) if names else "Define a function of that name."
        raise InputError(f"{source} has no {name}. {remedy}") from None
    return found


def not_found(source: str, form: str) -> str:
    if source.endswith(".py"):
        return f"there is no file {source}. Check the path."
    return f"there is no module {source}. Install it, or give {form}."


def load_failure(source: str, error: BaseException, form: str) -> str:
    """Word why code did not load. `form` is how a file is named, such as FILE.py:CLASS."""
    if source.endswith(".py"):
        missing = isinstance(error, FileNotFoundError) and error.filename == str(Path(source))
    else:  # Itself or a package that it is in, and not what it imports.
        missing = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(
            f"{error.name}."
        )
    if missing:
        return not_found(source, form)
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno}). Fix it there."
    return f"loading {source} raised {describe_exception(error)}. Fix it there."


def pickled(value: object) -> bytes:
    """A pickle that another process can load, even of what was defined in a notebook."""
    import cloudpickle

    module = sys.modules.get(getattr(value, "__module__", ""))
    top = module.__name__.partition(".")[0] if module else "harness"
    if module and top not in ("harness", "__main__") and PathFinder.find_spec(top) is None:
        cloudpickle.register_pickle_by_value(module)
    return bytes(cloudpickle.dumps(value))
