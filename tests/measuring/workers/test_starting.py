"""Workers that cannot start, or cannot fit, end in an error and not in a wait."""

import os
import signal
import subprocess
import sys

import pytest

import harness
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.workers import pool
from harness.measuring.workers import pool as memory
from harness.measuring.workers.messages import WorkerSetup
from harness.system.errors import InputError, MachineError


def start(on_spawn):
    setup = WorkerSetup(ContenderResolver("minilm").engine(), [])
    return pool.ProcessWorkers(setup, 1, 1000, lambda request: b"", on_spawn)


@pytest.fixture
def quick_looks(monkeypatch):
    monkeypatch.setattr(pool, "LOOK_NS", 100_000_000)


def test_a_worker_that_is_stuck_while_loading_is_replaced(quick_looks):
    pids = []

    def stop_the_first(pid):
        pids.append(pid)
        if len(pids) == 1:
            os.kill(pid, signal.SIGSTOP)

    with start(stop_the_first) as workers:
        assert len(pids) == 2 and workers.pids() == {0: pids[1]}


def test_a_driver_starts_without_numpy():
    code = "import sys, harness.measuring.trials.driver; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_workers_that_always_stall_are_given_up(quick_looks):
    with pytest.raises(MachineError, match="stalled 3 times while loading"):
        start(lambda pid: os.kill(pid, signal.SIGSTOP))


def test_a_worker_that_works_and_never_gets_ready_is_given_up_at_once(monkeypatch):
    monkeypatch.setattr(pool, "LOOK_NS", 1_000_000)
    monkeypatch.setattr(pool, "START_TIMEOUT_NS", 1_000_000)
    pids = []
    with pytest.raises(MachineError, match="has not loaded the model"):
        start(pids.append)
    assert len(pids) == 1


def test_workers_that_cannot_fit_are_refused_before_a_time_is_announced(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(memory, "free_memory_bytes", lambda: 2**30)
    with pytest.raises(InputError, match=r"--workers 100 needs about \d\d.\d GB.*at most [3-6]\."):
        harness.run(trace="article", policy="single", workers=100, repeats=1, out=tmp_path / "out")
    assert "to run" not in capsys.readouterr().err
    with pytest.raises(InputError, match="--workers 100 needs"):
        harness.Batcher(workers=100).start()
