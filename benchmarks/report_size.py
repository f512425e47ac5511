"""A report's size, and the time to write and to open it, for a short trace and a long one.

    python -m benchmarks.report_size [--out results/report-size.json]

It needs playwright, and Chromium on PATH. Three policies play once each on the virtual clock.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from benchmarks.common import publish
from harness.measuring.display.exports import write_report
from harness.measuring.verdict.summary import summarise
from tests.measuring.display.made import make_result

SIZES = (1_000, 100_000)
OPENINGS = 3


def opening_s(browser: Browser, report: Path) -> float:
    """Until every visible chart is drawn."""
    with browser.new_page(offline=True) as page:
        started = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a report's size and speed.")
    parser.add_argument("--out", help="a JSON file for the figures")
    out = parser.parse_args().out
    chromium = shutil.which("chromium") or sys.exit("Install Chromium, and put it on PATH.")
    rows = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        for size in SIZES:
            summary, report = (
                summarise(make_result(size=size, rounds=1)),
                Path(folder, "report.html"),
            )
            started = time.perf_counter()
            write_report(summary, report)
            write_s = time.perf_counter() - started
            open_s = median(opening_s(browser, report) for _ in range(OPENINGS))
            size_mb = report.stat().st_size / 1e6
            rows.append(
                {"requests": size, "size_mb": size_mb, "write_s": write_s, "open_s": open_s}
            )
    publish(out, reports=rows)
    print(f"The long one takes {rows[1]['open_s'] / rows[0]['open_s']:.2f} times as long to open.")


if __name__ == "__main__":
    main()
