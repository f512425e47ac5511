"""What Docker, Compose, Kubernetes and journalctl put around a line that a server printed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_SECOND, _ZONE = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", r"(?:Z|[-+]\d\d:\d\d)"
_JOURNAL = rf"""
    (?: [^\W\d]{{3,5}}\.? \ ++ \d\d? \ \d\d:\d\d:\d\d (?:\.\d++)?  # short, short-precise
      | {_SECOND} (?:[.,]\d++)? [-+]\d\d:?\d\d  # short-iso, short-iso-precise
      | \w{{3}} \ \d{{4}}-\d\d-\d\d \ \d\d:\d\d:\d\d \ \S++  # short-full, with-unit
      | \d{{10}}\.\d{{6}} | \[ \ *+ \d++\.\d{{6}} [^]]{{0,30}}+ \]  # short-unix, short-monotonic
    )
    (?: \ [\w.-]++ )? \ [\w.@/-]++ (?:\[\d++\])? : (?:\ |$)  # The host and the program.
    | --\ (?:Logs\ begin|Journal\ begins|Boot|Reboot) .*
"""
_PREFIX = re.compile(
    rf"""
    (?: {_JOURNAL} )?
    (?: [\w.@-]++ \ ++ \| \ ? | \[pod/[^]]++\] \  )?  # Compose or Swarm; kubectl logs --prefix
    (?: {_SECOND} (?:\.\d++)? {_ZONE} \ (?P<stream>std(?:out|err)) \ (?P<tag>[FP]) \ ?  # CRI's file
      # --timestamps. Nine digits tell it from a server's own time, but old kubelets drop zeros.
      | {_SECOND} (?: \.\d{{9}} {_ZONE} \ ? | (?:\.\d++)? {_ZONE} \ (?=[{{\[]|{_SECOND}) )
    )?
    """,
    re.VERBOSE,
)


class _DockerLine(msgspec.Struct):
    log: str
    stream: str
    time: str


class _JournalLine(msgspec.Struct):
    message: str | list[int] = msgspec.field(name="MESSAGE")
    """A list of bytes if it has control codes, such as colours."""


def unwrap(lines: Iterable[str]) -> Iterator[str]:
    """A line for each line, so that their numbers hold.

    Runtimes cut a long line into parts. It comes whole at the last one, and the others are blank.
    """
    parts: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        text, stream, goes_on = _opened(line)
        if goes_on:
            parts[stream].append(text)
            text = ""
        elif stream in parts:
            text = "".join([*parts.pop(stream), text])
        yield _COLOUR.sub("", text) if "\x1b" in text else text
    yield from map("".join, parts.values())


def _opened(line: str) -> tuple[str, str, bool]:
    if '"__REALTIME_TIMESTAMP"' in line:
        with suppress(ValueError, RecursionError):
            said = msgspec.json.decode(line.lstrip("\x1e"), type=_JournalLine).message
            line = (said if isinstance(said, str) else bytes(said).decode()) + "\n"
    if line.startswith("{") and '"stream"' in line:
        with suppress(ValueError, RecursionError):
            docker = msgspec.json.decode(line, type=_DockerLine)
            return docker.log, docker.stream, not docker.log.endswith("\n")
    prefix = _PREFIX.match(line := _COLOUR.sub("", line) if "\x1b" in line else line)
    assert prefix  # All of it is optional.
    text, goes_on = line[prefix.end() :], prefix["tag"] == "P"
    return text.rstrip("\r\n") if goes_on else text, prefix["stream"], goes_on
