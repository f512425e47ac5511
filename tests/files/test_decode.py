import gzip
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import InputError
from harness.files import decode
from harness.files.decode import iter_lines, read_text
from harness.files.doubts import InputWarning

LINES = ["Grüße „Jürgen“ – 5 €", "", "last"]


def lines_of(folder, data, encoding=None):
    (folder / "f").write_bytes(data)
    return list(iter_lines(folder / "f", encoding))


@pytest.mark.filterwarnings("ignore:.*guess")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_of_saving_gives_the_same_lines(tmp_path, encoding, ending, pack):
    assert lines_of(tmp_path, pack((ending.join(LINES) + ending).encode(encoding))) == LINES


def test_utf16_without_a_bom_is_found_in_chinese_too(tmp_path):
    lines = ["泵在哪里检查轴承", "温度", ""]
    with pytest.warns(InputWarning, match="read as utf-16-le"):
        assert lines_of(tmp_path, "\n".join(lines).encode("utf-16-le")) == lines[:2]


def test_only_line_endings_end_lines(tmp_path):
    odd = "a\u2028b\u2029c\x85d\x0be\x0cf\rg"
    assert lines_of(tmp_path, f"{odd}\nnext\n".encode()) == [odd, "next"]


@settings(max_examples=30)
@given(st.lists(st.text("aü泵😀 ", max_size=9), max_size=9), st.integers(1, 9))
def test_lines_do_not_depend_on_where_the_sample_ends(tmp_path_factory, lines, sample_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "SAMPLE_BYTES", sample_bytes + 4)
        data = "".join(f"{line}\r\n" for line in ["head", *lines]).encode()
        assert lines_of(tmp_path_factory.getbasetemp(), data)[1:] == lines


def test_windows_1252_is_found_after_a_long_ascii_start(tmp_path):
    with pytest.warns(InputWarning, match="read as cp1252, as in 'café'.*guess.*--encoding"):
        assert lines_of(tmp_path, b"plain\n" * 100_000 + b"caf\xe9")[-1] == "café"


def test_a_byte_that_does_not_fit_is_refused_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "SAMPLE_BYTES", 1000)
    with pytest.raises(InputError, match=r"line 5001: the text is not in utf-8.*--encoding"):
        lines_of(tmp_path, b"plain\n" * 5000 + b"caf\xe9\nmore\n")


@pytest.mark.parametrize("data", ["Grüße\n".encode() + b"caf\xe9\n", b"caf\xe9\n" + "ü".encode()])
def test_mixed_encodings_are_a_guess_unless_one_is_named(tmp_path, data):
    with pytest.warns(InputWarning, match="not look like UTF-8.*guess"):
        lines_of(tmp_path, data)
    with pytest.raises(InputError, match="mix encodings"):
        lines_of(tmp_path, data, "utf-8")


@pytest.mark.parametrize(
    "text",
    [
        "¿Dónde está la bomba? ¡Año tras año, 5 m³/h a 20 °C, nº 3!",
        "Où est la pompe ? L’été, « déjà créée » – ça coûte £5 ou 6 €…",  # noqa: RUF001
        "Það er dæla í húsinu, og þú átt að skoða nýju leguna.",
        "Smør lejet på pumpen, før æblerne høstes. Hyvää päivää!",
        "Così è più facile. A informação não está lá. Größe: ½ Maß.",
    ],
)
def test_western_text_passes_as_windows_1252(tmp_path, text):
    with pytest.warns(InputWarning, match="guess"):
        assert lines_of(tmp_path, text.encode("cp1252")) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Łożysko należy sprawdzać co tydzień."),
        ("iso8859-2", "Zawór był otwarty, a łożysko ciągle się grzało."),
        ("cp1250", "Ložisko se musí každý týden pečlivě změřit, a to může být příliš."),
        ("cp1254", "Rulmanın sıcaklığını her hafta ölçün."),  # noqa: RUF001
        ("cp1251", "Где мой кран? Вот наш цех, там вода."),
        ("koi8-r", "Где находится насос"),
        ("cp1253", "Πού είναι η αντλία"),
        ("shift_jis", "ポンプはどこですか。毎週軸受を点検してください。"),
        ("euc-kr", "펌프는 어디에 있습니까"),
        ("gbk", "泵在哪里检查轴承"),
    ],
)
def test_other_encodings_are_found_and_named(tmp_path, encoding, text):
    with pytest.warns(InputWarning, match=r"read as \w+.*--encoding"):
        assert lines_of(tmp_path, f"a\n{text}".encode(encoding)) == ["a", text]
    assert lines_of(tmp_path, text.encode(encoding), encoding) == [text]


def test_a_named_encoding_is_checked(tmp_path):
    for name in ("klingon", "hex"):
        with pytest.raises(InputError, match=f"--encoding {name}: no such"):
            lines_of(tmp_path, b"a", name)
    with pytest.raises(InputError, match="line 2: the text is not in utf-8"):
        lines_of(tmp_path, b"a\ncaf\xe9", "utf-8")
    with pytest.warns(InputWarning, match="looks like UTF-8"):
        lines_of(tmp_path, "Größe".encode(), "cp1250")
    assert lines_of(tmp_path, "泵".encode("utf-8-sig"), "cp1250") == ["泵"]
    assert lines_of(tmp_path, "the pump".encode("utf-16-be"), "utf-16") == ["the pump"]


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
        (bytes(range(256)) * 4, "binary"),
        (b"PK\x03\x04rest", "not text but application/zip.*save it as CSV"),
        (b"%PDF-1.7\n1 0 obj", "not text but application/pdf"),
        (gzip.compress(b"text" * 99, mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        lines_of(tmp_path, data)


def test_an_oversized_line_is_refused_by_number(tmp_path):
    with pytest.raises(InputError, match=r"line 2.*16,000,000"):
        lines_of(tmp_path, b"a\n" + b"x" * (decode.MAX_LINE_CHARACTERS + 1))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="nothing does not exist"):
        read_text(tmp_path / "nothing")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
