"""The page in headless Chromium. Every test fails on a fetch, or on anything in the console."""

from collections import Counter
from xml.etree import ElementTree

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from harness.measuring.display.document import document
from harness.measuring.metrics.runs import typical_run
from harness.measuring.records.store import read_record, read_result
from harness.measuring.verdict.answer import fields
from harness.measuring.verdict.summary import summarise
from harness.report.text import printable
from harness.scheduling.limits import ClassLimits, Limits
from harness.tools.generation.records import GenerationResult, HighestRate
from tests.conftest import ROOT
from tests.measuring.display import made
from tests.measuring.display.conftest import DRAWN, PHONE
from tests.scheduling.policies.test_continuous import calls
from tests.support import SAMPLES
from tests.support import result as played

ALL_BUT_THE_TIMELINE = ".chart:not(.timeline)"


def charts_drawn(page):
    """The visible charts' names, each of whose plots must hold a mark of some size."""
    marked = page.locator(".plot:visible").evaluate_all(
        """plots => plots.map(plot => [
            plot.closest(".chart").classList[1],
            [...plot.querySelectorAll(".trace path")].some(mark => {
                const box = mark.getBoundingClientRect();
                return box.width + box.height > 0;
            }),
        ])"""
    )
    assert all(has_mark for _, has_mark in marked), marked
    return list(dict.fromkeys(name for name, _ in marked))


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def time_ranges(page):
    plots = page.locator(".timeline .plot:visible")
    return plots.evaluate_all("plots => plots.map(plot => plot.layout.xaxis.range)")


def test_the_page_opens_with_the_verdict_and_its_controls_work(open_report):
    result = made.make_result(limits=made.LIMITS, loads=(1.0, 2.0), size=24)
    page = open_report(result, hide="#scenario-2 .chart:not(.timeline), .latency .panel + .panel")
    assert page.locator("h2").all_text_contents()[:3] == ["Verdict", "Summary", "Charts"]
    assert page.locator("#verdict dd").all_text_contents() == list(fields(summarise(result)))
    assert charts_drawn(page) == ["differences", "timeline", "latency", "queue", "work"]

    before = time_ranges(page)
    page.locator("[data-move=later]:visible").click()
    first, *others = time_ranges(page)
    assert first[0] > before[0][0] and others == [first, first]

    plot = page.locator(".timeline .plot").first.bounding_box()
    page.mouse.move(plot["x"] + 300, plot["y"] + 60)
    page.mouse.down()
    page.mouse.move(plot["x"] + 500, plot["y"] + 60, steps=3)
    page.mouse.up()
    dragged, *others = time_ranges(page)
    assert dragged[0] < first[0] and others == [dragged, dragged]

    lines = page.locator(".latency .plot").first.locator(".js-line")
    page.locator(".latency [data-group='1']").first.click()
    assert lines.count() == 2

    page.get_by_role("tab", name="load 1").press("ArrowRight")
    page.wait_for_selector(DRAWN)
    assert page.locator("#scenario-1").is_hidden() and "timeline" in charts_drawn(page)
    assert (page.locator(":focus").text_content(), page.url[-11:]) == ("load 2", "#scenario-2")

    page.set_viewport_size({"width": PHONE, "height": 800})
    for _ in range(100):
        page.wait_for_timeout(50)
        if fits_the_screen(page):
            break
    assert fits_the_screen(page)


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        pytest.param(made.overloaded_result, {"timeline", "latency"}, marks=pytest.mark.slow),
        pytest.param(
            lambda: read_result(SAMPLES / "result-1-tune.json"), {"tuning"}, marks=pytest.mark.slow
        ),
        pytest.param(made.server_result, {"timeline", "latency", "queue"}, marks=pytest.mark.slow),
        pytest.param(made.capacity_result, {"capacity"}, marks=pytest.mark.slow),
        pytest.param(made.tuning_result, {"tuning", "differences"}, marks=pytest.mark.slow),
        pytest.param(made.simulated_result, {"latency", "timeline"}, marks=pytest.mark.slow),
        (lambda: read_record(ROOT / "results/generation", GenerationResult), {"ttft", "slots"}),
    ],
    ids=["overloaded", "tune, all never", "server", "capacity", "tune", "simulate", "generation"],
)
def test_each_kind_of_result_is_drawn_within_a_phones_width(open_report, make, wanted):
    page = open_report(make(), PHONE)
    assert wanted <= set(charts_drawn(page))
    assert fits_the_screen(page)
    sticky = """cells => cells.map(cell => {
        const frame = cell.closest(".scroll");
        return frame.scrollWidth > frame.clientWidth ? cell.getBoundingClientRect().width : 0;
    })"""
    widths = page.locator(".wide .name:visible").evaluate_all(sticky)
    if make is made.capacity_result:  # Its one table is drawn as cards.
        assert not widths and page.locator("table.cards").is_visible()
    else:
        assert max(widths) < PHONE / 2


