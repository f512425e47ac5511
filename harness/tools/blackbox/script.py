"""Writes a script that shows a fault with Python's standard library alone, and runs it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from harness.tools.blackbox import record as problems
from harness.tools.blackbox.cases import TAG_WORDS, is_ordinary
from harness.tools.blackbox.checking import CaseRunner, PlayedCase
from harness.tools.blackbox.judge import TOLERANCE
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.target import OVERWRITTEN

TRYING_S = 10
_ROUNDING = 0.01
"""Of the largest component: what a script lets pass, if the fault is plainly more."""
_MODULES = """array asyncio base64 concurrent.futures contextlib functools http.client importlib io
itertools json multiprocessing os pathlib random sys threading time types urllib.parse"""
_SCRIPT = '''\
"""Shows the fault `{problem}`. It exits with status 1 if it sees it, and with 0 if not."""

IMPORTS

# A step's calls run at once, when those of the step before have ended.
STEPS = [
{steps}
]
# The steps are played again and again, with other words for TAG, which no cache has met.
TAG, WORDS = {tag!r}, {words!r}.split()
TRYING_S, PATIENCE_S, TOLERANCE = {trying_s}, {patience_s:.0f}, {tolerance:.2g}


{client}

def fail(message):
    print("FAULT:", ascii(message)[1:-1][:400], flush=True)
    os._exit(1)


def copy(rows):
    return [[float(x) for x in row] for row in rows]


def same(a, b):
    return len(a) == len(b) and all(abs(x - y) <= TOLERANCE for x, y in zip(a, b))


async def call(tag, texts, function=0, after_s=0, leaves_s=None, errors="pass", overwrites=False):
    texts = [text.replace(TAG, tag) for text in texts]
    await asyncio.sleep(after_s)
    watchdog = threading.Timer(PATIENCE_S, fail, [f"no answer in {{PATIENCE_S}} s to {{texts}}"])
    watchdog.start()
    try:
        while True:
            task = asyncio.ensure_future(FUNCTIONS[function](list(texts)))
            # The time of leaving varies, since the batcher may be faster or slower today.
            off_s = random.choice([0, random.uniform(-(leaves_s or 0), 0), random.random() / 50])
            await asyncio.wait([task], timeout=None if leaves_s is None else leaves_s + off_s)
            if task.cancel():
                return None
            try:
                rows = copy(returned := task.result())
                break
            except (Exception, asyncio.CancelledError) as error:
                if errors != "retry":
                    return None if errors == "pass" else fail(f"{{error!r}} for {{texts}}")
                await asyncio.sleep(0.1)
    finally:
        watchdog.cancel()
    if len(rows) != len(texts):
        fail(f"{{len(rows)}} vectors for {{texts}}")
    for row in returned if overwrites else ():
        with contextlib.suppress(Exception):  # It may be read-only.
            row[0] = {overwritten}
    return function, texts, rows if overwrites else returned, rows


async def alone(function, text):
    with contextlib.suppress(Exception):
        return copy(await asyncio.wait_for(FUNCTIONS[function]([text + {suffix!r}]), 180))[0]


async def main():
{warm_up}    until, tag, kept = time.monotonic() + TRYING_S, {first_tag}, []
    while time.monotonic() < until:
        answers = []
        for step in STEPS:
            answers += filter(None, await asyncio.gather(*(call(tag, **each) for each in step)))
        kept = kept or answers
        for _, texts, returned, rows in kept + answers:
            if repr(copy(returned)) != repr(rows):
                fail(f"the vectors of {{texts}} changed after they were returned")
        got = [((n, text), row) for n, texts, _, rows in answers for text, row in zip(texts, rows)]
{check}        tag = {next_tag}
    print("The fault did not show.", flush=True)
    os._exit({passed})


if __name__ == "__main__":
{fork}    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    FUNCTIONS = connect()
    loop.run_until_complete(main())
'''
_NEW_TAG = '" ".join(random.choices(WORDS, k=3))'
_WARM_UP = """\
    await asyncio.wait([asyncio.ensure_future(FUNCTIONS[0](["warm up"]))], timeout=180)
