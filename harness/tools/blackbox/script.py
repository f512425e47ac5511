"""Writes a script that shows a fault with Python's standard library alone, and runs it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from pprint import pformat
from typing import Any

from harness.system.places import KEY_VARIABLE
from harness.tools.blackbox.cases import TAG_WORDS, Case
from harness.tools.blackbox.record import DIED, STOPPED, Call
from harness.tools.blackbox.target import OVERWRITTEN, Target

NO_ADDRESS = "The function had no name in a file. Give it one, and run this with FILE.py:NAME."
TRYING_S = 10
_FUNCTION = '''\
def load(address):
    source, _, name = address.rpartition(":")
    sys.path.append(os.getcwd())
    if source.endswith(".py"):
        path = Path(source).resolve()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        sys.path[:] = [str(root), *sys.path, str(path.parent)]
        source = ".".join(path.relative_to(root).with_suffix("").parts)
    return functools.reduce(getattr, name.split("."), import_module(source))


def connect():
    """{how}"""
    sys.setswitchinterval(1e-5)  # So that a missing lock shows.
    threads = ThreadPoolExecutor(512)

    async def embed(function, kind, texts):
        if kind == "async":
            result = function(texts)
        else:
            result = await asyncio.wrap_future(threads.submit(function, texts))
        if kind != "plain" and not hasattr(result, "__aiter__"):
            result = await (asyncio.wrap_future(result) if kind == "future" else result)
        if hasattr(result, "__aiter__"):
            return [row async for row in result]
        return result if hasattr(result, "__len__") else await asyncio.to_thread(list, result)

    addresses = sys.argv[1:] or {addresses}
    return [functools.partial(embed, load(a), kind) for a, kind in zip(addresses, {kinds})]
'''
_URL = '''\
def connect():
    url = urlsplit(sys.argv[1] if sys.argv[1:] else {url!r})
    key, tls = os.environ.get({variable!r}), url.scheme == "https"

    async def embed(texts):
        """Cancelling it closes the connection."""
        body = json.dumps({body}).encode()
        head = f"POST {{url.path or '/'}}?{{url.query}}".rstrip("?") + " HTTP/1.1\\r\\n"
        head += f"Host: {{url.netloc}}\\r\\nConnection: close\\r\\n"
        head += f"Content-Length: {{len(body)}}\\r\\n"
        head += f"Authorization: Bearer {{key}}\\r\\n" if key else ""
        port = url.port or (443 if tls else 80)
        reader, writer = await asyncio.open_connection(url.hostname, port, ssl=tls)
        try:
            writer.write(head.encode() + b"Content-Type: application/json\\r\\n\\r\\n" + body)
            raw = io.BytesIO(await reader.read())
        finally:
            writer.close()
        response = HTTPResponse(SimpleNamespace(makefile=lambda mode: raw))
        response.begin()
        if response.status != 200:
            raise RuntimeError(f"status {{response.status}}")
        reply = json.loads(response.read())
        rows = {rows}
        return [array("f", b64decode(row)) if isinstance(row, str) else row for row in rows]

    return [embed]
'''
_MODULES = "asyncio contextlib functools io itertools json os random sys threading time"
_NAMES = """array.array base64.b64decode concurrent.futures.ThreadPoolExecutor pathlib.Path
http.client.HTTPResponse importlib.import_module multiprocessing.Pipe types.SimpleNamespace
urllib.parse.urlsplit"""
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

{helper}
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
_ALONE = """
async def alone(function, text):
    with contextlib.suppress(Exception):
        return copy(await asyncio.wait_for(FUNCTIONS[function]([text + {suffix!r}]), 180))[0]

"""
_FORK_A_COPY = """\
    ours, theirs = Pipe()
    if not os.fork():  # A second copy gives each text's vector alone, and has a cache of its own.
        ours.close()
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        FUNCTIONS = connect()
        with contextlib.suppress(EOFError, OSError):
            while True:
                theirs.send(loop.run_until_complete(alone(*theirs.recv())))
        os._exit(0)
"""
_FORK_A_WATCHER = """\
    if os.fork():
        status = os.waitstatus_to_exitcode(os.wait()[1])
        os._exit(0) if status == 77 else fail(f"the process ended with status {status}")
