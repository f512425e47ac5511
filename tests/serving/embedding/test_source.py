"""Every row of a corpus gives exactly its text, or the reading stops and says why."""

import csv
import json
from random import Random

import pytest

from harness.serving.embedding.source import Source
from harness.system.errors import InputError, InputWarning
from harness.traces.tables import reading

pytestmark = pytest.mark.filterwarnings("error::harness.system.errors.InputWarning")
PIECES = [
    *'""""\t\n\r,;|  \\#{}[]aü泵😀\u2028\x85\xa0\x0c\0\x1b7',
    *("\r\n", "```", "Total", "text", "id", "sep=;", "NaN", "// ", "The pump is in the hall."),
]


def with_csv(path, rows, rng):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"])) as file:
        csv.writer(file, delimiter=separator_of(path, rng), quoting=quoting).writerows(rows)


def with_pandas(path, rows, rng):
    frame = pytest.importorskip("pandas").DataFrame(rows[1:], columns=rows[0])
    frame.to_csv(path, sep=separator_of(path, rng), index=rng.random() < 0.3)


def as_json_lines(path, rows, rng):
    escaped = rng.random() < 0.5
    lines = (json.dumps(dict(zip(rows[0], r, strict=True)), ensure_ascii=escaped) for r in rows[1:])
    path.write_text("\n".join(lines))


def as_plain_rows(path, rows, rng):
    path.write_text("".join("\t".join(row) + rng.choice(["\n", "\r\n"]) for row in rows))


def separator_of(path, rng):
    return "\t" if path.suffix == ".tsv" else rng.choice(",,;|")


@pytest.mark.parametrize("rounds", [60, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("write", "name", "quoting"),
    [
        *((write, name, "csv") for write in (with_csv, with_pandas) for name in ("t.csv", "t.tsv")),
        (as_json_lines, "t.jsonl", None),
        (as_plain_rows, "t.tsv", "none"),
    ],
)
def test_any_texts_come_back_unchanged_or_are_refused(tmp_path, write, name, quoting, rounds):
    rng, path, refused = Random(0), tmp_path / name, 0
    pieces = PIECES
    if write is as_plain_rows:  # Such rows cannot hold a tab or a line break.
        pieces = [each for each in pieces if not set(each) & set("\t\r\n")]
    if write is with_pandas:  # Before Python 3.13, it may leave a lone CR outside quotes.
        pieces = [each for each in pieces if each != "\r"]
    for _ in range(rounds):
        names = rng.choice([["text"], ["id", "text"], ["text", "id"], ["id", "text", "note"]])
        least = write is as_plain_rows and names == ["text"]  # Or the row is a blank line.
        rows = [
            [
                f"d{n}" if column == "id" else "".join(rng.choices(pieces, k=rng.randint(least, 4)))
                for column in names
            ]
            for n in range(rng.randint(1, 5))
        ]
        bare = write in (with_csv, as_plain_rows) and "id" in names and rng.random() < 0.3
        write(path, rows if bare else [names, *rows], rng)
        column = str(names.index("text") + 1) if bare else "text"
        expected = [row[names.index("text")] for row in rows]
        # In a file of a few bytes, a NUL can pass for UTF-16, which is refused.
        flags = {"no_header": bare, "encoding": "utf-8" if "\\x00" in repr(rows) else None}
        try:
            assert texts(path, column, **flags) == expected, path.read_bytes()
        except InputError as error:
            refused += 1
            if not (bare and "Add a header" in str(error)):
                assert "--quoting" in str(error) and name == "t.tsv", path.read_bytes()
                assert texts(path, column, **flags, quoting=quoting) == expected
    assert refused < rounds / 2


def texts(path, *columns, **flags):
    return [entry.text for entry in Source(path, *columns, **flags)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", column="text", **flags):
        (tmp_path / name).write_bytes(content.encode())
        return texts(tmp_path / name, column, **flags)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffid;text\r\n1; a \r\n;\r\n\r\n2;b\r\n",
        "sep=|\nID|Text|\n1| a |\n2|b\n",
        "id\ttext\r1\t a \r2\tb\r",
        "text,Text\n a ,x\nb,y\n",
        '[{"text": " a "}, {"text": "b"}]',
    ],
)
def test_a_corpus_as_people_save_it_is_read(read, content):
    assert read(content) == [" a ", "b"]


