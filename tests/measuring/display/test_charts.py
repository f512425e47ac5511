"""What the charts draw, against the trials that they draw it from."""

from itertools import combinations

import plotly.graph_objects as go
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.measuring.display.charts import gallery
from harness.measuring.display.outline import page
from harness.measuring.metrics.runs import typical_run
from harness.measuring.records.store import read_record
from harness.measuring.verdict.summary import summarise
from harness.report.html import render
from harness.tools.generation import charts as generation
from harness.tools.generation.records import GenerationResult
from tests.conftest import ROOT
from tests.measuring.display import made


def charts_of(result):
    found = gallery(summarise(result))
    return {
        chart.name: chart
        for chart in [*found.overall, *(c for tab in found.tabs[:1] for c in tab.charts)]
    }


def named(panel, name):
    return next(trace for trace in panel.traces if trace.get("name") == name)


def test_a_batch_shows_each_members_wait_tokens_and_padding():
    panel = charts_of(made.make_result(("longest",), size=8, noise=0))["timeline"].panels[0]
    took_ms = 1.5 + 0.125 * 8 * 162
    assert (named(panel, "batches")["base"], named(panel, "batches")["x"]) == ([7], [took_ms])
    used = [took_ms * length / 162 for length in made.LENGTHS]
    assert named(panel, "tokens")["x"] == pytest.approx(used, abs=1e-3)
    assert named(panel, "padding")["x"] == pytest.approx([took_ms - ms for ms in used], abs=1e-3)
    assert named(panel, "waits")["x"] == [x for ms in range(8) for x in (ms, 7, None)]


@settings(max_examples=25)
@given(
    spec=st.sampled_from(["single", "fixed", "buckets", "packed"]),
    size=st.integers(1, 48),
    load=st.floats(0.5, 20),
    workers=st.integers(1, 3),
    max_queue=st.none() | st.integers(1, 10),
    drain_ms=st.sampled_from([0, 100, 30_000]),
)
def test_every_request_is_drawn_once_and_none_covers_another(spec, size, load, **conditions):
    result = made.make_result((spec,), size=size, rounds=1, loads=(load,), **conditions)
    rows = named(charts_of(result)["timeline"].panels[0], "rows")
    assert sorted(text.split("</b>")[0] for text in rows["hovertext"]) == sorted(
        f"<b>r{n}" for n in range(size)
    )
    for a, b in combinations(zip(rows["y"], rows["base"], rows["x"], strict=True), 2):
        assert a[0] != b[0] or min(a[1] + a[2], b[1] + b[2]) <= max(a[1], b[1]) + 0.01


def test_a_curve_stops_short_by_the_requests_that_never_completed():
    result = made.overloaded_result()
    metrics = typical_run(summarise(result).contenders[1].runs).metrics
    everyone, short = charts_of(result)["latency"].panels[:2]
    assert metrics.errors > 0
    assert everyone.traces[-1]["y"][-1] == pytest.approx(1 - metrics.error_share)
    assert f"fixed {metrics.errors}" in everyone.note
    assert (named(short, "limits")["x"], named(short, "limits")["y"]) == ([150], [0.95])


def test_a_thinned_curve_passes_through_the_p95_of_the_tables():
    result = made.make_result(("buckets",), size=2001, rounds=1, loads=(5.0,))
    curve = charts_of(result)["latency"].panels[0].traces[0]
    drawn = next(x for x, y in zip(curve["x"], curve["y"], strict=True) if y >= 0.95)
    assert len(curve["x"]) < 200
    assert drawn == pytest.approx(
        summarise(result).contenders[0].runs[0].metrics.latency_ms.p95, abs=1e-3
    )


def test_a_policy_keeps_its_colour_in_every_chart():
    charts = charts_of(made.make_result())
    colours = [named(panel, "tokens")["marker"]["color"] for panel in charts["timeline"].panels]
    assert len(set(colours)) == 3
    for name in ("latency", "queue", "work"):
        for panel in charts[name].panels:
            assert [trace["marker"]["color"] for trace in panel.traces] == colours
    assert [
        trace["marker"]["color"] for trace in charts["differences"].panels[0].traces
    ] == colours[1:]


@pytest.mark.parametrize("basis", ["measured", "predicted"])
def test_only_predictions_are_hatched_dashed_and_labelled(basis):
    charts, predicted = charts_of(made.make_result(basis=basis)), basis == "predicted"
    assert {chart.predicted for chart in charts.values()} == {predicted}
    assert ("pattern" in named(charts["timeline"].panels[0], "tokens")["marker"]) == predicted
    assert (charts["latency"].panels[0].traces[0]["line"]["dash"] != "solid") == predicted


def test_every_figure_is_valid_by_plotlys_own_schema():
    makers = (
        made.overloaded_result,
        made.capacity_result,
        made.tuning_result,
        made.simulated_result,
    )
    charts = [chart for make in makers for chart in charts_of(make()).values()]
    charts += generation.gallery(read_record(ROOT / "results/generation", GenerationResult)).overall
    assert len({chart.name for chart in charts}) == 11
    for panel in (chart.panels[-1] for chart in charts):
        go.Figure({"data": panel.traces, "layout": panel.layout})


def test_a_report_of_100_000_requests_is_under_10_mb_and_says_what_it_leaves_out():
    html = render(page(summarise(made.make_result(("longest",), size=100_000, rounds=1))))
    assert len(html.encode()) < 10e6
    assert "Only requests 1 to 300 of 100,000 are drawn" in html


def test_many_policies_loads_and_long_ids_stay_under_10_mb():
    specs = [f"longest:max_batch={size}" for size in range(1, 13)]
    names = [f"{n}{'<' * 500}" for n in range(400)]
    result = made.make_result(specs, size=400, rounds=1, loads=(1.0, 2.0, 4.0), names=names)
    assert len(render(page(summarise(result))).encode()) < 10e6
