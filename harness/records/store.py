"""Writing and opening results, of any released format. A result is a folder with `result.json`."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TypeVar, get_args

import msgspec

from harness.core.errors import InputError
from harness.files.atomic import locked, own, write_atomically
from harness.files.versioned import read_versioned
from harness.records.result import FORMAT, Kind, Result
from harness.records.trial import Trial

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
    write_atomically(folder / FILE_NAME, msgspec.json.encode(record) + b"\n")
    if folder.parent == DEFAULT_PARENT and [*DEFAULT_PARENT.iterdir()] == [folder]:
        # Runs stay out of whichever repository they are made in.
        write_atomically(DEFAULT_PARENT / ".gitignore", b"*\n")


def read_record(path: Path, generation: type[T]) -> Result | T:
    """`path` is the result's folder, or the file in it. `generation` is for one of that kind."""
    file = path / FILE_NAME if path.is_dir() else path
    kinds: dict[str, type[Result | T]] = dict.fromkeys(get_args(Kind), Result)
    record = read_versioned(file, "result", kinds | {"generation": generation}, FORMAT)
    if isinstance(record, Result) and not _hangs_together(record):
        raise InputError(
            f"{file} is damaged: its trials do not fit its traces. Copy it again, or run it again."
        )
    return record


def read_result(path: Path) -> Result:
    record = read_record(path, dict[str, object])
    if not isinstance(record, Result):
        raise InputError(f"{path} is a token-generation result. Give one of embedding policies.")
    return record


def _hangs_together(result: Result) -> bool:
    return (
        bool(result.plan.policies)
        and all(found.policy in range(len(result.plan.policies)) for found in result.verifications)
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
