"""A finding is a fact with its figures. The analysis gives findings, and `report.words` words them.

Each type stands beside the code that finds it, and holds the very figures that were judged. A fact
with no figure is a member of a `Literal` instead. So no code need ever read a sentence.
"""

from msgspec import Struct


class Finding(Struct, frozen=True):
    pass


class Quoted(Finding, frozen=True):
    """A sentence that a result stored. It is shown as it is."""

    sentence: str
