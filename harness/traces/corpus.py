"""Real texts: plain lines, a table, SQuAD's layout, a BEIR folder or a folder of documents."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness.system.errors import InputError, warn
from harness.system.inputs import read_text
from harness.system.messages import counted
from harness.traces.tables.reading import read_table
from harness.traces.tables.table import (
    NESTED_TEXTS,
    TEXT_KEYS,
    Query,
    Table,
    is_number,
    is_token_ids,
)

Corpus = dict[str | None, list[str]]
"""Texts by class. Those without one are under None."""

_TEXT_KEYS = (*TEXT_KEYS, "question", "passage", "context", "document", "body", *NESTED_TEXTS)
_RETRIEVAL_KEYS = ("paragraphs", "question", "context", "passage")
_BEIR_STEMS = {"question": "queries", "passage": "corpus"}
_DOCUMENT_SUFFIXES = (".txt", ".md", ".rst", ".text")


@dataclass(frozen=True)
class RetrievalSet:
    questions: tuple[str, ...]
    passages: tuple[str, ...]
    relevant: tuple[frozenset[int], ...]
    """For each question, the indexes of the passages that answer it.

    A labelled passage that the set lacks has an index beyond the last, so it is never found.
    """
    own: dict[int, int] = field(default_factory=dict)
    """The passage with a question's own ID, if any. BEIR leaves it out of that one's ranking."""


class _Question(msgspec.Struct):
    question: str


class _Paragraph(msgspec.Struct):
    context: str
    qas: list[_Question] = []


def read_corpus(path: Path, column: str | None = None, encoding: str | None = None) -> Corpus:
    if (path := Path(path)).is_dir():
        if column:
            raise InputError(f"--texts-column is for a table, and {path} is a folder. Drop it.")
        corpus = _folder(path, encoding)
    else:
        wanted = [*_TEXT_KEYS, *_RETRIEVAL_KEYS, "class", *filter(None, [column])]
        table = read_table(path, Query(wanted, "corpus", encoding, unnamed=["text"]))
        if not column and (found := _labelled(table)):
            corpus = {"question": list(found.questions), "passage": list(found.passages)}
        else:
            corpus = _by_class(table, column) if table.names else {}
    kept = {name: list(filter(None, map(str.strip, texts))) for name, texts in corpus.items()}
    if not any(kept.values()):
        raise InputError(f"{path} holds no texts. Give a file with one text on each line.")
    return {name: texts for name, texts in kept.items() if texts}


def read_retrieval(path: Path, encoding: str | None = None) -> RetrievalSet:
    if (path := Path(path)).is_dir():
        found: RetrievalSet | None = _beir(path, encoding)
    else:
        found = _labelled(read_table(path, Query(_RETRIEVAL_KEYS, "corpus", encoding)))
    if not (found and found.questions):
        raise InputError(
            f"{path} holds no questions with their passages. Give a file in SQuAD's layout, a "
            "table with the columns question and context, or a BEIR folder."
        )
    return found


def _by_class(table: Table, column: str | None) -> Corpus:
    keys = [table.find(column, "--texts-column")] if column else _TEXT_KEYS
    # A batch file's body is an object, with the texts within it.
    found = [
        key for key in keys if key in table.columns and set(map(type, table.columns[key])) != {dict}
    ]
    if not found or (len(found) > 1 and "text" not in found):
        raise table.lacks("clear column of texts", "Call it text, or name it with --texts-column.")
    # A cell may hold a list of texts, as the input of a call does.
    lists = [cell if isinstance(cell, list) else [cell] for cell in table.columns[found[0]]]
    if found[0] in ("input", *NESTED_TEXTS) and (count := sum(map(_is_tokenised, lists))):
        warn(f"{table.path}: left out {counted(count, 'row')} with token IDs in place of texts.")
        lists = [[] if _is_tokenised(cells) else cells for cells in lists]
    table = table.select([row for row, cells in enumerate(lists) for _ in cells])
    table = table.with_column(found[0], [cell for cells in lists for cell in cells])
    if not table.separator:  # In CSV a text can only be blank, and blank ones are skipped.
        table.require(found[0])
    corpus: Corpus = {}
    for name, text in zip(table.read_classes("class"), table.read_texts(found[0]), strict=True):
        corpus.setdefault(name, []).append(text or "")
    return corpus


def _is_tokenised(inputs: list[object]) -> bool:
    return is_token_ids(inputs) or any(map(is_token_ids, inputs))


def _required(table: Table, key: str) -> list[str]:
    table.require(key)
    return [text or "" for text in table.read_texts(key)]


def _labelled(table: Table) -> RetrievalSet | None:
    """Read questions with passages: in SQuAD's nested layout, or a pair on each row."""
    passage = next((key for key in ("context", "passage") if key in table.columns), None)
    paragraphs: list[_Paragraph] = []
    if "paragraphs" in table.columns:
        for row, cell in enumerate(table.columns["paragraphs"]):
            try:
                paragraphs += msgspec.convert(cell, list[_Paragraph])
            except ValueError as error:
                raise table.fault(row, f"not in SQuAD's layout ({error}). Correct it.") from None
    elif passage and "question" in table.columns:
        rows = zip(_required(table, passage), _required(table, "question"), strict=True)
        paragraphs = [_Paragraph(context, [_Question(question)]) for context, question in rows]
    else:
        return None
    indexes = {text: n for n, text in enumerate(dict.fromkeys(each.context for each in paragraphs))}
    questions = tuple(qa.question for each in paragraphs for qa in each.qas)
    relevant = tuple(frozenset([indexes[each.context]]) for each in paragraphs for _ in each.qas)
    return RetrievalSet(questions, tuple(indexes), relevant)


