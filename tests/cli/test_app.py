import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated

from harness.cli.flags import Command


def test_help_loads_no_heavy_library():
    code = "import sys, harness.cli.app as app; app.build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "onnxruntime", "scipy", "plotly", "aiohttp", "huggingface_hub"}


def test_a_signature_gives_arguments_flags_and_groups():
    @dataclass
    class Shape:
        sizes: Annotated[list[int] | None, "Help.", "--size", "--width"] = None
        padded: Annotated[bool, "Help."] = True

    def function(
        name: Annotated[str, "Help."],
        /,
        shape: Annotated[Shape, "Title"],
        wait_ms: Annotated[float, "Help."] = 2.5,
    ):
        return name, shape, wait_ms

    def call(line):
        return Command("try", function)(line.split(), standalone_mode=False)

    assert call("a") == ("a", Shape(), 2.5)
    given = call("--size 1 a --width=2 --no-padded --wait-ms -1")
    assert given == ("a", Shape([1, 2], padded=False), -1)


def test_a_guess_at_a_command_ends_in_one_mark(cli):
    assert "Did you mean 'run'? See `batch-budget --help`." in cli("rnu").err
