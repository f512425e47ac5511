"""Damaged bytes end in a result or in one of our errors, never in a traceback."""

import gzip
import re
from pathlib import Path
from random import Random

import pytest

from harness.model.model import load_manifest
from harness.scheduling.limits import Limits
from harness.serving.embedding.source import Source
from harness.system.errors import HarnessError
from harness.system.typed_files import read_toml
from harness.tools.logs.reading import import_trace
from harness.traces.corpus import read_corpus
from harness.traces.lengths import parse_lengths
from harness.traces.options import LogOptions, Window
from harness.traces.trace import write_trace

pytestmark = pytest.mark.filterwarnings("ignore::harness.system.errors.InputWarning")
TESTS = Path(__file__).parent.parent
ROUNDS = 20
VALUE = re.compile(rb'[:=,] ?("[^"]*"|[\d.]+|\[[^][]*\]|\{[^{}]*\})')
PIECES = [
    *(bytes([byte]) for byte in b'\0\n\r\t "\\,;:.-=[]{}09\x80\xe9\xff'),
    *(b"null", b"true", b"[]", b"{}", b"[[1]]", b'""', b"-1", b"1e999", b"NaN", b"9" * 30),
    *(b"\\ud800", b"\xef\xbb\xbf", "٣²".encode()),
]


def mutate(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        # Replacing a whole value keeps the syntax, and so reaches the code behind the parser.
        values = [found.span(1) for found in VALUE.finditer(data)]
        end = start + rng.choice([0, 1, 1, 8, len(data)])
        if values and rng.random() < 0.5:
            start, end = rng.choice(values)
        copied = data[(at := rng.randrange(len(data) + 1)) : at + 20]
        data = data[:start] + rng.choice([*PIECES, b"", copied, rng.randbytes(2)]) + data[end:]
    return data


def as_trace(path, rng):
    flags = rng.choice([{}, {}, {"spread": True}, {"duration_column": "request_time"}])
    contents = rng.choice([None, parse_lengths("16")])
    trace = import_trace(path, LogOptions(**flags), Window(limit=5), contents=contents)
    assert trace.requests[0].arrival_ns >= 0
    assert all(each.text is not None or each.tokens is not None for each in trace.requests)
    write_trace(trace, path.with_name("written"))


def as_corpus(path, rng):
    columns = rng.choice([("text",), ("text", "id"), ("2", "1")])
    list(Source(path, *columns, no_header="2" in columns, quoting=rng.choice([None, "none"])))


LOGS = [
    *sorted(TESTS.glob("samples/trace-1.*")),
    *sorted(TESTS.glob("traces/logs/*")),
    *sorted(path for path in TESTS.glob("cases/*.*") if path.suffix not in (".py", ".txt")),
]
CORPORA = ["collection.tsv", "fence.csv", "quote-merge.tsv", "total.csv", "two-ids.jsonl"]
READERS = [
    *((path, as_trace) for path in LOGS if path.name not in CORPORA),
    *((TESTS / "cases" / name, as_corpus) for name in CORPORA),
    (TESTS / "cases/multiline.csv", lambda path, rng: read_corpus(path)),
    (TESTS / "cases/polish-cp1250.txt", lambda path, rng: read_corpus(path)),
    (TESTS / "samples/manifest-1.toml", lambda path, rng: load_manifest(path)),
    (TESTS / "samples/limits-1.toml", lambda path, rng: read_toml(path, Limits)),
]


@pytest.mark.parametrize(
    "rounds", [ROUNDS, pytest.param(30 * ROUNDS, marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(("sample", "read"), READERS, ids=[path.name for path, _ in READERS])
def test_a_damaged_file_gives_a_result_or_a_clear_error(tmp_path, sample, read, rounds):
    rng, path, refused = Random(sample.name), tmp_path / sample.name, 0
    for _ in range(rounds):
        data = sample.read_bytes()
        path.write_bytes(mutate(gzip.compress(data, mtime=0) if rng.random() < 0.05 else data, rng))
        try:
            read(path, rng)
        except HarnessError as error:
            assert sample.name in str(error) or "--" in str(error)
            refused += 1
    assert refused
