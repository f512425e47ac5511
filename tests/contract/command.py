"""Runs the command through the entry point that pyproject.toml declares."""

import json
import pkgutil
import signal
import sys
import tempfile
import tomllib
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
    """Run it in this process, which saves a second of imports. Name no policy of a user's here."""
    main, status = pkgutil.resolve_name(SCRIPTS["batch-budget"]), 0
    on_interrupt = signal.getsignal(signal.SIGINT)
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as out,
        tempfile.TemporaryFile("w+", encoding="utf-8") as err,
        chdir(cwd),
        mock.patch.multiple(sys, argv=["batch-budget", *map(str, args)], stdout=out, stderr=err),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
        out.seek(0)
        err.seek(0)
        ran = Ran(status, out.read(), err.read())
    assert "Traceback" not in ran.err, ran.err
    return ran
