"""Which charts a result gets."""

from dataclasses import dataclass

from harness.analysis.metrics import has_slots
from harness.analysis.runs import typical_run
from harness.analysis.summary import Summary
from harness.report.blocks import Grid
from harness.report.charts.capacity import capacity_charts
from harness.report.charts.chart import Chart, Look
from harness.report.charts.figures import difference_chart, queue_chart, work_chart
from harness.report.charts.latency import latency_chart
from harness.report.charts.search import prediction_chart, tuning_chart
from harness.report.charts.sweep import sweep_charts
from harness.report.charts.timeline import timeline_chart
from harness.report.sections.setting import describe_scenario
from harness.report.sections.slowest import slowest_table

_REQUESTS_A_TIMELINE = 300
_REQUESTS_A_PAGE = 4800
"""Over all timelines. It keeps the page small, however long the trace and many the policies."""


@dataclass(frozen=True)
class Tab:
    """One scenario's charts."""

    name: str
    description: str
    charts: list[Chart]
    slowest: Grid


@dataclass(frozen=True)
class Gallery:
    overall: list[Chart]
    tabs: list[Tab]
    colours: dict[str, str]
    """By each policy's label."""


def gallery(summary: Summary) -> Gallery:
    result = summary.result
    if result.sweep is not None:
        colours = {spec: Look(spec, n).colour for n, spec in enumerate(result.sweep.policies)}
        return Gallery(sweep_charts(summary, result.sweep) if result.trials else [], [], colours)
    predicted = result.basis == "predicted"
    looks = [Look(info.label, n, predicted) for n, info in enumerate(result.plan.policies)]
    overall = [prediction_chart(result.predictions, looks)]
    if result.capacity is not None:
        overall += capacity_charts(result.capacity, result.plan.limits, looks)
    if result.tuning is not None:
        overall.append(tuning_chart(summary, result.tuning, looks))
    overall.append(difference_chart(summary, looks))
    timelines = {(trial.scenario, trial.policy) for trial in result.trials}
    window = min(_REQUESTS_A_TIMELINE, max(16, _REQUESTS_A_PAGE // max(len(timelines), 1)))
    tabs = [
        _tab(summary, n, looks, window) for n in sorted({scenario for scenario, _ in timelines})
    ]
    return Gallery(drawn(overall), tabs, {look.label: look.colour for look in looks})


def _tab(summary: Summary, number: int, looks: list[Look], window: int) -> Tab:
    scenario = summary.result.scenarios[number]
    policies = [(looks[runs[0].trial.policy], runs) for _, runs in summary.runs_at(number)]
    typical = [(look, typical_run(runs)) for look, runs in policies]
    charts = [timeline_chart(typical, window, summary.objective)]
    if not summary.verifies:
        limits = summary.result.plan.limits if scenario.role == "load" else None
        slotted = {n for n, each in enumerate(summary.contenders) if has_slots(each.info)}
        charts += [
            latency_chart(policies, limits),
            queue_chart(typical),
            work_chart(policies, slotted),
        ]
    description = f"{describe_scenario(scenario)}."
    if any(len(runs) > 1 for _, runs in policies):
        description += " Of each policy's runs, the one with the median p95 is drawn."
    if scenario.role == "check":
        description += " This is a check, and no part of the comparison."
    return Tab(scenario.name, description, drawn(charts), slowest_table(summary, number))


def drawn(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if chart.panels]
