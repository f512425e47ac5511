"""What `calibrate` prints."""

from collections.abc import Mapping
from typing import Any

from harness.core.engine import DEFAULT_ENGINE
from harness.core.percentiles import nearest_rank
from harness.core.request import NS_PER_MS
from harness.report.blocks import Block, Columns, Sentence, grid
from harness.report.text import number, percent


def calibration_blocks(model: Mapping[str, Any], paths: list[str]) -> list[Block]:
    """`model` is the cost model as it is stored."""
    curves = {name: model[name] for name in ("padded", "packed") if model[name]}
    if model["padded"] == model["packed"]:
        del curves["padded"]  # The manifest runs the packed graph alone.
    columns: Columns[str] = {
        "layout": str,
        "ms a call": lambda name: number(model[name]["call_ns"] / NS_PER_MS, 2),
        "µs a position": lambda name: "–".join(
            number(end(model[name]["position_ns"][3:]) / 1000, 0) for end in (min, max)
        ),
        "ns a squared position": lambda name: number(model[name]["attention_ns"], 0),
        "median error": lambda name: percent(model[name]["median_error"]),
        "worst error": lambda name: percent(model[name]["worst_error"]),
    }
    noise = sorted(model["noise"])
    engine = model["key"].get("engine") or DEFAULT_ENGINE
    error = max(curve["median_error"] for curve in curves.values())
    return [
        grid(f"Cost model for {engine.split()[0]} on {model['key']['cpu']}", curves, columns),
        Sentence(
            f"Nine calls in ten took {nearest_rank(noise, 5):.2f} to {nearest_rank(noise, 95):.2f} "
            f"of their shape's usual time, and the machine's speed drifted by {model['drift']:.1%}."
        ),
        Sentence(f"Stored in {' and '.join(paths)}."),
        Sentence(f"On shapes that it did not fit, the model is off by {error:.1%} in the median."),
    ]
