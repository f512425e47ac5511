"""Runs the command through the entry point that pyproject.toml declares."""

import json
import os
import pkgutil
import signal
import sys
import tempfile
import tomllib
import traceback
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def run_command(*args, cwd):
    """Run it in this process, which saves a second of imports."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    with (
        tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8") as out,
        tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8") as err,
        chdir(cwd),
        mock.patch.multiple(sys, argv=["batch-budget", *map(str, args)], stdout=out, stderr=err),
    ):
        try:
            status = _status_of(pkgutil.resolve_name(SCRIPTS["batch-budget"]))
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        out.seek(0)
        err.seek(0)
        ran = Ran(status, out.read(), err.read())
    assert "Traceback" not in ran.err, ran.err
    return ran


def _status_of(main):
    """Call it. It may fork and call os._exit: no child goes on as pytest, and pytest lives."""
    pytest_pid, exit_now, status = os.getpid(), os._exit, 0

    def leave(status):
        (sys.exit if os.getpid() == pytest_pid else exit_now)(status)

    try:
        with mock.patch("os._exit", leave):
            main()
    except SystemExit as ending:
        status = ending.code or 0
    except Exception:
        traceback.print_exc()
    finally:
        if os.getpid() != pytest_pid:
            exit_now(status)
    return status