"""
_FORK_A_COPY = """\
    ours, theirs = multiprocessing.Pipe()
    if not os.fork():  # A second copy gives each text's vector alone, and has a cache of its own.
        ours.close()
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        FUNCTIONS = connect()
        with contextlib.suppress(EOFError, OSError):
            while True:
                theirs.send(loop.run_until_complete(alone(*theirs.recv())))
        os._exit(0)

    async def alone(*key):
        ours.send(key)
        return await asyncio.to_thread(ours.recv)

"""
_FORK_A_WATCHER = """\
    if os.fork():
        status = os.waitstatus_to_exitcode(os.wait()[1])
        os._exit(0) if status == 77 else fail(f"the process ended with status {status}")
"""
_COMPARE = """\
        wanted = {key: await alone(*key) for key in dict(got[:-600:-1])}
        for key, vector in got:
            if (want := wanted.get(key)) and not (same(vector, want) and any(vector)):
                owners = [k[1] for k, v in wanted.items() if v and k != key and same(vector, v)]
                whose = f"the vector of {owners[0]!r}" if owners else f"{vector[:3]}..."
                fail(f"{key[1]!r} got {whose}, and alone it gets {want[:3]}...")
"""
_DISTINCT = """\
        for (one, vector), (other, theirs) in itertools.combinations(got, 2):
            if one != other and same(vector, theirs):
                fail(f"two texts got one vector: {one[1][-80:]!r} and {other[1][-80:]!r}")
"""
_EXPECT = """\
        for (_, text), vector in got:
            part = vector[{start} : {start} + 4]
            if text == {text} and not (len(vector) == {size} and same(part, {values})):
                fail(f"{{text!r}} got {{part}} among {{len(vector)}} numbers, not {values}")
"""
_REFUSE = """\
        if any(text == {text} for (_, text), _ in got):
            fail("a text that is too long for the model got a vector")
