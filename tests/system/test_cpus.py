from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest

from harness.measuring.trials import health
from harness.system import cpus


@pytest.mark.parametrize(
    ("membership", "files", "available", "throttled_s"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8, 0),
        (
            "0::/a/b",
            {"a/cpu.max": "150000 100000", "a/cpu.stat": "throttled_usec 2500000"},
            1.5,
            2.5,
        ),
        (
            "3:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
            0,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 0),
    ],
)
def test_quotas_cap_the_affinity(tmp_path, monkeypatch, membership, files, available, throttled_s):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpus, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "allowed_cpus", lambda: list(range(8)))
    assert (cpus.available_cpus(), cpus.throttled_s()) == (available, throttled_s)


Times = namedtuple("Times", "user idle")


def health_of(tmp_path, monkeypatch, numbers, allowed, idle_of):
    """After ten seconds, in which the CPU with each number was idle for `idle_of(number)`."""
    (tmp_path / "stat").write_text("cpu 1 2\n" + "".join(f"cpu{n} 1 2\n" for n in numbers))
    now = [100.0]
    monkeypatch.setattr(cpus, "STAT", tmp_path / "stat")
    monkeypatch.setattr(health, "allowed_cpus", lambda: allowed)
    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [Times(0, now[0] / 10 * idle_of(n)) for n in numbers]
    )
    meter = health.HealthMeter(psutil.Process(), [SimpleNamespace(pid=2**22 + 1)])
    now[0] += 10
    return meter.health(())


def test_cpus_that_are_numbered_with_gaps_are_read_by_number(tmp_path, monkeypatch):
    idle_s = {0: 0, 2: 10, 4: 10}.get
    assert health_of(tmp_path, monkeypatch, [0, 2, 4], [2, 4], idle_s).other_cpus == 0
    busy = health_of(tmp_path, monkeypatch, [0, 2, 4], [0, 4], idle_s)
    assert busy.other_cpus == pytest.approx(1, abs=0.05)


def test_a_kernel_that_reports_no_times_says_nothing_of_other_programs(tmp_path, monkeypatch):
    assert health_of(tmp_path, monkeypatch, [0, 1], [0, 1], lambda _: 0).other_cpus is None


def test_on_macos_an_ended_workers_time_is_not_taken_for_a_strangers(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "MACOS", True)
    assert health_of(tmp_path, monkeypatch, [0, 1], [0, 1], lambda _: 5).other_cpus is None


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000000", "memory.stat": "anon 400000 file 9"},
        {"memory.max": "max", "memory.high": "1000000", "memory.stat": "anon 400000"},
        {"memory.max": "1000000", "memory.high": "max", "memory.stat": "anon 1 shmem 399999"},
        {
            "membership": "4:memory:/hidden",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/memory.stat": "shmem 7 hierarchical_memory_limit 1000000 "
            "total_rss 300000 total_shmem 100000",
        },
    ],
)
def test_a_cgroup_caps_the_free_memory(tmp_path, monkeypatch, files):
    files = {"membership": "0::/"} | files
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpus, "MEMBERSHIP", tmp_path / "membership")
    assert cpus.free_memory_bytes() == 600_000


@pytest.fixture
def hyperthreads(tmp_path, monkeypatch):
    """CPUs 0 and 1 are one core, and so are 2 and 3. Returns how busy each is."""
    for cpu in range(4):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text("0-1\n" if cpu < 2 else "2-3\n")
    busy = dict.fromkeys(range(4), 0)
    monkeypatch.setattr(cpus, "TOPOLOGY", tmp_path)
    monkeypatch.setattr(cpus, "allowed_cpus", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(cpus, "available_cpus", lambda: 4)
    monkeypatch.setattr(cpus, "by_cpu", lambda _listed: busy)
    return busy


def test_distinct_cores_come_before_hyperthreads(hyperthreads):
    assert [cpus.quietest_cpus(n) for n in (1, 2, 3)] == [[0], [0, 2], [0, 1, 2]]
    assert cpus.measured_cpus() == cpus.Cpus(count=4, cores=2, time=4)
    hyperthreads[0] = 100
    assert [cpus.quietest_cpus(n) for n in (1, 2)] == [[2], [1, 2]]


def test_a_client_gets_a_cpu_of_its_own_if_the_workers_leave_one(hyperthreads):
    assert cpus.split_cpus(1) == ([0, 1], [2])
    assert cpus.split_cpus(3) == ([0, 1, 2], [3])
    assert cpus.split_cpus(4) == ([0, 1, 2, 3], [0, 1, 2, 3])