def _folder(folder: Path, encoding: str | None) -> Corpus:
    if _beir_file(folder, "corpus"):
        stems = {name: stem for name, stem in _BEIR_STEMS.items() if _beir_file(folder, stem)}
        return {
            name: [*_beir_texts(folder, stem, encoding).values()] for name, stem in stems.items()
        }
    documents = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _DOCUMENT_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not documents:
        raise InputError(
            f"{folder} holds neither BEIR's corpus.jsonl nor documents "
            f"({', '.join(_DOCUMENT_SUFFIXES)}). Give another folder, or a file of texts."
        )
    return {None: [read_text(path, encoding=encoding) for path in documents]}


def _beir_file(folder: Path, stem: str) -> Path | None:
    paths = (folder / f"{stem}{suffix}" for suffix in (".jsonl", ".jsonl.gz", ".parquet"))
    return next(filter(Path.is_file, paths), None)


def _beir_texts(folder: Path, stem: str, encoding: str | None) -> dict[str | None, str]:
    """Read a BEIR file's texts by ID. A title goes before its text, as in BEIR's evaluation."""
    if not (path := _beir_file(folder, stem)):
        raise InputError(f"{folder} has no {stem}.jsonl. Give a BEIR folder, or a SQuAD file.")
    table = read_table(path, Query(["_id", "title", "text"], "corpus", encoding))
    if not {"_id", "text"} <= set(table.columns):
        raise table.lacks("_id or no text", "Give a BEIR folder.")
    table.require("_id")
    ids, texts = table.read_names("_id"), dict[str | None, str]()
    rows = zip(ids, table.read_texts("title"), _required(table, "text"), strict=True)
    for row, (name, title, text) in enumerate(rows):
        if name in texts:
            raise table.bad_cell(row, "_id", "like an earlier row's. Give each its own.")
        texts[name] = f"{title} {text}" if title else text
    return texts


def _beir(folder: Path, encoding: str | None) -> RetrievalSet:
    """Read a BEIR folder. Questions with no relevant passage belong to another split, and go."""
    passages, questions = (_beir_texts(folder, stem, encoding) for stem in ("corpus", "queries"))
    splits = ["qrels/test.tsv", "qrels/dev.tsv", "qrels.tsv", "qrels/train.tsv"]
    if not (path := next(filter(Path.is_file, map(folder.joinpath, splits)), None)):
        raise InputError(f"{folder} has no relevance labels. Add one of: {', '.join(splits)}.")
    keys = ["queryid", "corpusid", "score"]
    table = read_table(path, Query(keys, encoding=encoding, unnamed=keys))
    if set(keys) != set(table.columns):
        raise InputError(f"{path} needs the header query-id, corpus-id, score. Add it.")
    indexes = {name: index for index, name in enumerate(passages)}
    relevant: dict[str | None, set[int]] = {}
    dangling: dict[str, list[int]] = {"queries": [], "corpus": []}
    rows = zip(table.read_names("queryid"), table.read_names("corpusid"), strict=True)
    for row, (question, passage) in enumerate(rows):
        if not is_number(score := table.columns["score"][row]):
            raise table.bad_cell(row, "score", "not a number. Correct it, or remove the row.")
        # Some sets mark a passage that was judged and found useless with -1.
        if str(score).strip().startswith("-") or not str(score).strip(" 0.,"):
            continue
        if question not in questions:
            dangling["queries"].append(row)
            continue
        if passage not in passages:
            dangling["corpus"].append(row)
        relevant.setdefault(question, set()).add(indexes.setdefault(passage, len(indexes)))
    found_any = any(min(each) < len(passages) for each in relevant.values())
    for stem, key, effect in (
        ("queries", "queryid", "Such a query is skipped"),
        ("corpus", "corpusid", "Such a document counts as a miss"),
    ):
        if lost := dangling[stem]:
            if not found_any:
                cause = f"which {stem}.jsonl lacks, and no label fits. Use this set's own labels."
                raise table.bad_cell(lost[0], key, cause)
            warn(
                f"{path}: {stem}.jsonl lacks the {table.names[key]} of "
                f"{counted(len(lost), 'label')}, first {table.place(lost[0])}. {effect}."
            )
    return RetrievalSet(
        tuple(questions[name] for name in relevant),
        tuple(passages.values()),
        tuple(map(frozenset, relevant.values())),
        {n: indexes[name] for n, name in enumerate(relevant) if name in passages},
    )
