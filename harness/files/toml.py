"""Settings files: TOML checked against a Struct, with errors that point at the line."""

import math
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from harness.core.errors import InputError, suggest
from harness.files.decode import read_text

FORMAT = 1
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32

T = TypeVar("T")
Keys = tuple[str, ...]

_KEY = r"""(?:"[^"]*"|'[^']*'|[\w-]+)"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"
_HEADER = re.compile(rf"\s*\[\[?\s*({_DOTTED})\s*\]")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=")
_TYPE_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text in quotes",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
}


class _Fault(Exception):
    def __init__(self, keys: Keys, message: str) -> None:
        self.keys, self.message = keys, message


def read_toml(path: Path, struct: type[T]) -> T:
    text = read_text(path, MAX_CHARACTERS)
    document = _parse(text, path)
    version = document.get("format", FORMAT)
    if isinstance(version, int | float) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer release; this one reads format {FORMAT}. "
            "Upgrade batch-budget."
        )
    shape = inspect.type_info(struct)
    if isinstance(shape, inspect.StructType) and "format" not in _fields(shape):
        document.pop("format", None)
    try:
        _check(document, shape, ())
        return msgspec.convert(document, struct)
    except _Fault as fault:
        raise InputError(f"{_place(path, text, fault.keys)}: {fault.message}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        found = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error))
        lines = text.rstrip().split("\n")
        cause, number = (found[1], int(found[2])) if found else (str(error), len(lines))
        line = lines[min(number, len(lines)) - 1].strip()
        raise InputError(
            f"{path}, line {number}: not valid TOML ({cause}): {line[:80]}. {_remedy(line, cause)}"
        ) from None


def _remedy(line: str, cause: str) -> str:
    if "overwrite" in cause or "twice" in cause:
        return "Give each key and each [table] once."
    if "\xa0" in line:
        return "Replace the no-break space, as web pages have them, with a plain one."
    if line.startswith("```"):
        return "Remove the code fence."
    if re.search(r"=\s*-?\d+,\d", line):
        return "Write numbers with a decimal point and no comma, as in 0.01 or 1500."
    if re.search(r"=\s*[\d.]+\s*[a-z%]", line):
        return "Write the number without a unit; a share is a fraction, as in 0.01."
    if "\\" in line:
        return "Put a path with backslashes in single quotes, or use forward slashes."
    return 'Write each setting as key = value, with text in straight quotes: "like this".'


def _fields(shape: inspect.StructType | inspect.DataclassType) -> dict[str, inspect.Field]:
    return {field.encode_name: field for field in shape.fields}


def _check(value: object, shape: inspect.Type, keys: Keys) -> None:
    """Walk the tables ourselves: msgspec's errors hide the keys of a dict, and suggest nothing."""
    if len(keys) > MAX_DEPTH:
        raise _Fault(keys[:1], f"nests more than {MAX_DEPTH} deep. Flatten it.")
    name = ".".join(keys)
    if isinstance(value, float) and not math.isfinite(value):
        raise _Fault(keys, f"{name} is {value}. Give a finite number.")
    if isinstance(shape, inspect.Metadata):
        shape = shape.type
    if isinstance(shape, inspect.UnionType):
        kinds = [kind for kind in shape.types if not isinstance(kind, inspect.NoneType)]
        shape = kinds[0] if len(kinds) == 1 else inspect.AnyType()
    if isinstance(value, dict) and isinstance(shape, inspect.StructType | inspect.DataclassType):
        _check_table(value, shape, keys)
        return
    if isinstance(value, dict) and isinstance(shape, inspect.DictType | inspect.AnyType):
        for key, item in value.items():
            _check(item, getattr(shape, "value_type", shape), (*keys, key))
        return
    if isinstance(value, list) and isinstance(shape, inspect.CollectionType | inspect.AnyType):
        for index, item in enumerate(value):
            _check(item, getattr(shape, "item_type", shape), (*keys, str(index + 1)))
        return
    if wanted := _unmet(value, shape):
        shown = "a table" if isinstance(value, dict) else repr(value)[:80]
        raise _Fault(keys, f"{name} is {shown}. {wanted}")


def _check_table(
    table: dict[str, Any], shape: inspect.StructType | inspect.DataclassType, keys: Keys
) -> None:
    fields = _fields(shape)
    where = f" in [{'.'.join(keys)}]" if keys else ""
    for key, item in table.items():
        if key not in fields:
            raise _Fault((*keys, key), f"unknown key {key}{where}. {suggest(key.lower(), fields)}")
        _check(item, fields[key].type, (*keys, key))
    for key, field in fields.items():
        if field.required and key not in table:
            raise _Fault(keys, f"the key {key} is missing{where}. Add it.")
    try:
        msgspec.convert(table, shape.cls)
    except msgspec.ValidationError as error:
        cause, _, inner = str(error).partition(" - at `$.")
        keys = (*keys, *re.findall(r"^\w+", inner))
        for word, plain in _TYPE_WORDS.items():
            cause = cause.replace(word, plain)
        subject = f"{'.'.join(keys)}: " if keys else ""
        raise _Fault(keys, f"{subject}{cause.rstrip('.')}.") from None


def _unmet(value: object, shape: inspect.Type) -> str | None:
    """What to write instead, if `value` is not of the right kind or is out of range."""
    if isinstance(shape, inspect.LiteralType) and value not in shape.values:
        return suggest(str(value).lower(), map(str, shape.values))
    if isinstance(shape, inspect.StrType) and not isinstance(value, str):
        return "Give text in quotes."
    if isinstance(shape, inspect.BoolType) and not isinstance(value, bool):
        return "Give true or false, without quotes."
    if isinstance(shape, inspect.StructType | inspect.DictType):
        return "Make it a [table] with keys under it."
    if isinstance(shape, inspect.IntType | inspect.FloatType):
        whole = isinstance(shape, inspect.IntType)
        kind = "a whole number" if whole else "a number"
        if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
            return f"Give {kind}, without quotes or a unit."
        assert isinstance(value, int | float)
        for words, bound, broken in (
            ("above", shape.gt, shape.gt is not None and value <= shape.gt),
            ("of at least", shape.ge, shape.ge is not None and value < shape.ge),
            ("below", shape.lt, shape.lt is not None and value >= shape.lt),
            ("of at most", shape.le, shape.le is not None and value > shape.le),
        ):
            if broken:
                return f"Give {kind} {words} {bound:g}."
    return None


def _place(path: Path, text: str, keys: Keys) -> str:
    """The file, and the line that sets the most of `keys`: tomllib keeps no positions."""
    table: Keys = ()
    best, best_line = 0, 0
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = here = _split(header[1])
        elif assignment := _ASSIGNMENT.match(line):
            here = table + _split(assignment[1])
        else:
            continue
        shared = min(len(here), len(keys))
        if shared > best and here[:shared] == keys[:shared]:
            best, best_line = shared, number
    return f"{path}, line {best_line}" if best_line else str(path)


def _split(dotted: str) -> Keys:
    return tuple(key.strip("\"'") for key in re.findall(_KEY, dotted))
