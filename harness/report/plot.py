"""The parts of a figure, as plain dictionaries in Plotly's schema.

Titles, captions and legends are set in HTML, where they wrap. Any text that goes inside a figure
goes through `literal`.
"""

import html
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.report.chart import DOTTED, INK, MUTED, PADDING, PAPER, RULE, Key, Look, Plotly
from harness.report.text import shorten

_MARKUP = re.compile("[<>&%$]")


def literal(text: str, most: int = 48) -> str:
    """Escape a label, since Plotly would read tags, links, templates and TeX in it."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", shorten(text, most))


def axis(title: str = "", **more: object) -> Plotly:
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 11.5}},
        "ticklabelstandoff": 3,
        "gridcolor": RULE,
        "zeroline": False,
        "exponentformat": "none",
        "separatethousands": True,
        **more,
    }


def log_axis(title: str, values: Sequence[float]) -> Plotly:
    """Make a logarithmic axis with round ticks, written in full and few enough for a phone."""
    positive = [value for value in values if 0 < value < math.inf] or [1]
    low, high = min(positive), max(positive)
    margin = max(0.06 * math.log10(high / low), 0.002)
    ends = [math.log10(low) - margin, math.log10(high) + margin]
    if high < 6 * low:
        return axis(title, type="log", range=ends, tickformat=",.4~r", nticks=4, tickangle=0)
    steps = (1, 2, 5) if high < 60 * low else (1, 3) if high < 1000 * low else (1,)
    ticks = [step * 10.0**power for power in range(-4, 10) for step in steps]
    return axis(title, type="log", range=ends, tickvals=ticks, tickformat=",~r", tickangle=0)


def row_axis(looks: Sequence[Look]) -> Plotly:
    """A row for each policy, the first on top. Rows are numbered, as cut labels may be equal."""
    return axis(
        tickvals=list(range(len(looks))),
        ticktext=[literal(look.label, 22) for look in looks],
        range=[len(looks) - 0.5, -0.5],
        ticklabelstandoff=6,
        showgrid=False,
        fixedrange=True,
    )


def frame(x: Plotly, y: Plotly, height: int = 250, **more: object) -> Plotly:
    """Lay out a figure, with fixed margins: Plotly's own fitting sometimes never settles."""
    widest = max((len(html.unescape(label)) for label in y.get("ticktext", ())), default=6)
    left = round(7.4 * widest) + (32 if y["title"]["text"] else 14)
    return {
        "xaxis": {"showline": True, "linecolor": PADDING, **x},
        "yaxis": y,
        "height": height,
        "margin": {"l": left, "r": 12, "t": 8, "b": 44 if x["title"]["text"] else 24},
        "font": {"family": "Inter, system-ui, sans-serif", "size": 11.5, "color": MUTED},
        "hoverlabel": {
            "bgcolor": PAPER,
            "bordercolor": PADDING,
            "font": {"color": INK},
            "align": "left",
        },
        "paper_bgcolor": PAPER,
        "plot_bgcolor": PAPER,
        "hovermode": "closest",
        "barmode": "overlay",
        "showlegend": False,
        **more,
    }


def scatter(x: Sequence[object], y: Sequence[object], **more: object) -> Plotly:
    return {"type": "scatter", "mode": "markers", "x": x, "y": y, **more}


def marks(key: Key, places: Sequence[tuple[object, object, str]], size: float = 9) -> Plotly:
    """Draw a key's mark at each x and y, with its hover text. The legend gains the key."""
    x, y, told = ([place[n] for place in places] for n in range(3))
    hover = {"hovertext": told, "hoverinfo": "text"} if any(told) else {"hoverinfo": "skip"}
    return scatter(x, y, marker=key.marker(size), meta=key, name=literal(key.label), **hover)


def series(
    look: Look, x: Sequence[object], y: Sequence[object], hover: str, **more: object
) -> Plotly:
    """One policy's curve. `hover` is a template, shown under the policy's name."""
    told = f"<b>{literal(look.label)}</b><br>{hover}<extra></extra>"
    own = {"line": look.line(), "marker": look.key.marker(6), "legendgroup": str(look.key.group)}
    return scatter(x, y, mode="lines+markers", hovertemplate=told) | own | more


def point(look: Look, x: float | None, y: float | None, hover: str, **more: object) -> Plotly:
    return series(look, [x], [y], hover, mode="markers", marker=look.key.marker()) | more


def bar(look: Look, row: int, length: float, text: str, hover: str = "") -> Plotly:
    """Make a bar for a `row_axis`, with its figure beside it."""
    return {
        "type": "bar",
        "orientation": "h",
        "x": [length],
        "y": [row],
        "width": 0.62,
        "marker": look.fill(),
        "text": [text],
        "textposition": "outside",
        "textfont": {"color": INK},
        "cliponaxis": False,
        "hoverinfo": "text",
        "hovertext": [literal(look.label, 80) + hover],
    }


def whiskers(look: Look, spans: Sequence[tuple[float, float, float]]) -> Plotly:
    """Make error bars from each point's value, low end and high end."""
    above, below = [high - at for at, _, high in spans], [at - low for at, low, _ in spans]
    return {"array": above, "arrayminus": below, "color": look.colour, "thickness": 1.5}


def row_note(row: int, text: str) -> Plotly:
    """Make a note at the right end of a row, above its marks."""
    place = {"xref": "paper", "x": 1, "xanchor": "right", "y": row, "yshift": 15}
    return {"text": text, "showarrow": False, "font": {"color": INK}, "bgcolor": PAPER, **place}


def rule(along: str, value: float) -> Plotly:
    """A dotted line across the plot, at `value` on the axis `along`."""
    across = "y" if along == "x" else "x"
    return {
        "type": "line",
        f"{along}0": value,
        f"{along}1": value,
        f"{across}ref": "paper",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": INK, "width": 1.2, "dash": DOTTED},
    }


@dataclass
class Bars:
    """Spans of time on numbered rows, gathered one at a time into one trace."""

    marker: Plotly
    spans: list[tuple[float, float, float, float, str]] = field(default_factory=list)

    def add(self, start: float, end: float, row: float, thickness: float, hover: str = "") -> None:
        self.spans.append((round(start, 3), round(end - start, 3), row, thickness, hover))

    def trace(self, **more: object) -> Plotly:
        base, x, y, width, hover = ([span[n] for span in self.spans] for n in range(5))
        told = {"hovertext": hover, "hoverinfo": "text"} if any(hover) else {"hoverinfo": "skip"}
        shape = {"type": "bar", "orientation": "h", "base": base, "x": x, "y": y, "width": width}
        return {**shape, "marker": self.marker, **told, **more}
