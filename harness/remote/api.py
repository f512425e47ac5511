"""A home-made JSON API, as `--request` and `--response` describe it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from harness.core.errors import InputError

TEXTS, TEXT = "$texts", "$text"
_EXAMPLE = """--request '{"texts": "$texts"}', in single quotes, or the shell takes $texts away"""
_KEYS_NAMED = 8


class NoSuchPath(Exception):
    """Its words name keys of the reply, and none of its values."""


@dataclass(frozen=True)
class Api:
    request: Any
    path: tuple[str, ...]
    one_text: bool

    @classmethod
    def parse(cls, request: str, response: str | None) -> Self:
        try:
            body = json.loads(request)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--request is not JSON ({error}). Write {_EXAMPLE}.") from None
        marks = {value for value in _values(body) if value in (TEXTS, TEXT)}
        if len(marks) != 1:
            cause = "both" if marks else "neither"
            raise InputError(
                f'--request holds {cause} of "{TEXTS}", for the list of texts, and "{TEXT}", for '
                f"one text. Give one as a whole value: {_EXAMPLE}."
            )
        path = tuple(response.strip(".").split(".")) if response and response.strip(".") else ()
        if "" in path or any(set(part) & set("[]") for part in path):
            raise InputError(
                f"--response {response} is not a dotted path. Write vectors, or data.*.embedding."
            )
        return cls(body, path, TEXT in marks)

    def body(self, texts: Sequence[str]) -> Any:
        return _filled(self.request, {TEXTS: list(texts), TEXT: texts[0]})

    def rows(self, reply: Any) -> list[Any]:
        found = _follow(reply, self.path)
        if not isinstance(found, list | str):
            raise NoSuchPath(f"it leads to {_described(found)}")
        flat = isinstance(found, str) or (found and not isinstance(found[0], list | str | None))
        if flat and not self.one_text:
            what = "a string" if isinstance(found, str) else f"a list of {_described(found[0])}"
            raise NoSuchPath(f"it leads to {what}, and not to a list of vectors")
        return [found] if flat else list(found)

    def rows_in_python(self) -> str:
        """What `rows` does, as an expression of `reply`."""

        def spelled(name: str, path: Sequence[str]) -> str:
            for place, part in enumerate(path):
                if part == "*":
                    return f"[{spelled('item', path[place + 1 :])} for item in {name}]"
                name += f"[{part if part.isdecimal() else repr(part)}]"
            return name

        found = spelled("reply", self.path)
        if not self.one_text:
            return found
        return f"[row if isinstance(row := {found}, str) or row[0] * 0 == 0 else row[0]]"


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)


def _filled(value: Any, marks: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, marks) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, marks) for item in value]
    return marks.get(value, value) if isinstance(value, str) else value


def _follow(value: Any, path: Sequence[str]) -> Any:
    for place, part in enumerate(path):
        if part == "*" and isinstance(value, list):
            rest = path[place + 1 :]
            return [None if item is None else _follow(item, rest) for item in value]
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            raise NoSuchPath(f"{part} is not found in {_described(value)}")
    return value


def _described(value: Any) -> str:
    if isinstance(value, dict):
        keys = ", ".join(ascii(key[:30])[1:-1] for key in list(value)[:_KEYS_NAMED])
        return f"an object whose keys are: {keys}" if keys else "an empty object"
    kinds = {list: "a list (* stands for each item)", str: "a string", type(None): "null"}
    return kinds.get(type(value), "numbers")