"""
_COMPARE = """\
        wanted = {{}}
        for key in dict.fromkeys(key for key, _ in got[:-600:-1]):
            {ask}
        for key, vector in got:
            if (want := wanted.get(key)) and not (same(vector, want) and any(vector)):
                owners = [k[1] for k, v in wanted.items() if v and k != key and same(vector, v)]
                whose = f"the vector of {{owners[0]!r}}" if owners else f"{{vector[:3]}}..."
                fail(f"{{key[1]!r}} got {{whose}}, and alone it gets {{want[:3]}}...")
"""
_ASK_THE_COPY = "ours.send(key)\n            wanted[key] = await asyncio.to_thread(ours.recv)"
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


@dataclass(frozen=True)
class VectorCheck:
    """The parts of a script that judge vectors. With none, it checks that calls are answered."""

    code: str = ""
    helper: str = ""
    fork: str = ""
    renews: bool = True
    """Each round has new texts."""


DISTINCT = VectorCheck(_DISTINCT)


def against_alone(suffix: str, *, in_a_copy: bool) -> VectorCheck:
    code = _COMPARE.format(ask=_ASK_THE_COPY if in_a_copy else "wanted[key] = await alone(*key)")
    return VectorCheck(code, _ALONE.format(suffix=suffix), _FORK_A_COPY if in_a_copy else "")


def against(text: str, size: int = 0, start: int = 0, values: Sequence[float] = ()) -> VectorCheck:
    """Expect these components of a text's vector. With none, expect it to be refused."""
    listed, code = f"[{', '.join(f'{v:.8g}' for v in values)}]", _EXPECT if values else _REFUSE
    code = code.format(text=_literal(text), size=size, start=start, values=listed)
    return VectorCheck(code, renews=False)


def write_script(
    problem: str,
    case: Case,
    owed: Sequence[int],
    check: VectorCheck,
    target: Target,
    **limits: float,
) -> str:
    """`owed` are the calls that must not fail. The limits are `patience_s` and `tolerance`."""
    next_tag, errors = (
        _NEW_TAG if check.renews else "TAG",
        "retry" if problem == STOPPED else "fail",
    )
    steps = (
        "".join(_call(call, errors if number in owed else None) for number, call in step)
        for _, step in groupby(enumerate(case.calls), lambda each: each[1].step)
    )
    source = _SCRIPT.format(
        **limits,
        problem=problem,
        steps="\n".join(f"    [\n{step}    ]," for step in steps),
        tag=case.tag,
        words=" ".join(TAG_WORDS[:14]),
        trying_s=TRYING_S,
        client=target.client(),
        overwritten=OVERWRITTEN,
        check=check.code,
        helper=check.helper,
        warm_up="" if case.cold else _WARM_UP,
        first_tag=next_tag if target.traits.is_url else "TAG",
        next_tag=next_tag,
        passed=77 if problem == DIED else 0,
        fork=_FORK_A_WATCHER if problem == DIED else check.fork,
    )
    imports = [f"import {name}" for name in _MODULES.split() if re.search(rf"\b{name}\.", source)]
    names = (name.rpartition(".") for name in sorted(_NAMES.split()))
    imports += [f"from {module} import {name}" for module, _, name in names if f"{name}(" in source]
    return source.replace("IMPORTS", "\n".join(imports), 1)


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


def function_client(addresses: Sequence[str | None], kinds: Mapping[int, str]) -> str:
    how, given = "Run this with FILE.py:NAME to try another function.", ascii(list(addresses))
    if None in addresses:
        how, given = NO_ADDRESS, 'sys.exit("Give the function as FILE.py:NAME.")'
    known = [kinds.get(number, "plain") for number in range(len(addresses))]
    return _FUNCTION.format(how=how, addresses=given, kinds=known)


def url_client(url: str, request: Any, marks: dict[str, str], rows: str) -> str:
    """`marks` has the Python for each placeholder, and `rows` the Python that reads `reply`."""
    body = pformat(request, width=10**6, sort_dicts=False)
    for mark, python in marks.items():
        body = body.replace(repr(mark), python)
    return _URL.format(url=url, variable=KEY_VARIABLE, body=body, rows=rows)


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