"""


def write_script(played: PlayedCase, runner: CaseRunner) -> str:
    case, breach, target = played.case, played.breaches[0], runner.target
    reply, check = played.replies[breach.call], _check(played, runner)
    vectors = [row for row in reply.rows if not isinstance(row, str)]
    largest = max((float(np.nan_to_num(np.abs(v)).max(initial=0)) for v in vectors), default=0)
    slack = min((breach.difference or largest) / 4, _ROUNDING * largest)
    stopped, died = breach.problem == problems.STOPPED, breach.problem == problems.DIED

    def on_error(number: int) -> str | None:
        """The victim must not fail. If it did fail, no other good call may."""
        if number == breach.call and reply.ending != "lost":
            return "retry" if stopped else "fail"
        good = played.replies[number].ending in ("answered", "failed")
        owed = reply.is_error and good and not stopped and number not in played.refused
        return "fail" if owed else None

    steps = (
        "".join(_call(call, on_error(number)) for number, call in step)
        for _, step in groupby(enumerate(case.calls), lambda each: each[1].step)
    )
    next_tag = _NEW_TAG if check in ("", _COMPARE, _DISTINCT) else "TAG"  # Or it names one text.
    copied = _FORK_A_COPY if check == _COMPARE and runner.has_a_copy else ""
    patience_s = replace(target.timeouts, has_hung=True).patience_s(case.calls, cold=case.cold)
    source = _SCRIPT.format(
        problem=breach.problem,
        steps="\n".join(f"    [\n{step}    ]," for step in steps),
        tag=case.tag,
        words=" ".join(TAG_WORDS[:14]),
        trying_s=TRYING_S,
        patience_s=3 + 2 * patience_s,
        tolerance=TOLERANCE if check == _DISTINCT else max(runner.judge.tolerance, slack),
        client=target.client(),
        overwritten=OVERWRITTEN,
        suffix=runner.alone.suffix if all(map(is_ordinary, case.texts)) else "",
        check=check,
        warm_up="" if case.cold else _WARM_UP,
        first_tag=next_tag if target.traits.is_url else "TAG",
        next_tag=next_tag,
        passed=77 if died else 0,
        fork=_FORK_A_WATCHER if died else copied,
    )
    imports = [f"import {name}" for name in _MODULES.split() if re.search(rf"\b{name}\.", source)]
    return source.replace("IMPORTS", "\n".join(imports), 1)


def _check(played: PlayedCase, runner: CaseRunner) -> str:
    """Choose the code that judges the vectors. With none, each call must only be answered."""
    breach, judge = played.breaches[0], runner.judge
    rows = played.replies[breach.call].rows
    if not rows or isinstance(got := rows[breach.text], str) or breach.problem == problems.CHANGED:
        return ""
    if breach.owner is not None and breach.difference is None:
        return _DISTINCT
    text = played.case.calls[breach.call].texts[breach.text]
    if judge.reference is judge.alone or breach.problem == problems.SHARED:
        if breach.problem == "wrong_size" and len(played.case.texts) == 1:
            return _EXPECT.format(text=_literal(text), size=judge.size, start=0, values=[0.0])
        return _COMPARE
    if (want := judge.reference.vector(text)) is None:
        return _REFUSE.format(text=_literal(text))
    start = int(np.nan_to_num(np.abs(got - want)).argmax()) if got.shape == want.shape else 0
    values = [float(f"{value:.8g}") for value in want[start : start + 4]]
    return _EXPECT.format(text=_literal(text), size=want.size, start=start, values=values)


def script_fails(script: str, patience_s: float, tick: Callable[[], None]) -> bool:
    """Run a script as its user would, and say whether it shows its fault."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "said").open("w+b") as said:
        (path := Path(folder) / "reproducer.py").write_text(script, "utf-8")
        until_s = time.monotonic() + TRYING_S + patience_s
        process = subprocess.Popen(
            [sys.executable, "-B", path],
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            while process.poll() is None and time.monotonic() < until_s:
                time.sleep(0.05)
                tick()
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        said.seek(0)
        return process.wait() == 1 and b"FAULT:" in said.read()


def _call(call: Call, errors: str | None) -> str:
    given = {
        "texts": _list(call.texts),
        "function": call.function or None,
        "after_s": round(call.after_ms / 1000, 4) or None,
        "leaves_s": call.leaves_ms and round(call.leaves_ms / 1000, 4),
        "errors": errors and repr(errors),
        "overwrites": call.overwrites or None,
    }
    return f"        dict({', '.join(f'{k}={v}' for k, v in given.items() if v is not None)}),\n"


def _list(texts: Sequence[str]) -> str:
    stem, _, first = (texts[0] if texts else "").rpartition(" ")
    if len(texts) > 4 and first.isascii() and first.isdecimal():
        numbers = range(int(first), int(first) + len(texts))
        if list(texts) == [f"{stem} {n}" for n in numbers]:
            return f"[{f'{stem} '!a} + str(n) for n in {numbers}]"
    literals = list(map(_literal, texts))
    gap = " " if sum(map(len, literals)) < 70 else "\n" + " " * 20
    return f"[{f',{gap}'.join(literals)}]"


def _literal(text: str) -> str:
    """Write a text as Python. A long one repeats a phrase, and is written so."""
    found = re.search(r"((?: [a-z]+){5}|x{10})\1{3,}", text)
    if found is None:
        return ascii(text)
    repeated = f"{found[1]!a} * {len(found[0]) // len(found[1])}"
    before, after = text[: found.start()], text[found.end() :]
    return " + ".join([ascii(before), repeated, *([_literal(after)] if after else [])])
