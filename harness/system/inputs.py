"""Text from a file, with any line ending, gzipped or not.

It is UTF-8, or what its byte-order mark or the user says: a guess would misread with no error.
A file is read once, from front to back, so pipes work.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from harness.system.errors import InputError
from harness.system.outputs import check_input

MAX_LINE_CHARACTERS = 16_000_000
MAX_DOCUMENT_CHARACTERS = 500_000_000
COUNTED_CHARACTERS = 250_000
"""A longer text is judged by a part, as a tokenizer takes over 200 bytes for each character."""
SAMPLE_BYTES = 100_000
_MARKS = {  # UTF-32's comes first, since it starts with UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_REMEDY = (
    "Correct that line, or save the file as UTF-8 text (a workbook as CSV). For a trace or texts "
    "that are wholly in another encoding, name it, as in --encoding cp1250 or utf-16-le."
)


def read_text(
    path: Path, max_characters: int = MAX_DOCUMENT_CHARACTERS, encoding: str | None = None
) -> str:
    lines = (re.sub("\r\r?\n?$", "\n", piece) for piece in iter_pieces(path, encoding))
    return join_within_limit(lines, path, max_characters)


def iter_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Every line, blank ones too, without its ending."""
    return (line.rstrip("\r\n") for line in whole_lines(iter_pieces(path, encoding), path))


def iter_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines with their endings. One that is over the limit comes in several pieces."""
    check_input(path)
    lines = 0
    try:
        with Path(path).open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            buffered = io.BufferedReader(source, SAMPLE_BYTES)
            start = buffered.peek()
            marked = (name for name, marks in _MARKS.items() if start.startswith(marks))
            if not (encoding := next(marked, encoding)):
                encoding = "utf-8"
                # UTF-16 with no mark can be valid UTF-8, with a control code in every other byte.
                if 3 * len(re.findall(rb"[\0-\x08]", start)) > len(start):
                    raise UnicodeError
            # A lone CR ends a line only where most lines end so: a stray one shifts no row.
            sample = start.decode(encoding, "ignore")
            newline = "" if len(re.findall("\r(?!\r?\n)", sample)) > sample.count("\n") else "\n"
            text = io.TextIOWrapper(buffered, encoding, "surrogateescape", newline)
            for piece in iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""):
                piece.encode()  # It fails on a byte that was escaped, and so on the very line.
                lines += 1
                yield piece
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # UTF-16's bytes cannot all be escaped.
            lines += error.object[: error.start].count(b"\n")
        name = str(encoding).removesuffix("-sig")
        raise InputError(
            f"{path}, line {lines + 1}: this is not text in {name}. {_REMEDY}"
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
        raise InputError(
            f"--encoding {encoding}: no such text encoding. Give a name such as cp1250."
        ) from None


def can_read_twice(path: Path) -> bool:
    """Whether a file can be read again from its start. /dev/stdin may carry on instead."""
    return path.is_file() and not path.is_relative_to("/dev")


def join_within_limit(
    pieces: Iterable[str], path: Path, most: int = MAX_DOCUMENT_CHARACTERS
) -> str:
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
