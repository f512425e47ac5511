"""A result as one HTML file, which works offline and whose policy forbids it to fetch anything."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup, escape

from harness.report.chart import DARK, SHAPES, Key, Panel
from harness.report.page import Fields, Grid, Page, Place
from harness.report.text import joints, printable

_SIGNATURE = b'<meta name="generator" content="batch-budget">'


def is_report(path: Path) -> bool:
    """Whether this file is a page that we wrote."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


def render(shown: Page[Any]) -> str:
    return _template().render(page=shown, gallery=shown.charts(shown.subject))


@cache
def _template() -> jinja2.Template:
    assets = files("harness.report") / "assets"
    scripts = [
        source.read_text("utf-8")
        for source in (
            files("plotly") / "package_data" / "plotly.min.js",
            assets / "timeline.js",
            assets / "report.js",
            assets / "save.js",
        )
    ]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["figure"] = _figure
    environment.filters["ink"] = lambda colour: (
        f"--light: {colour}; --dark: {DARK.get(colour, colour)}"
    )
    environment.filters["jointed"] = lambda spec: Markup("<wbr>").join(joints(printable(spec)))
    environment.tests["grid"] = lambda block: isinstance(block, Grid)
    environment.globals.update(
        Place=Place,
        Key=Key,
        shapes=SHAPES,
        dark=DARK,
        signature=Markup(_SIGNATURE.decode()),
        style=Markup((assets / "report.css").read_text("utf-8")),
        scripts=list(map(Markup, scripts)),
        script_digests=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
            for script in scripts
        ],
    )
    return environment.from_string((assets / "report.html").read_text("utf-8"))


def first_screen(shown: Page[Any]) -> str:
    """The verdict and its table, with no script or style: for a notebook."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(printable(cell))}</{tag}>' for cell in cells)}</tr>"

    tables = [
        "".join(
            ["<table>", row("th", grid.headers), *(row("td", r) for r in grid.rows), "</table>"]
        )
        for grid in shown.at(Place.SUMMARY)
        if isinstance(grid, Grid)
    ]
    said = [f"<p>{escape(printable(str(block)))}</p>" for block in shown.at(Place.VERDICT)]
    fields = shown.verdict.labelled() if isinstance(shown.verdict, Fields) else []
    told = [
        f"<p><strong>{label}:</strong> {escape(printable(text))}</p>" for label, text, _ in fields
    ]
    return "".join(told + said + tables)


def _figure(panel: Panel) -> Markup:
    """Encode a figure as JSON for a script element, with no `<` that could end the element."""
    encoded = msgspec.json.encode({"data": panel.traces, "layout": panel.layout})
    return Markup(encoded.decode().replace("<", "\\u003c"))
