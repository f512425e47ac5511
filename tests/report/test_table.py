import io

import pytest
from rich.console import Console

from harness.report.text import table


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_terminal_breaks_no_word_or_figure(width):
    headers = ["policy", *(f"occupied figure{n}" for n in range(9))]
    row = ["mine.py:PowersOfTwo", *(f"{n}2,347.5" for n in range(9))]
    console = Console(width=width, file=io.StringIO())
    console.print(table(headers, [row]))
    shown = console.file.getvalue()
    assert set(" ".join(headers + row).split()) <= set(shown.split())
    assert max(map(len, shown.splitlines())) <= width
