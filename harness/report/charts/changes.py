"""What `compare` found: each figure in B over the same in A."""

from harness.analysis.changes import Change, Changes
from harness.report.charts.chart import FAILURE, INK, Chart, Key, Look, Panel
from harness.report.charts.gallery import Gallery, drawn
from harness.report.charts.plot import frame, log_axis, point, ratio_rules, row_axis, whiskers


def changes_gallery(found: Changes) -> Gallery:
    labels = dict.fromkeys(change.policy for change in found.changes)
    looks = {label: Look(label, number) for number, label in enumerate(labels)}
    groups: dict[tuple[str, str], list[Change]] = {}
    for change in found.changes:
        if change.ratio:
            groups.setdefault((change.policy, change.scenario), []).append(change)
    ends = [1 / (1 + found.threshold), 1 + found.threshold]
    ends += [end for each in found.changes for end in (each.ratio or 1, *(each.interval or ()))]
    panels = []
    for (policy, scenario), changes in groups.items():
        look, traces = looks[policy], []
        for row, change in enumerate(changes):
            ratio, marker = change.ratio or 1, look.marker(11 if change.judged else 7)
            if change.judged and change.standing == "worse":
                marker |= {"color": FAILURE, "symbol": "x"}
            mark = point(look, ratio, row, "B is %{x:,.3f} times A", marker=marker)
            if change.interval:
                mark["error_x"] = whiskers(look, ratio, *change.interval)
            traces.append(mark)
        # A rate regresses by falling, and every other figure by rising.
        edges = {
            1 - found.threshold if c.unit == "a second" else 1 + found.threshold for c in changes
        }
        layout = frame(
            log_axis("B over A", ends),
            row_axis([Look(change.figure + " *" * change.judged, 0) for change in changes]),
            24 * len(changes) + 60,
            shapes=ratio_rules(*sorted(edges)),
        )
        panels.append(Panel(policy, traces, layout, scenario, look.colour))
    caption = (
        "Each figure in B divided by the same in A, with its interval. A figure marked * is a "
        "regression if its point is past the dotted line, and its whole interval is on that side "
        "of 1."
    )
    legend = [Key("figure", "dot", INK), Key("regression", "cross", FAILURE)]
    chart = Chart("changes", "From A to B", caption, panels, legend)
    return Gallery(drawn([chart]), [], {label: look.colour for label, look in looks.items()})
