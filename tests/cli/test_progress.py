import harness
from harness.cli.output import describe
from harness.measuring.trials import watching
from harness.measuring.trials.contender import ContenderResolver
from harness.system.messages import Observer
from harness.tools.predict import calibrate
from tests.conftest import ROOT


def test_only_what_is_done_shows_as_100_percent():
    assert describe(0.999, 1, None, "") == "99%"
    assert describe(1, 4, 9.2, "loading\x1b[2J") == "25%, about 9 s left (loading\\x1b[2J)"


def test_progress_follows_the_work_and_not_its_estimate(monkeypatch, tmp_path, quick_model):
    monkeypatch.setattr(watching, "_TICK_S", 0.02)
    monkeypatch.setattr(
        "harness.measuring.trials.model_runner.ModelRunner.rehearse", lambda *_: 0.01
    )
    heard = []
    keywords = {"trace": ROOT / "tests/samples/trace-1.jsonl", "policy": "single", "repeats": 2}
    observer = Observer(advance=lambda done, total, awaited="": heard.append((done, awaited)))
    harness.run.carry_out(keywords | {"out": tmp_path / "out"}, observer)
    first = [done for done, awaited in heard if awaited == "round 1: loading the model for single"]
    assert set(first) == {0} and 0 < heard[-1][0] < 1
    assert [done for done, _ in heard] == sorted(done for done, _ in heard)


def test_a_calibration_that_cannot_keep_its_time_says_so_and_counts_its_work(
    monkeypatch, quick_model
):
    monkeypatch.setattr(calibrate, "_widths", lambda low, high: [4, 8, 12])
    notes, shares = [], []
    observer = Observer(notes.append, lambda done, total, awaited: shares.append(done / total))
    calibrate.calibrate(ContenderResolver("minilm").engine(), 0.001, observer)
    assert any("and not 0.001" in note for note in notes)
    assert shares == sorted(shares) and shares.count(1) == 1 and 0.5 in shares