MARKS = """plots => plots.flatMap(plot => {
    const [start, end] = plot.layout.xaxis.range;
    const frame = plot.querySelector(".nsewdrag").getBoundingClientRect();
    const check = (name, selector, inView) => {
        const trace = plot.data.find(trace => trace.name === name);
        const group = [...plot.querySelectorAll(selector)]
            .find(g => g.__data__[0].trace.name === name);
        const marks = group?.querySelectorAll(".point") ?? [];
        return trace.y.flatMap((_, n) => {
            if (!inView(trace, n)) return [];
            const box = marks[n]?.getBoundingClientRect();
            return [[name, box?.top >= frame.top - 1 && box.bottom <= frame.bottom + 1]];
        });
    };
    const overlaps = (bars, n) => bars.base[n] < end && bars.base[n] + bars.x[n] > start;
    return [
        ...["tokens", "padding", "batches"].flatMap(name => check(name, ".trace.bars", overlaps)),
        ...check("not completed", ".trace.scatter", ({ x }, n) => start <= x[n] && x[n] <= end),
    ];
})"""


def marks_in_view(page):
    """How many of each kind lie in the range of time. Each must be drawn within its plot."""
    marks = page.locator(".timeline .plot:visible").evaluate_all(MARKS)
    assert [name for name, whole in marks if not whole] == []
    return Counter(name for name, _ in marks)


def test_every_member_and_every_cross_in_view_is_drawn(open_report):
    result = made.overloaded_result()
    page = open_report(result, hide=ALL_BUT_THE_TIMELINE)
    assert page.locator(".view").text_content().startswith("Showing only")
    for move in ("in", "in", "later", "later", "out", "all"):
        page.locator(f"[data-move={move}]").click()
        marks = marks_in_view(page)
        assert marks["tokens"] + marks["padding"]
    runs = [typical_run(contender.runs) for contender in summarise(result).contenders]
    assert marks["not completed"] == sum(run.metrics.errors for run in runs) > 24
    assert marks["tokens"] == sum(len(b.members) for run in runs for b in run.trial.batches)
    assert page.locator(".view").text_content().startswith("Showing all")

    whole = time_ranges(page)
    plot = page.locator(".timeline .plot").first.bounding_box()
    page.mouse.move(plot["x"] + 200, plot["y"] + 60)
    page.mouse.down()
    page.mouse.move(plot["x"] + 900, plot["y"] + 60, steps=2)
    page.mouse.up()
    assert time_ranges(page)[0] == pytest.approx(whole[0])


def test_on_a_phone_a_tap_keeps_the_zoom_and_the_deciding_columns_are_on_screen(open_report):
    result = made.make_result(("single", "fixed"), size=16, rounds=1, limits=made.LIMITS)
    page = open_report(
        result, PHONE, ALL_BUT_THE_TIMELINE, has_touch=True, is_mobile=True, color_scheme="dark"
    )
    page.locator("[data-move=in]").tap()
    zoomed = time_ranges(page)
    for _ in range(2):
        page.locator(".timeline .plot").first.tap()
    page.wait_for_timeout(400)  # Plotly waits 300 ms for a second click.
    assert time_ranges(page) == zoomed

    edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.locator("#summary .cards td").evaluate_all(edges)) < PHONE
    table = page.locator("#figures .scroll").first
    table.evaluate("table => table.scrollLeft = 999")
    assert table.evaluate("table => table.scrollLeft") > 0
    assert table.locator("td.name").first.bounding_box()["x"] == table.bounding_box()["x"]

    for surface in (".chart", ".main-svg"):
        paper = page.locator(surface).first.evaluate("e => getComputedStyle(e).backgroundColor")
        assert paper == "rgb(26, 31, 39)"


