import io

import pytest
from rich.console import Console

from harness.report.text import say, table


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_terminal_breaks_no_word_or_figure(width):
    headers = ["policy", *(f"occupied figure{n}" for n in range(9))]
    row = ["mine.py:PowersOfTwo", *(f"{n}2,347.5" for n in range(9))]
    console = Console(width=width, file=io.StringIO())
    console.print(table(headers, [row]))
    shown = console.file.getvalue()
    assert set(" ".join(headers + row).split()) <= set(shown.split())
    assert max(map(len, shown.splitlines())) <= width


def test_a_long_spec_is_broken_between_its_settings():
    pieces = ["triton:", "max_batch_size=16,", "max_queue_delay_microseconds=2000", "@workers=2"]
    console = Console(width=44, file=io.StringIO())
    console.print(table(["policy", "p95"], [["".join(pieces), "1,844.7"]]))
    say(console, f"Adopt {''.join(pieces)} now.", wrap=True)
    shown = console.file.getvalue()
    assert [shown.count(piece) for piece in pieces] == [2] * 4
    assert "1,844.7" in shown and max(map(len, shown.splitlines())) <= 44
