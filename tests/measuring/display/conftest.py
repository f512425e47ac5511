import shutil
import sys

import pytest

from harness.cli.app import main
from harness.measuring.display import outline
from harness.measuring.display.exports import export
from harness.measuring.records.result import Result
from harness.measuring.verdict.summary import summarise
from harness.tools.generation import report as generation
from tests.conftest import Ran

LAPTOP, PHONE = 1280, 390
DRAWN = "body[data-drawn]"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["batch-budget", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def open_report(browser, tmp_path):
    path, contexts = tmp_path / "report.html", []
    fetched, logged = [], []

    def open_(record, width=LAPTOP, hide=None, link="", **device):
        """Drawing takes most of the time, and what `hide` selects is never drawn."""
        measured = isinstance(record, Result)
        export(outline.page(summarise(record)) if measured else generation.page(record), path)
        if hide:
            style = f"<style>{hide} {{ display: none }}".encode()
            path.write_bytes(path.read_bytes().replace(b"<style>", style, 1))
        contexts.append(browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(str(error)))
        page.goto(path.as_uri() + link)
        if device.get("java_script_enabled", True):
            page.wait_for_selector(DRAWN)
        return page

    yield open_
    for context in contexts:
        context.close()
    assert set(fetched) == {path.as_uri()}
    assert logged == []
