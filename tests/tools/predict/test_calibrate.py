"""When a calibration stops, and when a cached cost model is renewed. The worker is virtual."""

from contextlib import closing, nullcontext
from itertools import count

import pytest
from msgspec.structs import replace

from harness.measuring.trials.contender import ContenderResolver
from harness.model.cost import cached_cost_model
from harness.scheduling.cost import batch_ns
from harness.system.messages import Observer
from harness.tools.predict import calibrate
from tests.support import cost_model


class Timer:
    """Each shape takes what the sample model says, times its pass's entry in `speeds`.

    An entry may be a function of the shape's positions.
    """

    def __init__(self, speeds, is_busy):
        self.pool = self
        self.passes = self._now_ns = 0
        self._speeds, self._is_busy, self._model = speeds, is_busy, cost_model()

    def now_ns(self):
        return self._now_ns

    def close(self):
        pass

    def time(self, calls):
        speed = self._speeds[min(self.passes, len(self._speeds) - 1)]
        self.passes += 1
        for call in calls:
            factor = speed(sum(call.widths)) if callable(speed) else speed
            busy_ns = round(factor * batch_ns(self._model, call.widths, call.layout))
            self._now_ns += 1_000_000
            yield calibrate.Timed(call, busy_ns, busy_ns)

    def disturbances(self):
        return [calibrate.InvalidReason("other_cpus", 1)] if self._is_busy else []

    def times_ns(self, cpus):
        return [1000]


@pytest.fixture
def machine(quick_model, tmp_path, monkeypatch):
    def machine(*speeds, is_busy=False):
        timer, seconds = Timer(speeds, is_busy), count(0, 0.4)
        monkeypatch.setattr(calibrate, "Timer", lambda *_: timer)
        monkeypatch.setattr(calibrate, "Yardstick", lambda: nullcontext(timer))
        monkeypatch.setattr(calibrate, "time", type("Clock", (), {"monotonic": seconds.__next__}))
        return timer

    monkeypatch.setattr("harness.model.cost.cache_folder", lambda: tmp_path)
    return machine


@pytest.mark.parametrize(
    ("speeds", "seconds", "passes"),
    [((1, 1.1), None, 2), ((lambda n: n**0.04, 1), None, 3), ((1,), 0.6, 5)],
)
def test_passes_go_on_until_the_fit_has_settled_or_for_the_time_given(
    machine, speeds, seconds, passes
):
    timer = machine(*speeds)
    calibrate.calibrate(ContenderResolver("minilm").engine(), seconds, Observer())
    assert timer.passes == passes


@pytest.mark.parametrize(
    ("speed", "was_busy", "is_busy", "cause"),
    [
        (1.05, False, False, None),
        (0.8, False, False, "is 25% too high"),
        (0.8, True, True, "is 25% too high"),
        (1.25, False, False, "is 20% too low"),
        (1.25, False, True, None),
        (1, True, False, "was made on a busy machine"),
        (1, True, True, None),
    ],
)
def test_a_cached_model_is_renewed_if_a_new_one_would_be_better(
    machine, speed, was_busy, is_busy, cause
):
    machine(speed, is_busy=is_busy)
    engine, notes = ContenderResolver("minilm").engine(), []
    cached = replace(cost_model(), yardstick_ns=1.0, disturbed=was_busy)
    calibrate.write_cost_model(cached, cached.key.path)
    found = calibrate.find_cost_model(engine, Observer(notes.append))
    assert found == cached_cost_model(engine)
    if cause is None:
        assert (found, notes) == (cached, [])
    else:
        assert cause in notes[0]
        assert found.padded_ns(4, 50) == pytest.approx(speed * cached.padded_ns(4, 50), rel=0.02)


def test_an_engine_that_compiles_has_met_every_shape_before_any_is_timed(quick_model, monkeypatch):
    engine = ContenderResolver("minilm").engine()
    monkeypatch.setattr(engine, "compiles", True)
    grid = calibrate._grids(engine)[0]
    with closing(calibrate.Timer(engine, [grid], [[]], Observer())) as timer:
        warmed = [tuple(len(row) // 4 for row in rows) for rows, _ in timer.pool._setup.warmups]
    assert warmed == [call.widths for call in grid]