def test_a_slow_request_far_outside_the_first_view_is_reached_by_keyboard(open_report):
    result = made.make_result(("fixed",), size=400, rounds=1, loads=(2.0,))
    page = open_report(result, hide=ALL_BUT_THE_TIMELINE)
    page.locator("#to-slowest").press("Enter")
    page.keyboard.press("Tab")  # The table, which can be scrolled.
    page.keyboard.press("Tab")
    assert page.locator(":focus").text_content() == "r392"
    page.keyboard.press("Enter")
    details = page.locator(".chosen:focus")
    assert details.text_content().startswith("Request r392 (short, 8 tokens): completed after")
    assert "ms waiting for a worker" in details.text_content()
    assert "batch #49, with requests r393, r394" in details.text_content()
    assert 0 < details.bounding_box()["y"] < 800
    ((start, end),) = time_ranges(page)
    assert (
        start < result.scenarios[0].arrival_ns[392] / 1e6 < result.trials[0].end_ns[392] / 1e6 < end
    )
    assert marks_in_view(page)["tokens"] >= 8
    assert page.locator(".timeline .shapelayer path").count() == 1
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.locator(":focus").text_content() == "r392"


def test_users_text_stays_text_in_the_page_its_labels_and_its_hovers(open_report):
    page = open_report(made.hostile_result(), hide=".panel + .panel")
    for name in made.HOSTILE:
        assert printable(name) in page.locator("#figures td").all_text_contents()
    ticks = page.locator(".work .ytick text").all_text_contents()
    assert ticks[0] == "<script>win…1</script>"

    for plot, trace, names in [
        (".timeline", "rows", made.HOSTILE),
        (".latency", None, made.HOSTILE[:1]),
    ]:
        for point, name in enumerate(names):
            shown = page.locator(f"{plot} .plot").first.evaluate(
                """(plot, [name, pointNumber]) => {
                    const curveNumber = Math.max(0, plot.data.findIndex(t => t.name === name));
                    Plotly.Fx.unhover(plot);
                    Plotly.Fx.hover(plot, [{curveNumber, pointNumber}]);
                    return plot.querySelector(".hovertext").textContent;
                }""",
                [trace, point],
            )
            assert shown.startswith(printable(name))
    assert page.locator("img, main a").count() == 0
    assert page.evaluate("window.attacked") is None


def test_a_link_opens_its_tab(open_report):
    result = made.make_result(("single",), loads=(1.0, 2.0), size=8, rounds=1)
    page = open_report(result, hide=".chart", link="#slowest-scenario-2")
    assert page.locator("[aria-selected=true]").text_content() == "load 2"
    assert 0 <= page.locator("#slowest-scenario-2").bounding_box()["y"] < 800


def test_on_a_phone_a_pause_is_reached_by_keyboard_has_room_and_keeps_its_tooltip_in(open_report):
    ingestion = calls((0, 150, 120, "ingest"), *[(900 + 97 * n, 1, 12, "query") for n in range(5)])
    result = played(["continuous"], ingestion, [[1]], objective="query:p95")
    page = open_report(result, PHONE, ALL_BUT_THE_TIMELINE)
    assert page.locator(".timeline h4 small").text_content().startswith("in this run: query p95")
    told = []
    for _ in range(2):
        page.locator(".next-pause").press("Enter")
        told.append(page.locator(".chosen span:visible").text_content())
    assert "ingest, 480 tokens) paused" in told[0] and "151: query, 12 tokens) ran" in told[1]
    frame = page.locator(".timeline .shapelayer path").bounding_box()
    assert frame["height"] > 12 and frame["width"] > 40
    assert marks_in_view(page)["tokens"] >= 3

    page.locator(".timeline .shapelayer path").scroll_into_view_if_needed()
    frame, plot = (
        page.locator(f".timeline {of}").bounding_box() for of in (".shapelayer path", ".plot")
    )
    page.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2)
    page.wait_for_selector(".hovertext")
    tip = page.locator(".hovertext").bounding_box()
    assert plot["x"] - 1 <= tip["x"] < tip["x"] + tip["width"] <= plot["x"] + plot["width"] + 1


def saved(page, chart):
    with page.expect_download() as download:
        page.locator(f".{chart} .save").click()
    return ElementTree.parse(download.value.path()).getroot()


def words_in(svg):
    return " ".join(" ".join(svg.itertext()).split())


