"""What a chart is, and how policies look in every one."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Plotly = dict[str, Any]
INK, MUTED, RULE, PADDING, FAILURE = "#1c2430", "#5d6878", "#e7eaee", "#cdd2d9", "#b3261e"
PAPER, PAUSED = "#ffffff", "#f7d774"
# Okabe and Ito's colours for the colour-blind, with an olive for their yellow, which is too pale.
# The last four are from Paul Tol's muted scheme.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c564b", "#999933",
            "#882255", "#332288", "#44aa99", "#aa4499")  # fmt: skip
DARK = {
    INK: "#e6e9ee",
    MUTED: "#a0aab8",
    RULE: "#2b323c",
    PADDING: "#4a535f",
    FAILURE: "#ff8a80",
    PAPER: "#1a1f27",
    PAUSED: "#8a7224",
    "#0072b2": "#2f8fd6",
    "#8c564b": "#c49a8c",
    "#882255": "#c2456b",
    "#332288": "#8c7cf0",
}
"""What a colour becomes in the dark theme, if it changes."""
SHAPES = {
    "circle": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "square": "M-3.5-3.5h7v7h-7z",
    "diamond": "M-5 0l5-5 5 5-5 5z",
    "triangle-up": "M-5 3.5l5-8 5 8z",
    "triangle-down": "M-5-3.5l5 8 5-8z",
    "pentagon": "M0-4.5l4.5 3.3-1.7 5.2h-5.6l-1.7-5.2z",
    "bowtie": "M-4-4l8 8v-8l-8 8z",
    "star": "M0-6l1.5 4h4.5l-3.6 2.8 1.3 4.4-3.7-2.6-3.7 2.6 1.3-4.4-3.6-2.8h4.5z",
    "x-thin": "M-4-4l8 8m0-8l-8 8",
    "cross-thin": "M-5 0h10m-5-5v10",
    "asterisk": "M-5 0h10m-5-5v10m-3.5-8.5l7 7m0-7l-7 7",
    "hash": "M-5-2h10m0 4h-10m3-7v10m4 0v-10",
    "hexagram": "M0-5l4.3 7.5h-8.6zM0 5l-4.3-7.5h8.6z",
    "y-up": "M0 0v-5m0 5l4 3m-4-3l-4 3",
    "triangle-right": "M-3.5-5l8 5-8 5z",
    "triangle-left": "M3.5-5l-8 5 8 5z",
    "hourglass": "M-4-4l8 8h-8l8-8z",
    "diamond-tall": "M-2.5 0l2.5-5 2.5 5-2.5 5z",
    "block": "M-5-5h10v10h-10z",
    "strip": "M-6-2h12v4h-12z",
}
"""The SVG path that a legend draws for each of Plotly's symbols, and for two kinds of bar."""
_SYMBOLS = list(SHAPES)[:7]
"""Those for policies. Each of the rest has one other meaning."""
_DASHES = ("solid", "8px,3px", "5px,5px", "10px,3px,2px,3px", "15px,4px", "7px,2px,2px,2px,2px,2px")
DOTTED = "2px,3px"
"""Never a policy's curve."""


@dataclass(frozen=True)
class Key:
    """An entry of a legend. With a `group`, a click hides the traces of that `legendgroup`."""

    label: str
    shape: str = ""
    colour: str = INK
    group: int | None = None
    dash: str = ""

    def marker(self, size: float = 9) -> Plotly:
        line = {"width": 1.4, "color": self.colour}
        return {"color": self.colour, "symbol": self.shape, "size": size, "line": line}


LIMIT, FAILED = Key("limit", dash=DOTTED), Key("fails a limit or a check", "x-thin", FAILURE)
CHOSEN = Key("chosen", "star-open")


@dataclass(frozen=True)
class Look:
    """A policy's colour, dash and marker. A prediction's markers are hollow, its bars hatched."""

    label: str
    number: int
    predicted: bool = False
    curve: int | None = None
    """Where a policy has a curve for each setting, this picks the dash and the marker."""

    @property
    def colour(self) -> str:
        if self.number < len(_COLOURS):
            return _COLOURS[self.number]
        # Steps of the golden ratio around the colour wheel never come back to the same hue.
        red, green, blue = colorsys.hls_to_rgb(self.number * 0.618034 % 1, 0.5, 0.55)
        return f"#{round(255 * red):02x}{round(255 * green):02x}{round(255 * blue):02x}"

    @property
    def key(self) -> Key:
        n = self.number if self.curve is None else self.curve
        shape = _SYMBOLS[n % len(_SYMBOLS)] + ("-open" if self.predicted else "")
        return Key(self.label, shape, self.colour, n, _DASHES[n % len(_DASHES)])

    def line(self, **more: object) -> Plotly:
        return {"color": self.colour, "width": 2, "dash": self.key.dash, **more}

    def fill(self) -> Plotly:
        hatch = {
            "shape": "/",
            "size": 5,
            "solidity": 0.55,
            "fgcolor": self.colour,
            "bgcolor": PAPER,
        }
        return {"color": self.colour, "line": {"width": 0}} | (
            {"pattern": hatch} if self.predicted else {}
        )


@dataclass(frozen=True)
class Panel:
    title: str
    traces: list[Plotly]
    layout: Plotly
    note: str = ""
    colour: str | None = None
    policy: int | None = None
    """In a timeline: whose it is, by the place in the plan."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    panels: list[Panel]
    legend: Sequence[Key] = ()
    predicted: bool = False
    span: tuple[float, float] | None = None
    """For a timeline: all the time that is drawn. Its panels are stacked, and move together."""

    @property
    def keys(self) -> list[Key]:
        """The legend, and then the key of each trace that has one as `meta` and draws something."""
        traces = (trace for panel in self.panels for trace in panel.traces if trace["x"])
        return list(dict.fromkeys([*self.legend, *(t["meta"] for t in traces if "meta" in t)]))


def drawn(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if chart.panels]
