from typing import Annotated, Literal

import msgspec
import pytest

from harness.system.errors import InputError
from harness.system.typed_files import read_toml


class Limit(msgspec.Struct):
    p95_ms: Annotated[float, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct):
    pooling: Literal["mean", "cls"] = "mean"
    classes: dict[str, Limit] = {}


def read(folder, text, encoding="utf-8"):
    (folder / "s.toml").write_bytes(text.encode(encoding))
    return read_toml(folder / "s.toml", Settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(tmp_path, encoding):
    text = 'format = 1\r\n[classes."groß"]\r\np95_ms = 50\r\n'
    assert read(tmp_path, text, encoding) == Settings(classes={"groß": Limit(50)})


def test_a_files_encoding_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*save the file as UTF-8"):
        read(tmp_path, '\n[classes."groß"]\np95_ms = 50', "cp1252")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[classes.a]\np95_ms = 1\n[classes.b]\np95ms = 1", "line 4.*Did you mean p95_ms"),
        ("[classes.a]\np95_ms = 1\n[classes.b]\np95_ms = nan", "line 4: classes.b.p95_ms is nan"),
        ("[classes.a]\np95_ms = -1", "line 2.*above 0"),
        ('[classes.a]\np95_ms = "50"', "line 2.*without quotes"),
        ("[classes.a]\np95_ms = 0,5", "line 2.*decimal point"),
        ("[classes.a]\np95_ms = 50 ms", "line 2.*without a unit"),
        ("\n[classes.a]", "line 2.*p95_ms is missing"),
        ('pooling = "Mean"', "line 1.*Did you mean mean"),
        ('pooling =\xa0"mean"', "no-break space"),
        ("unknown = 1\nformat = 2", "format 2, from a newer release"),
        ("pooling = " + "[" * 5000, "nests"),
    ],
)
def test_a_fault_names_its_line_and_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"s\.toml.*{message}"):
        read(tmp_path, text)
