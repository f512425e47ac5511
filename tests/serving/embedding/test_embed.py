import io
import os
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from harness.model.engines.onnxruntime import OnnxRuntime
from harness.model.model import load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling.batch import Layout
from harness.serving.embedding import texts as offline
from harness.serving.embedding.file import embed_file
from harness.serving.embedding.source import Source
from harness.serving.embedding.texts import Entry, Offline, RecentTexts, Tally, cut_sorted
from harness.system.errors import InputError
from tests.model import tiny

LINES = ["Where is the pump?", "", "a [PAD] b", "Check the seal. " * 20, "one\u2028line", "Größe"]
TINY_LINES = [" ".join("abcdefgh"[: n % 9] + "h" * (n % 4)) for n in range(0, 200, 7)]
OVERLONG = "Inspect the bearing temperature. " * 60


@cache
def alone(manifest, *texts):
    rows = [tokens.ids for tokens in Tokenizer(manifest).encode(texts)]
    return tiny.engine_for(manifest).encode(rows, Layout.own())


@pytest.fixture
def embed(tmp_path):
    def embed(lines, manifest, **options):
        source, out = tmp_path / "texts.txt", tmp_path / "v.npy"
        source.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        document, sentences = embed_file(Source(source), out, manifest, **options)
        return SimpleNamespace(**document, sentences=sentences), np.load(out)

    return embed


def test_each_line_gets_its_row_and_the_report_says_how(cli, tmp_path):
    (tmp_path / "texts.txt").write_text("\r\n".join(LINES), encoding="utf-16", newline="")
    ran = cli("embed", "texts.txt", "--out", "v.npy", "--json")
    vectors = np.load(tmp_path / "v.npy")
    assert (ran.status, vectors.dtype, vectors.shape) == (0, np.float32, (6, 384))
    assert np.abs(vectors - alone(load_manifest("minilm"), *LINES)).max() <= 1e-5
    expected = {"format": 1, "rows": 6, "method": "packed", "padding_share": 0, "truncated": 0}
    assert expected.items() <= ran.json.items()
    assert "Wrote 6 vectors of 384 dimensions to v.npy" in ran.err


