"""Whatever a policy or a process does, the command ends, and says why."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import harness
from harness.cli.supervisor import names_users_policy
from harness.scheduling import watchdog
from harness.scheduling.loading import load_policy
from harness.system.errors import PolicyError

pytestmark = pytest.mark.usefixtures("quick_model")

# The command as it is, but with limits that a test can wait for.
HASTY = """
from harness.scheduling import pulse, watchdog
from harness.system import processes as child
watchdog.PATIENCE_S, pulse.GRACE_S, child.SILENCE_S = 0.5, 0.5, {silence_s}
from harness.__main__ import main
main()
"""
CATCHING = "while True:\n    try: time.sleep(9)  # here\n    except BaseException: pass"
ONE_C_CALL = "sum(range(10**13))  # here"
TRACE = '{"arrival_ms": 0, "tokens": 8}\n{"arrival_ms": %d, "tokens": 8}\n'


def policy_file(folder, code, where):
    body = "".join(f"        {line}\n" for line in code.split("\n"))
    source = "import os, sys, time, harness\nclass Mine(harness.Policy):\n" + {
        "import": f"    if True:\n{body}",
        "__post_init__": f"    def __post_init__(self):\n{body}",
        "lane": f"    def lane(self, request):\n{body}",
        "max_open": f"    @property\n    def max_open(self):\n{body}",
        "trial": f"    def lane(self, request):\n        if not IN_TRIAL: return\n{body}"
        "IN_TRIAL = 'driver' in sys.argv[0]\n",
    }.get(where)
    (folder / "mine.py").write_text(source)
    return next(n for n, line in enumerate(source.split("\n"), 1) if "# here" in line)


def start(folder, *words, last_ms=10, silence_s=20):
    (folder / "t.jsonl").write_text(TRACE % last_ms)
    return subprocess.Popen(
        [sys.executable, "-c", HASTY.format(silence_s=silence_s), *words],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run(folder, *flags, **options):
    return start(folder, "run", "--trace", "t.jsonl", "--repeats", "1", *flags, **options)


def ending(process):
    """Its pipe closes only when all the processes that it started have gone."""
    try:
        error = process.communicate(timeout=90)[1]
    finally:
        process.kill()
    assert "Traceback" not in error, error
    return process.returncode, error


def descendant(process, module):
    for _ in range(6000):
        for each in psutil.Process(process.pid).children(recursive=True):
            if module in " ".join(each.cmdline()):
                return each
        time.sleep(0.01)
    raise AssertionError(f"no {module}")


@pytest.mark.parametrize(
    ("code", "where"),
    [
        (CATCHING, "lane"),
        ("def deep(n): return deep(n - 1) if n else sum(range(10**13))  # here\ndeep(120)", "lane"),
        (ONE_C_CALL, "__post_init__"),
        ("while True: pass  # here", "import"),
        pytest.param(CATCHING, "import", marks=pytest.mark.slow),
        pytest.param("while True: pass  # here", "max_open", marks=pytest.mark.slow),
        pytest.param(CATCHING, "trial", marks=pytest.mark.slow),
        (ONE_C_CALL, "trial"),
    ],
)
def test_a_stuck_policy_is_stopped_at_its_own_line(tmp_path, code, where):
    line = policy_file(tmp_path, code, where)
    status, error = ending(run(tmp_path, "--policy", "mine.py:Mine"))
    assert status == 2
    assert "policy mine.py:Mine: no answer in" in error and f"(mine.py, line {line})" in error


@pytest.mark.parametrize(
    ("command", "code", "where", "said"),
    [
        ("run", "sys.exit(0)  # here", "__post_init__", "SystemExit: 0 (mine.py, line 4)"),
        ("verify", "sys.exit(0)  # here", "__post_init__", "SystemExit: 0 (mine.py, line 4)"),
        (
            "run",
            "os.abort()  # here",
            "lane",
            "crashed with SIGABRT, most likely in policy mine.py",
        ),
        ("run", "os._exit(0)  # here", "import", "ended the process, with status 0"),
        ("run", "os._exit(0)  # here", "trial", "mine.py:Mine ended the process, with status 0"),
        ("run", "os.abort()  # here", "trial", "SIGABRT, most likely in policy mine.py"),
    ],
)
def test_a_policy_that_exits_is_no_success(tmp_path, command, code, where, said):
    policy_file(tmp_path, code, where)
    status, error = ending(start(tmp_path, command, "--trace", "t.jsonl", "--policy=mine.py:Mine"))
    assert status == 2 and said in error


def test_a_policys_own_thread_cannot_keep_the_command_alive(tmp_path):
    code = "import threading; threading.Thread(target=time.sleep, args=[999]).start()  # here"
    policy_file(tmp_path, code, "import")
    status, error = ending(run(tmp_path, "--policy", "mine.py:Other"))
    assert status == 2 and "no Policy subclass Other" in error


def test_a_variable_gives_a_policy_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.05)
    policy_file(tmp_path, "time.sleep(0.5)  # here", "import")
    with pytest.raises(PolicyError, match=watchdog.PATIENCE_VARIABLE):
        load_policy(f"{tmp_path}/mine.py:Mine")
    monkeypatch.setenv(watchdog.PATIENCE_VARIABLE, "60")
    assert load_policy(f"{tmp_path}/mine.py:Mine").max_batch == 8
    monkeypatch.setenv(watchdog.PATIENCE_VARIABLE, "soon")
    with pytest.raises(harness.HarnessError, match="Give a number of seconds"):
        load_policy("single")


def test_a_slow_library_may_take_longer_to_import_than_a_policy_to_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.25)
    for number in range(12):
        (tmp_path / f"slow_part_{number}.py").write_text("import time; time.sleep(0.05)")
    imports = "".join(f"import slow_part_{number}\n" for number in range(12))
    (tmp_path / "mine.py").write_text(f"{imports}import harness\nclass Mine(harness.Policy): ...")
    assert harness.embed(["a"], policy=f"{tmp_path}/mine.py:Mine").shape == (1, 384)


def test_in_python_a_policy_cannot_catch_its_timeout_as_an_exception(monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_S", 0.05)

    class Stubborn(harness.Policy):
        def lane(self, request):
            while True:
                try:  # noqa: SIM105
                    time.sleep(9)
                except Exception:
                    pass

    with pytest.raises(PolicyError, match=r"Stubborn: no answer .*test_supervision.py, line"):
        harness.embed(["a"], policy=Stubborn())


def test_only_a_users_policy_costs_a_second_process(tmp_path):
    assert not names_users_policy(["serve", "--policy", "packed:max_batch=4@workers=2"])
    assert not names_users_policy(["serve", "--from", str(tmp_path)])
    assert names_users_policy(["run", "--policy", "single", "--policy=mine.py:Mine:step=3"])
    assert names_users_policy(["tune", "--policy", "my.module:Mine"])


def test_a_stopped_trial_is_given_up(tmp_path):
    process = run(tmp_path, "--policy", "single", "--no-interleave", last_ms=60_000, silence_s=3)
    descendant(process, "workers.process").parent().suspend()
    status, error = ending(process)
    assert status == 3 and "a trial of single gave no sign of life" in error


def under_way(folder, code="pass"):
    policy_file(folder, f"{code}\nopen('began', 'w')  # here", "__post_init__")
    process = run(folder, "--policy", "mine.py:Mine", "--no-interleave", last_ms=600_000)
    until(lambda: (folder / "began").exists() or process.poll() is not None)
    return process


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


@pytest.mark.parametrize(
    ("number", "whole_group", "status"),
    [(signal.SIGINT, True, 130), (signal.SIGTERM, False, -15), (signal.SIGKILL, False, -9)],
)
def test_signals_reach_a_supervised_command(tmp_path, number, whole_group, status):
    process = under_way(tmp_path)
    (os.killpg if whole_group else os.kill)(process.pid, number)
    assert ending(process)[0] == status


def test_ctrl_c_is_heard_once_however_late_the_supervisor_passes_it_on(tmp_path):
    process = under_way(
        tmp_path, "__import__('signal').signal(2, lambda *_: os.write(2, b'heard'))"
    )
    os.kill(process.pid, signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGCONT)
    time.sleep(0.5)
    process.terminate()
    assert ending(process)[1].count("heard") == 1


def test_ctrl_z_stops_the_command_too_and_it_can_then_be_resumed_or_killed(tmp_path):
    process = under_way(tmp_path)
    (command,) = psutil.Process(process.pid).children()
    both = [psutil.Process(process.pid), command]
    for number in (signal.SIGTSTP, signal.SIGCONT, signal.SIGTSTP):
        os.killpg(process.pid, number)
        stopped = number == signal.SIGTSTP
        until(lambda: all((p.status() == psutil.STATUS_STOPPED) == stopped for p in both))  # noqa: B023
    os.killpg(process.pid, signal.SIGKILL)
    assert ending(process)[0] == -9


@pytest.mark.parametrize("module", ["harness.cli.supervisor", "click", "numpy._core.multiarray"])
def test_ctrl_c_in_the_middle_of_an_import_is_quiet(tmp_path, module):
    code = (
        "import signal, sys; from harness.__main__ import main\n"
        "def hook(event, args):\n"
        f"    if event == 'import' and args[0] == {module!r}: signal.raise_signal(2)\n"
        "sys.addaudithook(hook); main()"
    )
    words = [sys.executable, "-c", code, "reproduce"]
    ran = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (ran.returncode, ran.stderr) == (130, "")
