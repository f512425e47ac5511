"""Reading TOML settings and our own JSON into Structs, with errors that name the fault."""

import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from harness.system.errors import InputError, suggest
from harness.system.inputs import read_text
from harness.system.outputs import check_input

FORMAT = 1
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
T = TypeVar("T")
# msgspec's words, and plain ones.
_PLAIN = {
    r" \| null|, got `\w+`|\.0$": "",
    "^Expected": "Give",
    "`int`$": "a whole number, without quotes or a unit",
    "`float`$": "a number, without quotes or a unit",
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text in quotes",
    "`bool`": "true or false, without quotes",
    "`array`": "a list",
    "`object`": "a [table] with keys under it",
    " >= ": " of at least ",
    " <= ": " of at most ",
    " > ": " above ",
    " < ": " below ",
}
# By what the line or the parser's complaint holds.
_REMEDIES = {
    "overwrite|twice": "Give each key and each [table] once.",
    "\xa0": "Replace the no-break space, as web pages have them, with a plain one.",
    "```": "Remove the code fence.",
    r"=\s*-?\d+,\d": "Write numbers with a decimal point and no comma, as in 0.01 or 1500.",
    r"=\s*[\d.]+\s*[a-z%]": "Write the number without a unit; a share is a fraction, as in 0.01.",
    r"\\": "Put a path with backslashes in single quotes, or use forward slashes.",
    "": 'Write each setting as key = value, with text in straight quotes: "like this".',
}


class _Fault(Exception):
    """A wrong setting. Its arguments are the keys that lead to it, and a message."""


def check_format(path: Path, version: object, newest: int) -> None:
    if isinstance(version, int | float) and version > newest:
        raise InputError(
            f"{path} has format {version}, from a newer release; this one reads up to format "
            f"{newest}. Upgrade batch-budget."
        )


def read_toml(path: Path, struct: type[T]) -> T:
    text = read_text(path, MAX_CHARACTERS)
    try:
        document = tomllib.loads(text)
        check_format(path, document.get("format"), FORMAT)
        if "format" not in getattr(struct, "__struct_fields__", ()):
            document.pop("format", None)
        _check(document, inspect.type_info(struct), ())
        return msgspec.convert(document, struct)
    except _Fault as fault:
        raise InputError(f"{path}{_line_of(fault.args[0], text)}: {fault.args[1]}") from None
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        lines, found = text.rstrip().split("\n"), re.search(r"at line (\d+)", str(error))
        number = min(int(found[1]), len(lines)) if found else len(lines)
        cause = f"({str(error).partition(' (at ')[0]}): {lines[number - 1].strip()[:80]}"
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause))
        raise InputError(f"{path}, line {number}: not valid TOML {cause}. {remedy}") from None


def _check(value: Any, shape: Any, keys: tuple[str, ...]) -> None:
    """Check a value against its type. msgspec's errors hide a dict's keys, and suggest nothing."""
    if len(keys) > MAX_DEPTH:
        raise RecursionError
    name, shape = ".".join(keys), getattr(shape, "types", [shape])[0]
    if isinstance(value, float) and not math.isfinite(value):
        raise _Fault(keys, f"{name} is {value}. Give a finite number.")
    if isinstance(shape, inspect.LiteralType) and value not in shape.values:
        remedy = suggest(str(value).lower(), map(str, shape.values))
        raise _Fault(keys, f"{name} is {value!r:.80}. {remedy}")
    if isinstance(value, dict) and hasattr(shape, "fields"):
        _check_table(value, shape, keys)
    elif isinstance(value, dict | list):
        inner = getattr(shape, "value_type", getattr(shape, "item_type", None))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
            _check(item, inner, (*keys, str(key)))


def _check_table(table: dict[str, Any], shape: inspect.StructType, keys: tuple[str, ...]) -> None:
    fields = {field.encode_name: field for field in shape.fields}
    where = f" in [{'.'.join(keys)}]" if keys else ""
    for key, item in table.items():
        if key not in fields:
            raise _Fault((*keys, key), f"unknown key {key}{where}. {suggest(key.lower(), fields)}")
        _check(item, fields[key].type, (*keys, key))
    if missing := [key for key, field in fields.items() if field.required and key not in table]:
        raise _Fault(keys, f"the key {missing[0]} is missing{where}. Add it.")
    try:
        msgspec.convert(table, shape.cls)
    except msgspec.ValidationError as error:
        cause, _, inner = str(error).partition(" - at `$.")
        subject = f"{'.'.join(keys)}: " if keys else ""
        if key := re.split(r"\W", inner)[0]:
            keys = (*keys, key)
            subject = f"{'.'.join(keys)} is {table[key]!r:.80}. "
            for word, plain in _PLAIN.items():
                cause = re.sub(word, plain, cause)
        raise _Fault(keys, f"{subject}{cause.rstrip('.')}.") from None


def _line_of(keys: tuple[str, ...], text: str) -> str:
    """Find a key's line, by looking for each key after its parent. tomllib keeps no positions."""
    position = None
    for key in keys:
        spelled = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-])({re.escape(key)})["']?\s*[=.\]]""")
        if found := spelled.search(text, position or 0):
            position = found.start()
    return "" if position is None else f", line {text.count(chr(10), 0, position) + 1}"


class _Envelope(msgspec.Struct):
    format: int
    kind: str


def read_versioned(path: Path, what: str, kinds: Mapping[str, type[T]], newest: int) -> T:
    check_input(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Give the path of a {what}."
        ) from None
    foreign = InputError(f"{path} is not a batch-budget {what}. Give the path of one.")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        if isinstance(error, msgspec.ValidationError) or b'"format"' not in data[:40]:
            raise foreign from None
        raise InputError(
            f"{path} is truncated or damaged ({error}). Copy it again, or make the {what} again."
        ) from None
    check_format(path, envelope.format, newest)
    if envelope.kind not in kinds or envelope.format < 1:
        raise foreign
    try:
        return msgspec.json.decode(data, type=kinds[envelope.kind])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{path} is not a whole {what} ({error}). Give the file that the command stored, "
            "not what --json printed."
        ) from None
