"""The ratios and tables of benchmarks/peers. With a stored result's path, it prints that."""

import json
import sys
from pathlib import Path
from statistics import median

from scipy.stats import binom

from harness.report.text import make_console, say, table

OURS = {"ours": "floor", "ours-int8-stable": "floor-int8", "ours-int8-fast": "floor-int8"}
"""Each with its floor."""
FLOORS = set(OURS.values())


def precision_of(name):
    return "int8" if "int8" in name else "float32"


def paired_ratio(above, below):
    """The median of the rounds' ratios, and the order statistics that hold it with 95% or more.

    Fewer than six rounds give no such interval.
    """
    ratios = sorted(round(a / b, 3) for a, b in zip(above, below, strict=True))
    outside = int(binom.ppf(0.025, len(ratios), 0.5))
    interval = [ratios[outside - 1], ratios[-outside]] if outside else None
    return {"median": round(median(ratios), 3), "interval": interval}


def compare(contenders):
    """Each of ours with every peer of its precision, and with its floor."""
    times, ratios = {name: found["times_ms"] for name, found in contenders.items()}, {}
    for name in (name for name in OURS if name in times):
        speed_over = {
            peer: paired_ratio(times[peer], times[name])
            for peer in times
            if precision_of(peer) == precision_of(name) and peer not in {*OURS, *FLOORS}
        }
        ratios[name] = {
            "speed_over": speed_over,
            "best_peer": min(speed_over, key=lambda peer: speed_over[peer]["median"], default=None),
            "time_over_floor": OURS[name] in times and paired_ratio(times[name], times[OURS[name]]),
        }
    return {"ratios": ratios}


def show(result):
    console = make_console()
    console.width = console.width if console.is_terminal else 220
    for model in dict.fromkeys(cell["model"] for cell in result["cells"]):
        cells = [cell for cell in result["cells"] if cell["model"] == model]
        headers = [f"{cell['workload']} ×{cell['threads']}" for cell in cells]
        names = sorted(cells[0]["contenders"], key=precision_of)
        rows = [[name, *(_time(cell, name) for cell in cells)] for name in names]
        console.print(table([f"{model}: median ms (setting)", *headers], rows), "")
        console.print(table(["ratio [95% interval]", *headers], list(_ratio_rows(cells))), "")
        rows = [[name, *_accuracy(cells, name)] for name in names if name not in FLOORS]
        console.print(table(["", "least cosine with float32", "batched against alone"], rows), "")
    if peaks := ", ".join(f"{name} {mb} MB" for name, mb in result.get("peak_rss_mb", {}).items()):
        say(console, f"Peak RSS: {peaks}.")
    if result["cells"]:
        say(console, f"Other work kept {result['foreign_cpus']:.2f} CPUs busy meanwhile.")
    for name in result["not_installed"]:
        say(console, f"{name} did not install, and is left out.")


def _time(cell, name):
    found = cell["contenders"][name]
    if cell["workload"] == "query":
        return f"{median(found['times_ms']) / cell['texts']:.2f}"
    setting = " ".join(map(str, found["setting"])).replace(" MatMulInteger", "")
    return f"{median(found['times_ms']):,.0f}" + (f" ({setting})" if setting else "")


def _ratio_rows(cells):
    for name, first in cells[0]["ratios"].items():
        each = [cell["ratios"][name] for cell in cells]
        for peer in first["speed_over"]:
            yield [f"{name}: speed over {peer}", *(_ratio(r["speed_over"][peer]) for r in each)]
        if first["best_peer"]:
            best = (_ratio(r["speed_over"][r["best_peer"]]) for r in each)
            yield [f"{name}: speed over the best peer", *best]
        if first["time_over_floor"]:
            yield [f"{name}: time over the floor", *(_ratio(r["time_over_floor"]) for r in each)]


def _ratio(found):
    interval = " [{:.2f}, {:.2f}]".format(*found["interval"]) if found["interval"] else ""
    return f"{found['median']:.2f}{interval}"


def _accuracy(cells, name):
    found = [cell["contenders"][name] for cell in cells]
    gaps = [each["batched_against_alone"] for each in found if "batched_against_alone" in each]
    return f"{min(each['min_cosine'] for each in found):.4f}", f"{gaps[0]:.1g}" if gaps else ""


if __name__ == "__main__":
    show(json.loads(Path(sys.argv[1]).read_text()))
