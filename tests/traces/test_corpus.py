import json
from pathlib import Path

import pytest

from harness.system.errors import InputError, InputWarning
from harness.traces.corpus import RetrievalSet, read_corpus, read_retrieval
from harness.traces.making import load_texts

TEXTS = ["Where, Jürgen?", "[1] Here."]


@pytest.fixture
def beir(tmp_path):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "corpus.jsonl").write_text(
        '{"_id": "a", "title": "T", "text": "A"}\n{"_id": "b", "title": "", "text": "B"}\n'
    )
    (tmp_path / "queries.jsonl").write_text('{"_id": 1, "text": "P?"}\n{"_id": "2", "text": "Q?"}')
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n2\tb\t1\n2\ta\t0\n")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "Where, Jürgen? \n\n[1] Here.\n"),
        ("t", "Where, Jürgen?\n[1] Here."),
        ("t.csv", 'id;Text\n1;Where, Jürgen?\n2;"[1] Here."\n'),
        ("t.csv", "text\nWhere, Jürgen?\n[1] Here.\n"),
        ("t.jsonl", "\n".join(json.dumps({"query": text}) for text in TEXTS)),
        ("t.csv", ',text\n0,"Where, Jürgen?"\n1,[1] Here.\n'),
        ("t.json", json.dumps(TEXTS)),
        ("t.jsonl", json.dumps({"id": 1, "input": TEXTS})),
    ],
)
def test_each_format_gives_the_same_texts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / name) == TEXTS


def read_texts(path):
    return [text for texts in read_corpus(path).values() for text in texts]


def test_several_files_are_joined_class_by_class(tmp_path):
    (tmp_path / "a.csv").write_text("class,text\nq,one\np,two\n")
    (tmp_path / "b.csv").write_text("class,text\nq,łyk\n", "cp1250")
    (tmp_path / "c.txt").write_text("plain\n")
    paths = sorted(tmp_path.iterdir())
    joined = load_texts(paths, encoding="cp1250").corpus
    assert joined == {"q": ["one", "łyk"], "p": ["two"], None: ["plain"]}
    with pytest.raises(InputError, match=r"--mix draws nothing from .*c\.txt"):
        load_texts(paths, "q=1", encoding="cp1250")


def test_each_document_of_a_folder_is_one_text(tmp_path):
    for name in ("b.md", "a.txt", ".hidden.txt", "c.png"):
        (tmp_path / name).write_text(f"{name}\nmore\n")
    assert read_texts(tmp_path) == ["a.txt\nmore", "b.md\nmore"]


def test_a_column_of_a_folder_is_refused(beir):
    with pytest.raises(InputError, match="--texts-column is for a table"):
        read_corpus(beir, "title")


def test_a_missing_text_is_refused(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"text": "a"}\n{"Body": "b"}\n')
    with pytest.raises(InputError, match="line 2: text is missing"):
        read_corpus(tmp_path / "t.jsonl")


def test_an_unclear_column_is_asked_for(tmp_path):
    (tmp_path / "t.csv").write_text("query,body,class\nq,b,x\n")
    with pytest.raises(InputError, match="--texts-column"):
        read_corpus(tmp_path / "t.csv")
    assert read_corpus(tmp_path / "t.csv", "Body") == {"x": ["b"]}


def test_a_batch_file_gives_its_texts():
    with pytest.warns(InputWarning, match="left out 2 rows with token IDs"):
        assert read_texts(Path(__file__).parent / "logs/batch.jsonl") == ["one", "two", "three"]


def test_no_text_is_lost_to_a_fence_a_total_or_a_quotation_mark(tmp_path):
    (tmp_path / "t.csv").write_text("text,n\n```,\nTotal,3\n")
    assert read_texts(tmp_path / "t.csv") == ["```", "Total"]
    (tmp_path / "t.tsv").write_text('n\ttext\n1\t"One\n2\tTwo"\n')
    with pytest.raises(InputError, match="line 2: a cell opens with a quotation mark"):
        read_texts(tmp_path / "t.tsv")


@pytest.mark.parametrize(("name", "content"), [("t.txt", "\n \n"), ("t.csv", "class,text\n")])
def test_an_empty_corpus_is_refused(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="holds no texts"):
        read_texts(tmp_path / name)


def test_squad_labels_each_question_with_its_passage(tmp_path):
    paragraphs = [{"context": "A", "qas": []}, {"context": "B", "qas": [{"question": "Q?"}]}]
    (tmp_path / "s.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    expected = RetrievalSet(("Q?",), ("A", "B"), (frozenset({1}),))
    assert read_retrieval(tmp_path / "s.json") == expected


def test_squad_may_be_flattened(tmp_path):
    (tmp_path / "s.csv").write_text("Question,Context\nP?,A\nQ?,A\n")
    assert read_corpus(tmp_path / "s.csv") == {"question": ["P?", "Q?"], "passage": ["A"]}


def test_xquad_has_its_published_size(shared):
    found = read_retrieval(shared("data/xquad.de.json"))
    assert (len(found.questions), len(found.passages)) == (1190, 240)


def test_beir_keeps_the_questions_that_have_a_relevant_passage(beir):
    assert read_retrieval(beir) == RetrievalSet(("Q?",), ("T A", "B"), (frozenset({1}),))
    assert read_corpus(beir) == {"question": ["P?", "Q?"], "passage": ["T A", "B"]}


def test_labels_that_fit_nothing_are_refused(beir):
    (beir / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n2\tz\t1\n")
    with pytest.raises(InputError, match=r"line 2.*corpus\.jsonl lacks"):
        read_retrieval(beir)