def test_an_overlong_line_in_a_pipe_is_named_and_nothing_is_left(tmp_path):
    command = [sys.executable, "-m", "harness", "embed", "-", "--out", "v.npy"]
    done = subprocess.run(
        command, input=f"fine\n{OVERLONG}\n", cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "line 2: it has 302 tokens" in done.stderr
    assert not list(tmp_path.iterdir())


def test_overlong_lines_in_a_file_are_found_before_the_model_loads(embed, monkeypatch):
    monkeypatch.delattr(Offline, "method")
    with pytest.raises(InputError, match=r"line 3: .* --overlong truncate.* 2 lines are"):
        embed(["a", "", OVERLONG, "!" * 254, "!" * 255], load_manifest("minilm"))


def test_truncations_are_counted(embed, small):
    manifest = replace(small, overlong="truncate")
    report, vectors = embed(["a " * 30, "a " * 14], manifest, policy="single")
    assert np.array_equal(vectors[0], vectors[1])
    assert "Truncated 1 line to 16 tokens." in report.sentences


def test_an_empty_file_gives_no_rows(embed):
    report, vectors = embed([], load_manifest("minilm"))
    assert (report.rows, vectors.shape) == (0, (0, 384))


def test_stock_int8_runs_one_by_one(embed):
    manifest = load_manifest("minilm-int8")
    report, vectors = embed(LINES, manifest)
    assert (report.method, report.batches) == ("one-by-one", len(LINES))
    assert np.array_equal(vectors, alone(manifest, *LINES))


@pytest.mark.parametrize("threads", [1, 3])
def test_an_unpackable_model_is_padded_and_stays_in_order(embed, small, monkeypatch, threads):
    monkeypatch.setattr(offline, "WINDOW_TEXTS", 7)
    seen = []
    report, vectors = embed(
        TINY_LINES, small, threads=threads, on_progress=lambda *now: seen.append(now)
    )
    assert report.method == "padded"
    assert "cannot be packed: its architecture is unknown" in report.sentences[0]
    assert np.abs(vectors - alone(small, *TINY_LINES)).max() <= 1e-5
    assert seen == sorted(seen)
    assert seen[-1] == (len(TINY_LINES), len(TINY_LINES))


@pytest.mark.parametrize(
    ("spec", "batches"),
    [("single", 580), ("fixed", 73), ("longest:max_batch=100", 6), ("infinity", 19), ("tei", 73)],
)
def test_a_policy_forms_the_batches_and_turns_no_line_away(embed, small, spec, batches):
    distinct = [line + " " * turn for turn, line in enumerate(TINY_LINES * 20)]
    report, vectors = embed(distinct, small, policy=spec)
    assert (report.method, report.batches) == ("policy", batches)
    assert np.abs(vectors - np.tile(alone(small, *TINY_LINES), (20, 1))).max() <= 1e-5


def test_a_policy_may_not_batch_vectors_that_depend_on_their_batch(embed):
    manifest = load_manifest("minilm-int8")
    with pytest.raises(InputError, match="depends on its batch"):
        embed(LINES, manifest, policy="longest")
    _, vectors = embed(LINES, manifest, policy="single")
    assert np.array_equal(vectors, alone(manifest, *LINES))


def test_a_policy_that_packs_never_falls_back(embed):
    with pytest.raises(InputError, match="already quantised"):
        embed(["a"], load_manifest("minilm-int8"), policy="packed")


def test_an_endless_input_is_read_a_window_at_a_time(small):
    lines = iter(range(10**12))
    engine = Offline(small, 2, "longest:max_batch=512")
    _, block, _ = next(engine.embed((Entry("", "a") for _ in lines), Tally(), RecentTexts()))
    assert len(block) == offline.WINDOW_TEXTS
    assert next(lines) <= 2 * offline.WINDOW_TEXTS


def test_a_vector_that_is_not_finite_names_its_line(embed, small, monkeypatch):
    def encode(self, rows, layout):
        return np.array([[np.nan if len(row) == 4 else 1] for row in rows], np.float32)

    monkeypatch.setattr(OnnxRuntime, "run", encode)
    with pytest.raises(InputError, match="line 2: the model gave NaN"):
        embed(["a", "a b"], small, policy="single")


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(embed, small, tmp_path):
    out, single = tmp_path / "v.npy", "single"
    out.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        embed(["a"], small)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embed(["a"], small, policy=single, force=True, on_progress=interrupt)
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)
    _, vectors = embed(["a"] * 11, small, policy=single, force=True)
    np.save(expected := io.BytesIO(), vectors)
    assert out.read_bytes() == expected.getvalue()


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("missing.txt", "v.npy", "does not exist"),
        (".", "v.npy", "is a folder"),
        ("texts.txt", "texts.txt", "is an input of this command"),
        ("texts.txt", "pipe", "is a pipe"),
    ],
)
def test_wrong_paths_are_refused_even_with_force(small, tmp_path, source, out, message):
    (tmp_path / "texts.txt").write_text("a\n")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        embed_file(Source(tmp_path / source), tmp_path / out, small, force=True)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl.gz", "t.ndjson"])
def test_a_table_is_not_read_as_lines(cli, name):
    ran = cli("embed", name, "--out", "v.npy")
    assert ran.status == 2 and f"{name} is a table" in ran.err and "--text-column" in ran.err


def test_the_last_batches_shrink_so_that_threads_finish_together():
    def sizes(threads):
        return [len(batch) for batch in cut_sorted([16] * 128, Layout.packed(), 512, threads)]

    assert sizes(1) == [32] * 4
    assert sizes(2) == [32, 32, 21, 14, 9, 6, 4, 4, 4, 2]


@pytest.mark.parametrize("threads", [1, 3])
@given(st.lists(st.integers(1, 300)), st.sampled_from([Layout.packed(), Layout.longest()]))
def test_sorted_batches_hold_each_text_once_within_the_limit(threads, lengths, layout):
    batches = list(cut_sorted(lengths, layout, 256, threads))
    assert sorted(place for batch in batches for place in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or layout.occupied_positions([lengths[at] for at in batch]) <= 256


@pytest.mark.parametrize(("remembered", "embedded"), [(100, 4), (1, 7)])
def test_a_repeated_text_is_embedded_once_while_it_is_remembered(
    small, known_unpackable, monkeypatch, remembered, embedded
):
    monkeypatch.setattr(offline, "WINDOW_TEXTS", 3)
    monkeypatch.setattr(offline, "REMEMBERED_TEXTS", remembered)
    texts, encoder = list("aabbcdabcccc"), Offline(small, 2)
    windows = encoder.embed([Entry("", text) for text in texts], Tally(), RecentTexts())
    _, blocks, (*_, tally) = zip(*windows, strict=True)
    vectors = np.concatenate(blocks)
    assert np.abs(vectors - alone(small, *texts)).max() <= 1e-6
    each = Tokenizer(small).count("a")
    assert (tally.texts, tally.used_positions) == (12, embedded * each)
