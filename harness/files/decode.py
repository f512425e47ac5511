"""Text from a file however it was saved: any common encoding and line ending, gzipped or not.

A file is read once, from front to back, so pipes work. Every line ending comes out as "\\n".
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from harness.core.errors import InputError

MAX_LINE_CHARACTERS = 16_000_000
MAX_DOCUMENT_CHARACTERS = 500_000_000
_BLOCK_BYTES = 1 << 18

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    b"%PDF-": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
}
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")
# Western text has neither UTF-8's commonest sequences nor long runs of accented letters.
_NOT_WESTERN = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]|[\xc0-\xff]{5}|[\x81-\xff]{12}")
_CRLF = re.compile("\r\r?\n")


def read_text(path: Path, max_characters: int = MAX_DOCUMENT_CHARACTERS) -> str:
    return join_chunks(iter_chunks(path), path, max_characters)


def iter_lines(path: Path) -> Iterator[str]:
    """Every line, blank ones too, without its ending."""
    return split_lines(iter_chunks(path), path)


def iter_chunks(path: Path) -> Iterator[str]:
    """The text in large pieces, for a reader that looks at the start before it picks a parser."""
    return _unify_endings(_decode(_blocks(Path(path)), path))


def join_chunks(
    chunks: Iterable[str], path: Path, max_characters: int = MAX_DOCUMENT_CHARACTERS
) -> str:
    kept, size = [], 0
    for chunk in chunks:
        kept.append(chunk)
        size += len(chunk)
        if size > max_characters:
            raise InputError(
                f"{path} has more than {max_characters:,} characters, the limit for a file of its "
                "kind. Check that it is the right file, or split it."
            )
    return "".join(kept)


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    rest, lines_before = "", 0
    for chunk in chunks:
        lines = chunk.split("\n")
        lines[0] = rest + lines[0]
        if len(lines[0]) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {lines_before + 1}: the line has more than "
                f"{MAX_LINE_CHARACTERS:,} characters. Put one item on each line."
            )
        rest = lines.pop()
        lines_before += len(lines)
        yield from lines
    if rest:
        yield rest


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            source: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if zipped else file
            yield from iter(partial(source.read, _BLOCK_BYTES), b"")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from None


def _encoding(head: bytes, path: Path) -> str:
    for bom, name in _BOMS:
        if head.startswith(bom):
            return name
    for signature, what in _SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{path} is not text but {what}.")
    sample = head[:8192]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > 3 * min(even, odd):
        name = "utf-16-le" if odd > even else "utf-16-be"
        # Outside Latin scripts, the only zero bytes may be those of the line endings.
        endings = sample.decode(name, "replace").count("\n")
        if max(even, odd) >= len(sample) / 5 or endings > sample.count(b"\n") / 2:
            return name
    if len(_CONTROLS.findall(sample)) > max(2, len(sample) / 50):
        raise InputError(f"{path} holds binary data, not text. Export it as UTF-8 text.")
    return "utf-8"


def _decode(blocks: Iterator[bytes], path: Path) -> Iterator[str]:
    head = next(blocks, b"")
    encoding = _encoding(head, path)
    decoder = codecs.getincrementaldecoder(encoding)()
    undecided, lines_before = encoding == "utf-8", 0

    def refuse(before: bytes) -> InputError:
        line = lines_before + before.count(b"\n") + 1
        return InputError(
            f"{path}, line {line}: the text is damaged, mixes encodings, or is in none of UTF-8, "
            "UTF-16 and Windows-1252. Save it as UTF-8."
        )

    for block in chain([head], blocks, [b""]):
        try:
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                if not undecided:
                    raise
                # All before this block was ASCII, which reads the same in either encoding.
                block, encoding, first_fault = error.object, "cp1252", error.start
                if _NOT_WESTERN.search(block):
                    raise refuse(block[:first_fault]) from None
                decoder = codecs.getincrementaldecoder(encoding)()
                text = decoder.decode(block)
        except UnicodeDecodeError as error:
            raise refuse(error.object[: error.start]) from None
        if encoding == "cp1252" and (foreign := _NOT_WESTERN.search(block)):
            raise refuse(block[: foreign.start()])
        undecided = undecided and text.isascii()
        lines_before += text.count("\n")
        yield text


def _unify_endings(chunks: Iterable[str]) -> Iterator[str]:
    """A lone CR ends a line only in a file whose lines mostly end so: a stray one shifts no row."""
    held, cr_ends_lines = "", None
    for chunk in chunks:
        text = held + chunk
        # The LF that belongs to a final CR may open the next chunk.
        held = "\r" * text[-2:].count("\r") if text.endswith("\r") else ""
        text = text.removesuffix(held)
        if "\r" in text:
            text = _CRLF.sub("\n", text)
        if cr_ends_lines is None and ("\r" in text or "\n" in text):
            cr_ends_lines = text.count("\r") > text.count("\n")
        if text:
            yield text.replace("\r", "\n") if cr_ends_lines else text
    if held:
        yield "\n" * len(held)
