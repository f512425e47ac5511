import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from harness.serving.embedding import texts as offline
from harness.serving.embedding.file import embed_file
from harness.serving.embedding.partial import PartialOutput
from harness.serving.embedding.source import Source
from harness.system.errors import InputError, InputWarning, MachineError

pytestmark = pytest.mark.filterwarnings("ignore:.*finished row")
SETTINGS = ("format", "name", "max_length", "overlong", "pooling", "normalize")


def table(rows, longest=14):
    rng = Random(0)
    texts = (" ".join(rng.choices("abcdefgh", k=rng.randint(1, longest))) for _ in range(rows))
    return "id,text\n" + "".join(f"d{number},{text}\n" for number, text in enumerate(texts))


def stop_at(row):
    def on_progress(done, total):
        if done > row:
            raise KeyboardInterrupt

    return on_progress


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def embed(tmp_path, small, monkeypatch, known_unpackable):
    """Five windows of ten rows, into a folder of the given name."""
    monkeypatch.setattr(offline, "WINDOW_TEXTS", 10)
    (tmp_path / "t.csv").write_text(table(45))

    def embed(folder="out", source=tmp_path / "t.csv", manifest=small, threads=2, **options):
        texts, out = Source(source, text_column="text", id_column="id"), tmp_path / folder / "v.npy"
        return embed_file(texts, out, manifest, threads=threads, **options)[0]

    return embed


@pytest.fixture
def same_as_unbroken(embed, tmp_path):
    def check(**options):
        embed("unbroken", **options)
        assert files(tmp_path / "out") == files(tmp_path / "unbroken")

    return check


@pytest.fixture
def interrupted(embed):
    with pytest.raises(KeyboardInterrupt):
        embed(on_progress=stop_at(20))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_resumed_run_gives_an_unbroken_runs_files_and_figures(embed, small, tmp_path, threads):
    (tmp_path / "t.csv").write_text(table(45, longest=20))
    manifest = replace(small, overlong="truncate")
    for row in (10, 30):
        kept = pytest.warns(InputWarning, match=f"keeps {row} finished rows.*--resume")
        with kept, pytest.raises(KeyboardInterrupt):
            embed(manifest=manifest, threads=threads, resume=True, on_progress=stop_at(row))
    resumed = embed(manifest=manifest, threads=None, resume=True)
    whole = embed("unbroken", manifest=manifest, threads=threads)
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")
    assert resumed["resumed_rows"] == 30 and whole["truncated"]
    own = {key: whole[key] for key in ("out", "ids", "elapsed_ms", "resumed_rows")}
    assert resumed | own == whole


def test_kept_rows_are_dropped_only_when_forced(embed, interrupted, same_as_unbroken):
    with pytest.raises(InputError, match=r"--resume to go on.*--force to start again"):
        embed()
    assert embed(force=True)["resumed_rows"] == 0
    same_as_unbroken()


def test_a_forced_run_that_cannot_start_leaves_the_kept_rows(embed, interrupted):
    with pytest.raises(InputError, match="singel"):
        embed(force=True, policy="singel")
    assert embed(resume=True)["resumed_rows"] == 20


def test_resuming_needs_the_same_manifest_policy_and_finished_texts(
    embed, interrupted, same_as_unbroken, small, tmp_path
):
    with pytest.raises(InputError, match="manifest tiny is not the one"):
        embed(resume=True, manifest=replace(small, normalize=False))
    with pytest.raises(InputError, match="the earlier run had no --policy"):
        embed(resume=True, policy="single")
    for other in (table(45).replace("d19,", "d19,h"), table(19)):
        (tmp_path / "t.csv").write_text(other)
        with pytest.raises(InputError, match=r"the first 20 texts .* have changed"):
            embed(resume=True)
    (tmp_path / "t.csv").write_text(table(45).replace("d20,", "d20,h"))
    assert embed(resume=True)["resumed_rows"] == 20
    same_as_unbroken()


def test_an_overlong_text_in_a_pipe_costs_only_its_own_window(embed, same_as_unbroken):
    reader, writer = os.pipe()
    os.write(writer, table(45).replace("d23,", "d23," + "a " * 20).encode())
    os.close(writer)
    with pytest.raises(InputError, match="line 25: it has"):
        embed(source=Path(f"/dev/fd/{reader}"))
    os.close(reader)
    assert embed(resume=True)["resumed_rows"] == 20
    same_as_unbroken()


