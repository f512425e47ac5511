"""A result as one HTML file, which works offline and whose policy forbids it to fetch anything."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from harness.report.chart import DARK, SHAPES, Key, Panel
from harness.report.markdown import opening
from harness.report.page import Grid, Page, Place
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
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    ours = [assets / name for name in ("timeline.js", "report.js", "save.js")]
    scripts = [source.read_text("utf-8") for source in (plotly, *ours)]
    digests = [hashlib.sha256(script.encode()).digest() for script in scripts]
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
        script_digests=[base64.b64encode(digest).decode() for digest in digests],
    )
    return environment.from_string((assets / "report.html").read_text("utf-8"))


def first_screen(shown: Page[Any]) -> str:
    """Render the verdict and its table for a notebook, with no script or style."""
    from markdown_it import MarkdownIt  # No command needs it, so none waits for it.

    return str(MarkdownIt("js-default").render("\n\n".join(opening(shown))))


def _figure(panel: Panel) -> Markup:
    """Encode a figure as JSON for a script element, with no `<` that could end the element."""
    encoded = msgspec.json.encode({"data": panel.traces, "layout": panel.layout})
    return Markup(encoded.decode().replace("<", "\\u003c"))
