"""Text from a file however it was saved: any common encoding and line ending, gzipped or not.

A file is read once, from front to back, so pipes work.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from harness.core.errors import InputError
from harness.files.doubts import warn

MAX_LINE_CHARACTERS = 16_000_000
MAX_DOCUMENT_CHARACTERS = 500_000_000
SAMPLE_BYTES = 20_000_000
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""A byte-order mark shows these for certain."""
_LIKELY = (
    *(*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "iso8859-2"),
    *("koi8-r", "cp932", "euc-jp", "cp949", "gb18030"),
)
_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1250."


def read_text(
    path: Path, max_characters: int = MAX_DOCUMENT_CHARACTERS, encoding: str | None = None
) -> str:
    lines = (re.sub("\r\r?\n?$", "\n", piece) for piece in iter_pieces(path, encoding))
    return joined(lines, path, max_characters)


def iter_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Every line, blank ones too, without its ending."""
    return (line.rstrip("\r\n") for line in whole_lines(iter_pieces(path, encoding), path))


def iter_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines with their endings. One that is over the limit comes in several pieces."""
    lines = 0
    try:
        with Path(path).open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            buffered = io.BufferedReader(source, SAMPLE_BYTES + 4)  # To a character's end.
            start = buffered.peek()
            encoding = _encoding(start, path, encoding)
            # A lone CR ends a line only where most lines end so: a stray one shifts no row.
            start = start[:100_000]
            sample = start.decode(encoding, "ignore")
            newline = "" if len(re.findall("\r(?!\r?\n)", sample)) > sample.count("\n") else "\n"
            text = io.TextIOWrapper(buffered, encoding, newline=newline)
            for piece in iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""):
                lines += 1
                yield piece
    except UnicodeError as error:
        lines += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n") + 1
        raise InputError(
            f"{path}, line {lines}: the text is not in {encoding}. It may be damaged, mix "
            f"encodings or be binary. {_REMEDY}"
        ) from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding}: no such text encoding. {_REMEDY}") from None


def _encoding(start: bytes, path: Path, named: str | None) -> str:
    from chardet import detect  # Workers import this module, and read no text.

    answer = detect(start, include_encodings=_LIKELY, max_bytes=SAMPLE_BYTES, compat_names=False)
    found, kind = answer["encoding"], answer["mime_type"]
    if found in _MARKED or (named and found and found.startswith(f"{named.lower()}-")):
        return found
    if named:
        if found == "utf-8" and "utf" not in named.lower() and not start.isascii():
            warn(f"{path} looks like UTF-8, but is read as {named}. Check --encoding.")
        return named
    if not found and kind != "application/octet-stream":
        raise InputError(f"{path} is not text but {kind}. Unpack it, or save it as CSV or text.")
    if not found or found in ("ascii", "utf-8") or (start.isascii() and "utf" not in found):
        return "utf-8"
    text = start.decode(found, "replace")
    at = odd.start() if (odd := re.search(r"[^\0-\x7f]", text)) else 0
    example = text[max(at - 20, text.rfind("\n", 0, at) + 1) : at + 20].split("\n")[0].strip()
    warn(
        f"{path} does not look like UTF-8, so it is read as {found}, as in {example!r}. That "
        f"is a guess. {_REMEDY}"
    )
    return found


def can_read_twice(path: Path) -> bool:
    """Opening /dev/stdin again may carry on where the first reading stopped."""
    return path.is_file() and not path.is_relative_to("/dev")


def joined(pieces: Iterable[str], path: Path, most: int = MAX_DOCUMENT_CHARACTERS) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > most:
            raise InputError(
                f"{path} has more than {most:,} characters, the limit for a file of its kind. "
                "Check that it is the right file, or split it."
            )
    return "".join(kept)


def whole_lines(pieces: Iterable[str], path: Path) -> Iterator[str]:
    for number, piece in enumerate(pieces, 1):
        if len(piece) > MAX_LINE_CHARACTERS and not piece.endswith("\n"):
            raise InputError(
                f"{path}, line {number}: the line has more than {MAX_LINE_CHARACTERS:,} "
                "characters. Put one item on each line."
            )
        yield piece
