"""Working on millions of items in bounded memory and linear time."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def without_collector() -> Iterator[None]:
    """Pause the garbage collector, which would walk millions of new rows again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def in_groups(texts: Iterable[str], most_texts: int, most_characters: int) -> Iterator[list[str]]:
    """Split texts into groups. Each ends with the text that takes it to either bound."""
    group: list[str] = []
    characters = 0
    for text in texts:
        group.append(text)
        characters += len(text) if isinstance(text, str) else 0
        if len(group) == most_texts or characters >= most_characters:
            yield group
            group, characters = [], 0
    if group:
        yield group