def test_a_saved_chart_stands_alone_whatever_the_screen_and_the_theme(open_report):
    result = made.make_result(("single", "longest"), size=8, rounds=1, basis="predicted")
    hide = ".chart:not(.latency), main .panel + .panel"
    laptop = saved(open_report(result, hide=hide), "latency")
    phone = saved(open_report(result, PHONE, hide, color_scheme="dark"), "latency")
    assert laptop.attrib == phone.attrib and phone.get("width") == "960"
    assert words_in(laptop) == words_in(phone)
    for words in (
        *("Predicted", "Trace: bursts", "Model: minilm", "Engine: onnxruntime", "Test CPU"),
        *("Requests a second:", "latency, ms", "requests answered", "longest"),
    ):
        assert words in words_in(phone)
    assert "Save SVG" not in words_in(phone)
    source = ElementTree.tostring(phone, "unicode")
    assert "rgb(28, 36, 48)" in source  # The light theme's ink, and none of the dark one's colours.
    assert not any(f"rgb({c})" in source for c in ("26, 31, 39", "230, 233, 238", "47, 143, 214"))
    assert 'stroke-dasharray="8px,3px"' in source and "stroke-dasharray: 8px, 3px" in source


def test_a_tune_that_adopts_draws_its_choice_as_better_on_the_figure_that_decided(open_report):
    result = made.tuning_result(("single", "longest", "buckets"), rounds=6)
    result.plan = replace(result.plan, limits=Limits(classes={"short": ClassLimits(p95_ms=40)}))
    answer = summarise(result).answer
    assert (answer.decision, answer.policy) == ("adopt", "buckets")
    page = open_report(result, hide="[role=tabpanel]")
    assert page.locator("#verdict").get_attribute("class") == "settled"
    assert "short p95" in page.locator(".differences h3").text_content()
    longest, buckets = page.locator(".differences .annotation-text").all_text_contents()
    assert buckets.startswith("0.") and buckets.endswith("chosen") and "fails" in longest
    assert "chosen" in page.locator(".tuning .legend").text_content()
    assert page.locator(".tuning .ytitle").all_text_contents() == ["p95, ms", "short p95, ms"]


def test_an_inconclusive_tune_marks_its_failing_baseline(open_report):
    result = made.tuning_result(("longest", "longest:max_batch=2"), rounds=1)
    assert summarise(result).answer.decision == "inconclusive"
    page = open_report(result, hide="[role=tabpanel]")
    assert page.locator("#verdict").get_attribute("class") == "open"
    failed, baseline = page.locator(".tuning .plot").last.evaluate(
        "plot => [plot.data.find(t => t.name?.startsWith('fails')).y, plot.data[0].y]"
    )
    assert failed == baseline and failed[0] > 150
    assert "too few rounds" in page.locator(".differences figcaption").text_content()


def test_on_a_phone_the_timelines_buttons_stay_where_they_can_be_pressed(open_report):
    ingestion = calls((0, 150, 120, "ingest"), *[(900 + 97 * n, 1, 12, "query") for n in range(5)])
    result = played(["fixed", "longest", "continuous"], ingestion, [[1]] * 3)
    page = open_report(result, PHONE, ALL_BUT_THE_TIMELINE)
    button = page.locator(".next-pause")
    button.evaluate("button => button.scrollIntoView({block: 'center'})")
    place = button.bounding_box()
    for _ in range(3):
        page.mouse.click(place["x"] + 9, place["y"] + 9)
        page.wait_for_selector(".chosen:visible")
        assert button.bounding_box() == pytest.approx(place, abs=1)
    moves = page.locator(".moves").bounding_box()
    assert 0 <= moves["y"] < 800 and moves["x"] + moves["width"] < PHONE


def test_the_generation_page_is_red_when_no_policy_holds_the_limit(open_report):
    result = read_record(ROOT / "results/generation", GenerationResult)
    server = {"policy": "static", "max_batch": 8, "pools": False, "bound_by": "ttft"}
    none = [HighestRate(**server, ttft_limit_ms=1, rate=None, ttft_p95_ms=4800)]
    page = open_report(replace(result, highest_rates=none), PHONE, ".chart")
    assert page.locator("#verdict").get_attribute("class") == "failed"
    edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.locator("#summary td").evaluate_all(edges)) < PHONE


def test_the_reproducer_as_copied_from_the_page_is_the_stored_script(open_report):
    result = read_result(SAMPLES / "result-1-verify-function.json")
    page = open_report(result, PHONE, ".chart")
    page.locator("pre", has_text="Shows the fault").click()  # One click selects it all.
    copied = page.evaluate("getSelection().toString()")
    assert (
        copied.strip() == to_builtins(document(summarise(result))["reproducer"])["script"].strip()
    )
    compile(copied, "reproducer.py", "exec")
