"""The timeline, the Chrome trace and the CSV show where a batch paused."""

import csv
import io
import json

from harness.measuring.display.charts import gallery
from harness.measuring.display.exports import write_chrome_trace, write_requests
from harness.measuring.verdict.summary import summarise
from harness.scheduling.trial import Pause
from tests.support import result


def written(write):
    write(summarise(result(["continuous"], [(0, 230), (5, 10)], [[1]])), file := io.BytesIO())
    return file.getvalue().decode()


def test_the_chrome_trace_has_a_slice_for_each_stretch_on_the_worker():
    events = json.loads(written(write_chrome_trace))["traceEvents"]
    slices = sorted((e["ts"], e["dur"], e["name"]) for e in events if e["ph"] == "X")
    assert slices == [
        (0, 8000, "1 packed"),
        (8000, 2000, "1 packed"),
        (10_000, 16_000, "1 packed, resumed after layer 2"),
    ]
    assert [e["ts"] for e in events if e["name"] == "paused"] == [8000, 10_000]


def test_the_csv_gives_the_time_paused():
    rows = list(csv.DictReader(io.StringIO(written(write_requests))))
    assert [float(row["paused_ms"]) for row in rows] == [2, 0]


def test_the_timeline_draws_the_pause():
    chart = gallery(summarise(result(["continuous"], [(0, 230), (5, 10)], [[1]]))).tabs[0].charts[0]
    (pauses,) = (trace for trace in chart.panels[0].traces if trace.get("name") == "pauses")
    assert (pauses["base"], pauses["x"]) == ([8], [2])
    assert {"paused between layers", "short answered"} < {key.label for key in chart.keys}


def test_a_pause_of_no_time_is_neither_counted_nor_drawn():
    stored = result(["continuous"], [(0, 230), (5, 10)], [[1]])
    batch = stored.trials[0].batches[0]
    batch.pauses += (Pause(14_000_000, 14_000_000, 3),)
    summary = summarise(stored)
    assert summary.contenders[0].runs[0].metrics.pauses == 1
    assert len(gallery(summary).tabs[0].charts[0].panels[0].layout["meta"]["pauses"]) == 1