@pytest.mark.parametrize("title", ["Manuals\n", "Manuals,\n,\n", "Date,2024-01-31\n\n"])
def test_a_title_is_left_out_with_a_word(read, title):
    with pytest.warns(InputWarning, match="taken for the header, so the 1 line above it"):
        assert read(f"{title}id,text\n1,a\n") == ["a"]


def test_a_blank_line_between_lone_texts_is_a_missing_text(read):
    assert read('text\na\n""\n\n') == ["a", ""]
    with pytest.raises(InputError, match=r"line 3: text is missing.*--missing-as-empty"):
        read("text\na\n\nb\n")
    assert read("text\na\n\nb\n", missing_as_empty=True) == ["a", "", "b"]


def test_several_columns_are_joined_and_each_must_be_there(read):
    both = ("title", "text")
    assert read("text,title\na,T\nb,\n,U\n", column=both) == ["T a", "b", "U"]
    rows = '{"title": "T", "text": "a"}\n{"title": null, "text": "b"}'
    with pytest.raises(InputError, match="line 2: title is missing"):
        read(rows, "t.jsonl", both)
    assert read(rows, "t.jsonl", both, missing_as_empty=True) == ["T a", "b"]


def test_tabs_take_the_one_quoting_that_fits(read):
    assert read('id\ttext\n1\t"Hi," she said\n2\t"Go"\n') == ['"Hi," she said', '"Go"']
    assert read('id\ttext\n1\t"two\nlines"\n2\t"""Go"""\n') == ["two\nlines", '"Go"']


def test_pandas_numbers_are_names(read):
    assert read(",0,1\n0,a,b\n", column="1") == ["b"]


@pytest.mark.parametrize("row", ['{"n": 1}\n', "{}\n"])
def test_a_key_may_first_appear_late(read, monkeypatch, row):
    monkeypatch.setattr(reading, "ROWS_PER_STEP", 2)
    rows = row * 5 + '{"text": "a"}'
    assert read(rows, "t.jsonl", missing_as_empty=True) == [""] * 5 + ["a"]
    with pytest.raises(InputError, match="line 1: text is missing"):
        read(rows, "t.jsonl")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("id,text\n1,one\ntwo\n", {}, "line 3: the row has 1 cell,"),
        ("id,text\n1,one, two\n", {}, "line 2: the row has 3 cells"),
        ('id,text\n1,"Hi," she said\n', {}, "line 2: a quote.*--quoting none"),
        ("id,content\n1,one\n2,Text.\n3,two\n", {}, "line 3.*may be the header, or a row"),
        ("Text,TEXT\na,b\n", {}, "line 2: the columns TEXT and Text may both be text"),
        ('{"text": "a"}\n{"Text": "b"}', {}, "line 2: the columns Text and text may both"),
        ('{"text": "a"}\nb\n', {}, "line 2: not valid JSON"),
        ("1;a,b\n", {"column": "2", "no_header": True}, "both ',' and ';'"),
        ("1,a\n", {"column": "3", "no_header": True}, "no column 3. Choose from: 1, 2"),
        ("1,a\n", {"no_header": True}, "no column text. Choose from: 1, 2"),
        ("1,a\n", {"name": "t", "column": None, "no_header": True}, "--no-header needs a table"),
        ("a\n", {"name": "t", "column": None, "missing_as_empty": True}, "needs a table"),
        ("id,text\n1,a\n", {"column": None}, "is a table.*--text-column"),
        ('{"text": "a"}', {"name": "t.jsonl", "quoting": "none"}, "--quoting is for CSV"),
        ("one\n\ntext\ntwo\n", {}, "line 3.*may be the header, or a row"),
    ],
)
def test_what_could_lose_a_text_is_refused(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)
