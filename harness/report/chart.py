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
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#333333", "#999933",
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
    "#333333": "#d4d4d4",
    "#882255": "#c2456b",
    "#332288": "#8c7cf0",
}
"""What a colour becomes in the dark theme, if it changes."""
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon", "star")


@dataclass(frozen=True)
class Look:
    """A policy's colour and marks: dashed, hatched or hollow if predicted, and else solid."""

    label: str
    number: int
    predicted: bool = False

    @property
    def colour(self) -> str:
        if self.number < len(_COLOURS):
            return _COLOURS[self.number]
        # Steps of the golden ratio around the colour wheel never come back to the same hue.
        red, green, blue = colorsys.hls_to_rgb(self.number * 0.618034 % 1, 0.5, 0.55)
        return f"#{round(255 * red):02x}{round(255 * green):02x}{round(255 * blue):02x}"

    @property
    def key(self) -> "Key":
        return Key(self.label, "dashed" if self.predicted else "line", self.colour, self.number)

    def line(self, **more: object) -> Plotly:
        return {
            "color": self.colour,
            "width": 2,
            "dash": "6px,3px" if self.predicted else "solid",
            **more,
        }

    def marker(self, size: float = 9) -> Plotly:
        symbol = _SYMBOLS[self.number % len(_SYMBOLS)] + ("-open" if self.predicted else "")
        return {
            "color": self.colour,
            "symbol": symbol,
            "size": size,
            "line": {"width": 1.5 if self.predicted else 0.0},
        }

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
class Key:
    """An entry of a legend. With a `group`, a click hides the traces of that `legendgroup`."""

    label: str
    shape: str
    colour: str = INK
    group: int | None = None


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


def drawn(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if chart.panels]
