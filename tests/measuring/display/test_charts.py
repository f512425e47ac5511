"""What the charts draw, against the trials that they draw it from."""

from itertools import combinations

import plotly.graph_objects as go
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness.measuring.display.charts import gallery
from harness.measuring.display.outline import page
from harness.measuring.metrics.runs import typical_run
from harness.measuring.records.store import read_record
from harness.measuring.verdict.summary import summarise
from harness.report.chart import Look
from harness.report.html import render
from harness.report.page import Place
from harness.scheduling.limits import ClassLimits, Limits
from harness.tools.capacity.capacity import load_point
from harness.tools.capacity.record import CAPACITY
from harness.tools.generation import charts as generation
from harness.tools.generation.records import GenerationResult
from harness.tools.sweep.charts import sweep_gallery
from harness.tools.tune.record import TUNING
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


def marked(panel, label):
    """The places of the marks whose key starts with these words."""
    own = [t for t in panel.traces if "meta" in t and t["meta"].label.startswith(label)]
    return [place for trace in own for place in zip(trace["x"], trace["y"], strict=True)]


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
    assert everyone.traces[1]["y"][-1] == pytest.approx(1 - metrics.error_share)
    assert f"fixed {metrics.errors}" in everyone.note
    assert marked(short, "limit") == [(150, 0.95)]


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
            assert [trace["marker"]["color"] for trace in panel.traces[:3]] == colours
    rounds = charts["differences"].panels[0].traces
    assert list(dict.fromkeys(trace["marker"]["color"] for trace in rounds)) == colours[1:]


@pytest.mark.parametrize("basis", ["measured", "predicted"])
def test_only_predictions_are_hatched_hollow_and_labelled(basis):
    charts, predicted = charts_of(made.make_result(basis=basis)), basis == "predicted"
    assert {chart.predicted for chart in charts.values()} == {predicted}
    assert ("pattern" in named(charts["timeline"].panels[0], "tokens")["marker"]) == predicted
    assert charts["latency"].panels[0].traces[0]["marker"]["symbol"].endswith("-open") == predicted


def test_every_figure_is_valid_by_plotlys_own_schema():
    makers = (
        made.overloaded_result,
        made.capacity_result,
        made.tuning_result,
        made.simulated_result,
    )
    charts = [chart for make in makers for chart in charts_of(make()).values()]
    charts += generation.gallery(read_record(ROOT / "results/generation", GenerationResult)).overall
    assert len({chart.name for chart in charts}) == 9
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


def test_policies_can_be_told_apart_without_colour():
    keys = [Look("", number).key for number in range(42)]
    assert len({(key.dash, key.shape) for key in keys}) == 42


def test_a_wrong_vector_is_marked_even_far_outside_the_window():
    (panel,) = charts_of(made.wrong_result(2000))["timeline"].panels
    ((_, row),), rows = marked(panel, "wrong vector"), named(panel, "rows")
    assert rows["y"][rows["customdata"].index(1999)] == row and "1 wrong vector" in panel.note


def test_a_ratio_from_two_rounds_lies_between_them_and_both_are_drawn():
    result = made.make_result(("single", "fixed"), rounds=2)
    result.plan = replace(result.plan, repeats=None)
    quick = made.make_result(("single", "fixed"), rounds=6, slowdown=0.5).trials
    result.trials += [trial for trial in quick if trial.round > 1 and trial.policy == 0]
    ratios = [trace["x"][0] for trace in charts_of(result)["differences"].panels[0].traces]
    shown = summarise(result).contenders[1].comparison.shown
    assert len(ratios) == 2 and min(ratios) < shown.ratio < max(ratios)


@pytest.mark.parametrize("statistic", ["p50", "p99", "max", "call_p95"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_rate_that_fails_any_kind_of_limit_is_drawn_over_the_line(statistic, is_old):
    limits = Limits(p95_ms=900, classes={"long": ClassLimits(**{f"{statistic}_ms": 15})})
    stored = made.make_result(("single",), limits=limits)
    stored.scenarios = [replace(stored.scenarios[0], calls={})]
    played = summarise(stored)
    point = load_point(played.result.plan, played.contenders[0].runs, "measured", 1, 20)
    result = made.capacity_result()
    result.plan, found = replace(result.plan, limits=limits), CAPACITY.of(result)
    found.policies[0].points[:] = [replace(point, limited_ms={}) if is_old else point]
    CAPACITY.put(result, found)
    ((_, height),) = marked(charts_of(result)["capacity"].panels[0], "fails")
    assert height == (4 if is_old else min(4, point.limited_ms[f"long {statistic}"] / 15)) > 1


def test_a_sweep_shows_the_figure_that_failed_and_marks_failures_and_the_winner():
    summary = summarise(made.sweep_result())
    shown = sweep_gallery(summary)
    chart = shown.overall[0]
    (panel,) = (panel for panel in chart.panels if panel.title == "short p99")
    assert [ms > 130 for _, ms in marked(panel, "fails")] == [True] * 3
    assert [ms < 130 for _, ms in marked(panel, "chosen")] == [True] * 3
    assert "short p99, ms" in page(summary).at(Place.SUMMARY)[0].headers
    for key in chart.legend[:4]:
        assert key.colour == shown.colours[key.label.partition(",")[0]]


def test_a_sweep_of_two_names_maps_who_wins_where():
    grid = page(summarise(made.sweep_result())).at(Place.FIGURES)[-1]
    assert grid.headers == ["load", "max_batch=2", "max_batch=8"]
    assert grid.rows[-1] == ["2 (51.4 a second)", "buckets: 70.9", "buckets: 82.2"]


def test_a_sweep_that_has_run_nothing_yet_has_a_page():
    begun = replace(made.sweep_result(), trials=[], finished=False)
    assert "Not every policy has run yet." in render(page(summarise(begun)))


def test_an_outlier_does_not_squeeze_the_settings_that_tune_tried():
    result = made.tuning_result()
    tuning = TUNING.of(result)
    alike = [replace(tuning.candidates[0], spec=f"s{n}", busy_ms=300 + n / 4) for n in range(88)]
    TUNING.put(result, replace(tuning, candidates=[*alike, tuning.candidates[1]]))
    search = charts_of(result)["tuning"].panels[0]
    left, right = (10**end for end in search.layout["xaxis"]["range"])
    assert 295 < left < 300 and 321.75 < right < 327 and len(marked(search, "off the scale")) == 1
