"""Whether the engine that is about to serve is the one that a result measured."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.core.engine import EngineSpec
from harness.model.engines.engine import Engine
from harness.model.engines.sources import SOURCE
from harness.model.engines.users import STATE
from harness.records.plan import Conditions
from harness.records.result import Provenance


def is_changed_file(engine: Engine[Any], spec: EngineSpec, then: Provenance) -> bool:
    """Tell whether it comes from the file or module that was measured, and that has changed."""
    source, _, attribute = then.engine.rpartition(":")
    if not source or engine.versions.get(SOURCE) == then.versions.get(SOURCE):
        return False
    if isinstance(spec, str):  # By whichever path.
        return Path(spec).name == Path(then.engine).name
    module = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    code = getattr(inspect.unwrap(spec), "__code__", None)
    return code is not None and (Path(code.co_filename).stem, code.co_name) == (module, attribute)


def engine_doubts(engine: Engine[Any], then: Provenance, conditions: Conditions) -> Iterator[str]:
    """Each completes a sentence that starts with the result's path."""
    now = engine.versions
    same_source = now.get(SOURCE) == then.versions.get(SOURCE)
    # A file may have moved, and its function may now be given as an object.
    same_name = _last_word(engine.name) == _last_word(then.engine) if engine.origin else False
    if engine.name != then.engine and not (same_name and same_source):
        yield (
            f"was measured on engine {then.engine}, and {engine.name} may not be the same. "
            "If it runs another model, or runs it otherwise, measure again."
        )
    elif engine.origin and not same_source:
        yield (
            f"was measured on engine {then.engine}, whose source has changed since. "
            "If its work has, measure again."
        )
    for name, version in now.items():
        if name not in (SOURCE, STATE) and then.versions.get(name, version) != version:
            yield f"was made with {name} {then.versions[name]}, and this is {version}."
    if not (engine.origin and engine.origin.is_object):
        return
    if conditions.workers > 1:
        yield (
            f"was measured with {conditions.workers} worker processes. Here as many threads share "
            "one object, and call it at once. For processes, give it as FILE.py:NAME."
        )
    # Only its owner may limit an object's threads. This is the library that most of them use.
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() != conditions.threads:
        yield (
            f"was measured with --threads {conditions.threads}, and PyTorch has "
            f"{torch.get_num_threads()} here. Call torch.set_num_threads({conditions.threads})."
        )


def _last_word(name: str) -> str:
    return re.split("[.:]", name.removesuffix("()"))[-1]