# Each window syncs its rows and then its checkpoint. The last two syncs publish the files.
@pytest.mark.parametrize("syncs", range(12))
def test_a_disk_that_fills_at_any_write_can_be_resumed(embed, same_as_unbroken, syncs):
    left = iter(range(syncs))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MachineError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        embed()
    assert embed(resume=True)["resumed_rows"] == min(45, syncs // 2 * 10)
    same_as_unbroken()


def test_a_run_that_ended_before_tidying_up_can_be_resumed(embed, same_as_unbroken, tmp_path):
    def discard(self):
        if self.out.exists():
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PartialOutput, "discard", discard)
        embed()
    assert embed(resume=True)["resumed_rows"] == 45
    same_as_unbroken()


@pytest.mark.parametrize("name", ["vectors.npy", "checkpoint.json"])
def test_damaged_work_is_not_resumed(embed, interrupted, tmp_path, name):
    os.truncate(tmp_path / "out/v.npy.partial" / name, 50)
    with pytest.raises(InputError, match="is damaged"):
        embed(resume=True)


def test_a_folder_in_use_or_with_other_files_is_left_alone(embed, tmp_path):
    output = PartialOutput(tmp_path / "out/v.npy")
    with output.held(False, False), pytest.raises(InputError, match="another command is writing"):
        embed(force=True)
    output.folder.mkdir(parents=True)
    (output.folder / "notes").write_text("mine")
    with pytest.raises(InputError, match="holds notes"):
        embed(force=True)
    assert files(output.folder) == {"notes": b"mine"}


@pytest.mark.slow
def test_a_large_corpus_killed_three_times_equals_the_unbroken_one(small, tmp_path):
    rng, rows = Random(1), 100_000
    (tmp_path / "t.txt").write_text("".join(table(rows).replace(",", " ").splitlines(True)[1:]))
    manifest = msgspec.to_builtins(replace(small, overlong="truncate"))
    lines = [f"{key} = {json.dumps(manifest[key])}" for key in SETTINGS]
    for part in ("model", "tokenizer"):
        lines += [f"[{part}]", *(f'{key} = "{manifest[part][key]}"' for key in ("file", "sha256"))]
    (tmp_path / "tiny.toml").write_text("\n".join(lines))

    def start(folder):
        command = [sys.executable, "-m", "harness", "embed", "t.txt", "--manifest", "tiny.toml"]
        return subprocess.Popen([*command, "--out", f"{folder}/v.npy", "--resume"], cwd=tmp_path)

    def rows_kept():
        with suppress(FileNotFoundError):
            kept = (tmp_path / "out/v.npy.partial/checkpoint.json").read_text()
            return json.loads(kept)["tally"]["texts"]
        return 0

    for third, how in enumerate([signal.SIGKILL, signal.SIGINT, signal.SIGTERM]):
        process, target = start("out"), 25_000 * third + rng.randrange(1, 25_000)
        while rows_kept() < target and process.poll() is None:
            time.sleep(rng.uniform(0, 0.02))
        process.send_signal(how)
        assert process.wait() != 0 and rows_kept() >= target
    assert start("out").wait() == start("unbroken").wait() == 0
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")


ENGINE = """
def encode(texts):
    return [[len(text), {change}] for text in texts]
"""


@pytest.mark.parametrize("change", ["2", "1 + (len(text) > 40)", "1, 1"])
def test_resuming_refuses_an_engine_that_gives_other_vectors(embed, small, tmp_path, change):
    (tmp_path / "t.csv").write_text(table(45).replace("d4,", "d4," + "a" * 40))
    file = tmp_path / "svc.py"
    given = {"engine": f"{file}:encode", "threads": 1}
    file.write_text(ENGINE.format(change="1"))
    with pytest.raises(KeyboardInterrupt):
        embed(on_progress=stop_at(20), **given)
    file.write_text(ENGINE.format(change=change))
    with pytest.raises(InputError, match="gives other vectors"):
        embed(resume=True, **given)
    file.write_text(ENGINE.format(change="1  * 1"))
    assert embed(resume=True, **given)["resumed_rows"] == 20


def test_unfinished_work_records_its_prompt(embed, small):
    prompted = replace(small, prompts={"query": " "})
    with pytest.raises(KeyboardInterrupt):
        embed(manifest=prompted, prompt_name="query", on_progress=stop_at(20))
    with pytest.raises(InputError, match="the prompt is not, which was query"):
        embed(resume=True, prompt_name="none")


def test_work_that_records_no_prompt_goes_on(embed, interrupted, same_as_unbroken, tmp_path):
    file = tmp_path / "out/v.npy.partial/checkpoint.json"
    file.write_text(file.read_text().replace('"prompt_name":null,', ""))
    assert "prompt" not in file.read_text()
    assert embed(resume=True, prompt_name="none")["resumed_rows"] == 20
    same_as_unbroken()
