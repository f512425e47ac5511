"""Loading a user's policy or engine, and copying it to another process."""

import hashlib
import sys
import types
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from harness.core.blame import describe_exception


def load_module(source: str) -> types.ModuleType:
    """FILE.py or MODULE."""
    if not source.endswith(".py"):
        return import_module(source)
    path = Path(source)
    name = f"batch_budget_policy_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    # Compiled afresh: cached bytecode can hide an edit made within the same second.
    code = compile(path.read_bytes(), str(path), "exec")
    # As when Python runs a script, the file may import its neighbours.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    exec(code, vars(module))
    return module


def load_failure(source: str, error: BaseException, form: str) -> str:
    """The cause and the remedy. `form` is how a file is named, such as FILE.py:CLASS."""
    if isinstance(error, FileNotFoundError) and error.filename == str(Path(source)):
        return f"there is no file {source}. Check the path."
    if isinstance(error, ModuleNotFoundError) and source.startswith(error.name or " "):
        return f"there is no module {source}. Install it, or give {form}."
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
