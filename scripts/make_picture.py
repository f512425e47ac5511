"""Draw the manual's pictures from a stored result: its timeline, and its slowest requests.

    python scripts/make_picture.py RESULT [--out docs/img]

It needs playwright, and Chromium on PATH.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import ViewportSize, sync_playwright

from harness.measuring.display.exports import write_report
from harness.measuring.records.store import read_result
from harness.measuring.verdict.summary import summarise
from harness.system.errors import HarnessError

SCREEN = ViewportSize(width=1000, height=1200)
STILL = ".moves, .tabs, .view { display: none !important } body { background: white }"
ONE_POLICY = """
    .timeline .panel:has(.chosen[hidden]), .chart:not(.timeline), .scenario,
    tr[data-request]:not([aria-current], [aria-current] ~ *) { display: none }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/img"))
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("Install Chromium, and put it on PATH.")
    try:
        result = read_result(arguments.result)
    except HarnessError as error:
        sys.exit(str(error))
    if not result.trials:
        sys.exit(f"{arguments.result} has no trials. Give a result of `reproduce` or `run`.")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        report = Path(folder, "report.html")
        write_report(summarise(result), report)
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport=SCREEN, device_scale_factor=2, offline=True)
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.locator(".timeline").first.screenshot(path=arguments.out / "timeline.png", style=STILL)
        page.locator("#scenario-1 tr[data-request]").nth(-3).click()
        page.wait_for_selector(".chosen:visible")
        page.locator("#scenario-1").screenshot(
            path=arguments.out / "slowest.png", style=STILL + ONE_POLICY
        )
    print(f"Wrote timeline.png and slowest.png in {arguments.out}")


if __name__ == "__main__":
    main()
