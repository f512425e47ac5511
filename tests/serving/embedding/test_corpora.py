import csv
import errno
import io
import json
from pathlib import Path

import numpy as np
import pytest

from harness.serving.embedding.file import embed_file
from harness.serving.embedding.source import Source
from harness.system.errors import InputError

CASES = Path(__file__).parents[2] / "cases"
ROWS = [{"key": "x 1", "body": "a b\nc"}, {"key": "007", "body": 'd, "e" f'}]


@pytest.fixture
def embed(tmp_path, small, known_unpackable):
    def embed(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_text(content)
        embed_file(Source(tmp_path / name, **options), tmp_path / "v.npy", small, force=True)
        return np.load(tmp_path / "v.npy")

    return embed


def write_table(path):
    if path.suffix == ".parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist(ROWS), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, ROWS)))
    else:
        text = io.StringIO()
        csv.writer(text).writerows([ROWS[0], *(row.values() for row in ROWS)])
        path.write_text(text.getvalue())


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_a_column_gives_the_vectors_of_its_texts_and_keeps_their_ids(embed, tmp_path, name):
    expected = embed("t.txt", 'a b c\nd, "e" f\n')
    write_table(tmp_path / name)
    assert np.array_equal(embed(name, text_column="body", id_column="key"), expected)
    assert (tmp_path / "v.ids.txt").read_text() == "x 1\n007\n"
    embed("t.txt")
    assert not (tmp_path / "v.ids.txt").exists()


@pytest.mark.parametrize(
    "content",
    ['text\na\n""\nb\n', "id,text\n1,a\n2,\n3,b", '{"text":"a"}\n{"text":""}\n{"text":"b"}'],
)
def test_an_empty_cell_keeps_its_row(embed, content):
    vectors = embed("t", content, text_column="text")
    assert np.array_equal(vectors, embed("t", "a\n\nb\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,txt\n1,a", "--text-column.*Did you mean txt"),
        ("text\na", "--id-column.*no column id"),
        ("id,text\n1,a\n,b", "line 3: id is missing"),
        ('id,text\n"1\n2",a', "line 2.*not an ID"),
        ('{"id": 1, "text": 5}', "line 1: text is 5, not a text"),
        ('{"id": 1, "text": "a"}\n\n{"id": 2, "text": "\\ud800"}', "line 3: it is not text"),
        ('id,text\n1,"a\nb"\n2,' + "a " * 20, "line 4: it has 22 tokens"),
    ],
)
def test_a_fault_names_its_place_and_leaves_nothing(embed, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        embed("t", content, text_column="text", id_column="id")
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


def test_what_pandas_writes_is_read_as_meant(embed, tmp_path):
    expected = embed("t", "a\nb\n")
    assert np.array_equal(embed("t.csv", ",text\n0,a\n1,b\n", text_column="text"), expected)
    embed("t", '{"id": 7.0, "text": "a"}', text_column="text", id_column="id")
    assert (tmp_path / "v.ids.txt").read_text() == "7\n"


def test_a_document_may_hold_line_breaks_or_nuls(embed):
    assert len(embed(CASES / "multiline.csv", text_column="text")) == 2
    assert len(embed(CASES / "pdf-nul.txt")) == 3


def test_another_encoding_gives_the_vectors_of_the_same_text(embed, tmp_path):
    expected = embed("t.txt", "á b c\nd é f\n")
    (tmp_path / "t.txt").write_text("á b c\nd é f\n", "cp1250")
    assert np.array_equal(embed("t.txt", encoding="cp1250"), expected)


@pytest.mark.parametrize("other_disk", [False, True])
def test_vectors_and_ids_are_written_through_links(embed, tmp_path, monkeypatch, other_disk):
    (far := tmp_path / "far").mkdir()
    for name in ("v.npy", "v.ids.txt"):
        (far / name).write_text("stale")
        (tmp_path / name).symlink_to(far / name)
    rename = Path.replace

    def within_a_disk(self, target):
        if other_disk and (far in self.parents) != (far in target.parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(self, target)

    monkeypatch.setattr(Path, "replace", within_a_disk)
    vectors = embed("t.csv", "id,text\nx,a\n", text_column="text", id_column="id")
    assert np.array_equal(np.load(far / "v.npy"), vectors) and len(vectors) == 1
    assert (far / "v.ids.txt").read_text() == "x\n"
    assert (tmp_path / "v.npy").is_symlink() and (tmp_path / "v.ids.txt").is_symlink()
    assert not list(tmp_path.rglob("*.partial"))
