"""Errors and warnings that say whose fault it is. Each names the place, cause and remedy."""

import traceback
import warnings
from collections.abc import Iterable
from dataclasses import FrozenInstanceError
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path

_OURS = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent


class HarnessError(Exception):
    """An error that the user sees as one message, without a traceback."""

    exit_status = 2


class InputError(HarnessError):
    """A file or a flag is wrong."""


class NotVectors(InputError):
    """An engine returned something other than vectors. The message quotes none of it."""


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


def users_place(frames: Iterable[tuple[str, int | None]]) -> str:
    """Name the user's last line in a stack, outermost first, as ` (FILE, line N)` or nothing.

    What we last called is the user's. What that calls in other folders is a library.
    """
    written = [
        (Path(file), line)
        for file, line in frames
        if not file.startswith("<")
        if "site-packages" in file or not Path(file).is_relative_to(_STANDARD_LIBRARY)
    ]
    runs = groupby(written, lambda frame: frame[0].is_relative_to(_OURS))
    last = [[], *(list(run) for ours, run in runs if not ours)][-1]
    own = [frame for frame in last if frame[0].parent == last[0][0].parent] or written
    return f" ({own[-1][0]}, line {own[-1][1]})" if own else ""


def describe_exception(error: BaseException) -> str:
    """An exception from a user's code in one line, with the last place in it that was reached."""
    frames = traceback.extract_tb(error.__traceback__)
    place = users_place((frame.filename, frame.lineno) for frame in frames)
    frozen = (
        "; a policy is frozen, so declare a parameter as `step: int = 32`, "
        "and keep state in what new_state() returns"
    )
    return (
        f"{type(error).__name__}: {error}{place}{frozen * isinstance(error, FrozenInstanceError)}"
    )


class InputWarning(UserWarning):
    """A doubt about a file or a flag. The command line prints it to standard error."""


def warn(message: str) -> None:
    """Issue an `InputWarning`. The message names the place, the cause and the remedy."""
    warnings.warn(message, InputWarning, stacklevel=2)
