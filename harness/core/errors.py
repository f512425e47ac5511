"""Errors that say whose fault it is. Each message names the place, the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class HarnessError(Exception):
    """Shown to the user as one message, without a traceback."""

    exit_status = 2


class InputError(HarnessError):
    """A file or a flag is wrong."""


class NotVectors(InputError):
    """What an engine returned, in words that quote none of it."""


class PolicyError(HarnessError):
    """A policy raised, or made a decision that cannot be carried out."""


class PolicyTimeout(BaseException):
    """Raised inside a stuck policy, where `except Exception` does not catch it."""


class MachineError(HarnessError):
    """The environment failed: a download, a digest, the disk, a port, a missing extra."""

    exit_status = 3


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, and the whole list."""
    known = list(choices)
    near = get_close_matches(word, known, n=1)
    guess = f"Did you mean {near[0]}? " if near else ""
    return f"{guess}Choose from: {', '.join(known)}."


def missing_extra(job: str, extra: str) -> MachineError:
    return MachineError(
        f"{job} needs the '{extra}' extra. In the project's folder, run: pip install '.[{extra}]'"
    )
