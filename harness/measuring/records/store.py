"""Writing and opening results, of any released format. A result is a folder with `result.json`.

A key that a file lacks takes its field's default. Any other migration belongs here.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from harness.measuring.records.result import FORMAT, Result, Scenario
from harness.scheduling.trial import Trial
from harness.system.errors import InputError
from harness.system.outputs import atomic_writer, locked, own, write_atomically
from harness.system.typed_files import read_versioned
from harness.tool_table import TOOLS, experiments, tool_module

FILE_NAME = "result.json"
DEFAULT_PARENT = Path("runs")
EXPORTS = {
    "html": "report.html",
    "markdown": "report.md",
    "csv": "requests.csv",
    "chrome-trace": "chrome-trace.json",
}
"""What `report` writes beside a result, by format."""
REPRODUCER = "reproducer.py"
REPLAYS = "measured"
"""The folder, inside a prediction's, that holds the replays of `--validate`."""
_WRITTEN_BESIDE: tuple[str, ...] = (EXPORTS["html"], REPRODUCER)
_ITEMS_A_PIECE = 10_000

T = TypeVar("T")


@contextmanager
def result_folder(out: Path | None, kind: str, force: bool, resume: bool = False) -> Iterator[Path]:
    """Own the folder of a result for the block: `out`, or else a new one in runs/."""
    # The random part keeps apart two runs that start in the same second.
    folder = out or DEFAULT_PARENT / f"{datetime.now():%Y%m%d-%H%M%S}-{kind}-{secrets.token_hex(2)}"
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder for the result.")
    file, names = folder / FILE_NAME, _WRITTEN_BESIDE
    if file.exists():  # In any other folder, a file with an export's name is the user's.
        names = (*names, *EXPORTS.values())
    beside = [each / name for each in (folder, folder / REPLAYS) for name in (FILE_NAME, *names)]
    remedy = "--resume to finish it, " if kind in ("run", "review") and file.exists() else ""
    with locked(file) if resume else own(file, force, beside[1:], remedy=remedy):
        yield folder


def write_record(folder: Path, record: msgspec.Struct) -> None:
    document = asdict(record)
    if isinstance(record, Result):
        unused = {key: value for entry in TOOLS.values() for key, value in entry.keys.items()}
        document |= unused | document.pop("parts")
    with atomic_writer(folder / FILE_NAME) as file:
        file.writelines(_in_pieces(document))
        file.write(b"\n")
    if folder.parent == DEFAULT_PARENT and [*DEFAULT_PARENT.iterdir()] == [folder]:
        # Runs stay out of whichever repository they are made in.
        write_atomically(DEFAULT_PARENT / ".gitignore", b"*\n")


def _in_pieces(value: object) -> Iterator[bytes]:
    """Encode as JSON a piece at a time, since a long trace's trials are too large to copy."""
    encode = msgspec.json.encode
    value = asdict(value) if isinstance(value, Trial | Scenario) else value
    if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
        for place, (key, each) in enumerate(value.items()):
            yield (b"," if place else b"{") + encode(key) + b":"
            yield from _in_pieces(each)
        yield b"}"
    elif isinstance(value, list) and value:
        size = 1 if isinstance(value[0], Trial | Scenario) else _ITEMS_A_PIECE
        for start in range(0, len(value), size):
            yield b"," if start else b"["
            items = value[start : start + size]
            yield from _in_pieces(*items) if size == 1 else [encode(items)[1:-1]]
        yield b"]"
    else:
        yield encode(value)


def read_record(path: Path, generation: type[T]) -> Result | T:
    """`path` is the result's folder, or the file in it. `generation` is for one of that kind."""
    file = path / FILE_NAME if path.is_dir() else path
    kinds: dict[str, type[Result | T]] = dict.fromkeys(experiments(), Result)
    record = read_versioned(file, "result", kinds | {"generation": generation}, FORMAT)
    if not isinstance(record, Result):
        return record
    record.parts = dict(_parts(file))
    if not _hangs_together(record):
        raise InputError(
            f"{file} is damaged: its trials do not fit its traces. Copy it again, or run it again."
        )
    return record


def read_result(path: Path) -> Result:
    record = read_record(path, dict[str, object])
    if not isinstance(record, Result):
        raise InputError(f"{path} is a token-generation result. Give one of embedding policies.")
    return record


def _parts(file: Path) -> Iterator[tuple[str, Any]]:
    """Decode the keys that tools own. Only a tool that had a part is imported."""
    stored = msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
    for tool, entry in TOOLS.items():
        used = [key for key in entry.keys if bytes(stored.get(key, b"[]")) not in (b"[]", b"null")]
        for part in tool_module(f"{tool}.report").TOOL.parts if used else ():
            try:
                if part.key in used:
                    yield part.key, msgspec.json.decode(stored[part.key], type=part.schema)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InputError(
                    f"{file} is not a whole result ({part.key}: {error}). Copy it again."
                ) from None


def _hangs_together(result: Result) -> bool:
    rows = [row for part in result.parts.values() if isinstance(part, list) for row in part]
    return (
        bool(result.plan.policies)
        and all(getattr(row, "policy", 0) in range(len(result.plan.policies)) for row in rows)
        and all(
            0 < len(s.id) == len(s.class_name) == len(s.length) == len(s.arrival_ns)
            for s in result.scenarios
        )
        and all(
            _fits(result, trial)
            for trial in result.trials + result.virtual_trials + result.real_time_trials
        )
    )


def _fits(result: Result, trial: Trial) -> bool:
    if trial.scenario not in range(len(result.scenarios)):
        return False
    size = len(result.scenarios[trial.scenario].id)
    columns = (trial.outcome, trial.reason, trial.dispatch_ns, trial.end_ns, trial.batch)
    return (
        trial.policy in range(len(result.plan.policies))
        and all(len(column) == size for column in columns)
        and (trial.length is None or len(trial.length) == size)
        and all(batch is None or 0 <= batch < len(trial.batches or ()) for batch in trial.batch)
        and all(
            b.members and 0 <= min(b.members) <= max(b.members) < size for b in trial.batches or ()
        )
    )
