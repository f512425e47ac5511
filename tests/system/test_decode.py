import gzip
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.system import inputs
from harness.system.errors import InputError
from harness.system.inputs import iter_lines, read_text

LINES = ["Grüße „Jürgen“ – 5 €", "", "last"]


def lines_of(folder, data, encoding=None):
    (folder / "f").write_bytes(data)
    return list(iter_lines(folder / "f", encoding))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_gives_the_same_lines(tmp_path, encoding, ending, pack):
    data = f"\ufeff{ending.join(LINES)}{ending}".encode(encoding)
    assert lines_of(tmp_path, pack(data)) == LINES


def test_only_line_endings_end_lines(tmp_path):
    odd = "a\u2028b\u2029c\x85d\x0be\x0cf\rg"
    assert lines_of(tmp_path, f"{odd}\nnext\n".encode()) == [odd, "next"]


@settings(max_examples=30)
@given(st.lists(st.text("aü泵😀 ", max_size=9), max_size=9), st.integers(1, 9))
def test_lines_do_not_depend_on_where_the_sample_ends(tmp_path_factory, lines, sample_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "SAMPLE_BYTES", sample_bytes + 4)
        data = "".join(f"{line}\r\n" for line in ["head", *lines]).encode()
        assert lines_of(tmp_path_factory.getbasetemp(), data)[1:] == lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("good", [2, 30_000])
def test_a_byte_that_does_not_fit_is_refused_by_its_line(tmp_path, pack, ending, good):
    data = ending.join([*["Größe".encode()] * good, b"caf\xe9", b"more"])
    with pytest.raises(InputError, match=rf"line {good + 1}: .*not text in utf-8.*--encoding"):
        lines_of(tmp_path, pack(data))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est la pompe ?"),
        ("cp1250", "Łożysko należy sprawdzać co tydzień."),
        ("shift_jis", "ポンプはどこですか。"),
        ("utf-16-le", "Where is the pump?"),
        ("utf-16-be", "Где находится насос"),
        ("utf-16-le", "泵在哪里检查轴承"),
    ],
)
def test_another_encoding_is_read_only_if_it_is_named(tmp_path, encoding, text):
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        lines_of(tmp_path, text.encode(encoding))
    assert lines_of(tmp_path, text.encode(encoding), encoding) == [text]


def test_a_named_encoding_is_checked(tmp_path):
    for name in ("klingon", "hex"):
        with pytest.raises(InputError, match=f"--encoding {name}: no such"):
            lines_of(tmp_path, b"a", name)
    with pytest.raises(InputError, match="line 2: this is not text in utf-8"):
        lines_of(tmp_path, b"a\ncaf\xe9", "utf-8")
    assert lines_of(tmp_path, "泵".encode("utf-8-sig"), "cp1250") == ["泵"]
    with pytest.raises(InputError, match="not text in utf-16"):
        lines_of(tmp_path, "the pump".encode("utf-16-be"), "utf-16")


@pytest.mark.parametrize("text", ["Item\0\n", "abc\0\nde\0\n", "A\x001 is it.\n" * 900])
def test_a_few_nuls_are_text(tmp_path, text):
    assert lines_of(tmp_path, text.encode()) == text.splitlines()


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress("ä\nb".encode("utf-16")))
    os.close(writer)
    assert read_text(Path(f"/dev/fd/{reader}")) == "ä\nb"
    os.close(reader)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bytes(range(256)) * 4, "not text"),
        (b"PK\x03\x04\x14\0\0\0\x08\0rest", "not text.*a workbook as CSV"),
        (b"%PDF-1.7\n%\xe2\xe3\n1 0 obj", "line 2: this is not text"),
        (gzip.compress(b"text" * 99, mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        lines_of(tmp_path, data)


def test_an_oversized_line_is_refused_by_number(tmp_path):
    with pytest.raises(InputError, match=r"line 2.*16,000,000"):
        lines_of(tmp_path, b"a\n" + b"x" * (inputs.MAX_LINE_CHARACTERS + 1))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="nothing does not exist"):
        read_text(tmp_path / "nothing")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
