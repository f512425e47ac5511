"""A script that shows a fault with Python's standard library alone."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pprint import pformat
from typing import Any

from harness.system.places import KEY_VARIABLE
from harness.tools.blackbox.record import Call
from harness.tools.blackbox.texts import is_regular

_FUNCTION = '''\
def connect():
    """{how}"""
    source, _, name = {address}.rpartition(":")
    sys.path.append(os.getcwd())
    if source.endswith(".py"):
        path = Path(source).resolve()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        sys.path[:] = [str(root), *sys.path, str(path.parent)]
        source = ".".join(path.relative_to(root).with_suffix("").parts)
    sys.modules.pop(source, None)
    return wrap(functools.reduce(getattr, name.split("."), import_module(source)))

'''
_AWAITED = """
def wrap(function):
    async def embed(texts):
        result = function(texts)
        return await (asyncio.wrap_future(result) if isinstance(result, Future) else result)

    return embed
"""
_PLAIN = """
def wrap(function):
    sys.setswitchinterval(1e-5)  # So that a missing lock shows.
    threads = ThreadPoolExecutor(512)
    return lambda texts: asyncio.wrap_future(threads.submit(function, texts))
"""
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

    return embed
'''
_IMPORTS = {
    "functools.": "import functools",
    "io.": "import io",
    "json.": "import json",
    "random.": "import random",
    "Path(": "from pathlib import Path",
    "array(": "from array import array",
    "b64decode": "from base64 import b64decode",
    "Future)": "from concurrent.futures import Future",
    "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    "HTTPResponse": "from http.client import HTTPResponse",
    "import_module": "from importlib import import_module",
    "SimpleNamespace": "from types import SimpleNamespace",
    "urlsplit": "from urllib.parse import urlsplit",
}
_SCRIPT = '''\
"""Shows the fault `{problem}`. It exits with status 1 if it sees it, and with 0 if not."""

{imports}

# Each step's calls run at once: (texts, starts after seconds, leaves after seconds, may fail).
STEPS = [
{steps}
]
PATIENCE_S = {patience_s:.2g}
{constants}

{client}

def fail(message):
    print("FAULT:", ascii(message)[1:-1][:400], flush=True)
    os._exit(1)


def copy(rows):
    return [[float(x) for x in row] for row in rows]


def same(a, b):
    return len(a) == len(b) and all(abs(x - y) <= {tolerance:.2g} for x, y in zip(a, b))


async def call(embed, texts, after_s=0, leaves_s=None, may_fail=False):
    await asyncio.sleep(after_s)
    watchdog = threading.Timer(PATIENCE_S, fail, [f"no answer in {{PATIENCE_S}} s to {{texts}}"])
    watchdog.start()
    task = asyncio.ensure_future(embed(list(texts)))
    await asyncio.wait([task], timeout=leaves_s)
    watchdog.cancel()
    try:
        return None if task.cancel() else (texts, task.result(), copy(task.result()))
    except (Exception, asyncio.CancelledError) as error:
        return None if may_fail else fail(f"{{texts}} got {{error!r}}")


async def main(embed, reference):
{before}    until, kept = time.monotonic() + 30, []
    for _ in range(500):
{renew}        answers = []
        for step in {played}:
            answers += filter(None, await asyncio.gather(*(call(embed, *each) for each in step)))
        kept = kept or answers
        for texts, returned, rows in kept + answers:
            if len(rows) != len(texts):
                fail(f"{{len(rows)}} vectors for {{texts}}")
            if repr(copy(returned)) != repr(rows):
                fail(f"the vectors of {{texts}} changed after they were returned")
        got = [pair for texts, _, rows in answers for pair in zip(texts, rows)]
{check}        if time.monotonic() > until:
            break
    print("The fault did not show.", flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    embed = connect()
    loop.run_until_complete(main(embed, {reference}))
'''
_RENEW = """\
        new = " ".join(random.choices(WORDS, k=4)) + " "  # So that no cache has seen them.
        steps = [[([new + t if t.strip() else t for t in c[0]], *c[1:]) for c in s] for s in STEPS]
"""
_WARM_UP = """\
    await asyncio.wait([asyncio.ensure_future(embed(["warm up"]))], timeout=60)
"""
_ASK_ALONE = """\
    alone = {}
    for text in reversed([text for step in STEPS for each in step for text in each[0]]):
        if text not in alone and (answer := await call(reference, [text], may_fail=True)):
            alone[text] = (answer[2] or [[]])[0]
"""
_COMPARE = """\
        for text, vector in got:
            if text in alone and not (same(vector, alone[text]) and any(vector)):
                owners = [other for other in alone if other != text and same(vector, alone[other])]
                whose = f"the vector of {owners[0]!r}" if owners else f"{vector[:3]}..."
                fail(f"{text!r} got {whose}, and should get {alone[text][:3]}...")
"""
_DISTINCT = """\
        for text, vector in got:
            for other, theirs in got:
                if text != other and all(abs(x - y) <= 1e-5 for x, y in zip(vector, theirs)):
                    fail(f"two texts of {len(text)} and {len(other)} characters got one vector")
"""
_EXPECT = """\
        for text, vector in got:
            if text == TEXT and not (len(vector) == SIZE and same(vector[PART], EXPECTED)):
                fail(f"{text!r} got {vector[PART]} among {len(vector)} numbers, not {EXPECTED}")
"""
_REFUSE = """\
        if TEXT in dict(got):
            fail("a text that is too long for the model got a vector")
"""


@dataclass(frozen=True)
class Expected:
    """Where the target agrees with itself, and not with the reference."""

    text: str
    size: int = 0
    start: int = 0
    values: Sequence[float] = ()
    """None at all where the text is to be refused."""


@dataclass(frozen=True)
class ScriptSetup:
    problem: str
    calls: Sequence[Call]
    may_fail: Sequence[bool]
    patience_s: float
    tolerance: float
    check: Expected | str
    """`alone`, `distinct`, or `answered` for no more than that each call is."""
    words: Sequence[str] = ()
    """Those from which each round makes its texts new, if it must."""
    suffix: str = ""
    second_copy: bool = False


def write_script(recipe: ScriptSetup, client: str) -> str:
    steps: dict[int, list[str]] = {}
    for call, may_fail in zip(recipe.calls, recipe.may_fail, strict=True):
        leaves_s = None if call.leaves_ms is None else round(call.leaves_ms / 1000, 4)
        line = f"({_list(call.texts)}, {call.after_ms / 1000:g}, {leaves_s}, {may_fail}),"
        steps.setdefault(call.step, []).append(f"        {line}\n")
    constants = [f"WORDS = {' '.join(recipe.words)!r}.split()"] * bool(recipe.words)
    before, check = _WARM_UP * (len(recipe.calls) > 1), ""
    if isinstance(expected := recipe.check, Expected):
        constants.append(f"TEXT = {_literal(expected.text)}")
        if expected.values:
            part = f"slice({expected.start}, {expected.start + len(expected.values)})"
            constants.append(f"SIZE, PART = {expected.size}, {part}")
            constants.append(f"EXPECTED = [{', '.join(f'{v:.8g}' for v in expected.values)}]")
        check = _EXPECT if expected.values else _REFUSE
    elif recipe.check == "alone":
        ask = _ASK_ALONE.replace("[text]", f"[text + {recipe.suffix!r}]", bool(recipe.suffix))
        if recipe.words:
            check = re.sub("^(?=.)", "    ", ask.replace("STEPS", "steps"), flags=re.MULTILINE)
        before, check = before + ask * (not recipe.words), check + _COMPARE
    elif recipe.check == "distinct":
        check = _DISTINCT
    source = _SCRIPT.format(
        problem=recipe.problem,
        imports="IMPORTS",
        steps="\n".join(f"    [\n{''.join(lines)}    ]," for lines in steps.values()),
        patience_s=recipe.patience_s,
        constants="".join(f"{line}\n" for line in constants),
        client=client,
        tolerance=recipe.tolerance,
        before=before,
        renew=_RENEW * bool(recipe.words),
        played="steps" if recipe.words else "STEPS",
        check=check,
        reference="connect()" if recipe.second_copy else "embed",
    )
    imports = [f"import {name}" for name in ("asyncio", "os", "sys", "threading", "time")]
    imports += [line for use, line in _IMPORTS.items() if re.search(rf"\b{re.escape(use)}", source)]
    imports.sort(key=lambda line: (line.startswith("from"), line))
    return source.replace("IMPORTS", "\n".join(imports), 1)


def function_client(address: str | None, awaited: bool) -> str:
    given = "sys.argv[1]"
    if address is None:
        how = "The function had no name in a file. Give it one, and run this with FILE.py:NAME."
        argument = f'({given} if sys.argv[1:] else sys.exit("Give the function as FILE.py:NAME."))'
    else:
        how = "Run this with FILE.py:NAME to try another function."
        argument = f"({given} if sys.argv[1:] else {address!r})"
    return _FUNCTION.format(how=how, address=argument) + (_AWAITED if awaited else _PLAIN)


def url_client(url: str, request: Any, marks: dict[str, str], rows: str) -> str:
    """`marks` has the Python for each placeholder, and `rows` the Python that reads `reply`."""
    body = pformat(request, width=10**6, sort_dicts=False)
    for mark, python in marks.items():
        body = body.replace(repr(mark), python)
    return _URL.format(url=url, variable=KEY_VARIABLE, body=body, rows=rows)


def _list(texts: Sequence[str]) -> str:
    if len(texts) > 6 and is_regular(texts):
        if texts[0] == texts[3]:
            return f"({_list(texts[:3])} * {-(-len(texts) // 3)})[:{len(texts)}]"
        stem = texts[0].removesuffix(" 0")
        return f'[f"{stem} {{n}}" for n in range({len(texts)})]'
    literals = list(map(_literal, texts))
    gap = " " if sum(map(len, literals)) < 70 else "\n          "
    return f"[{f',{gap}'.join(literals)}]"


def _literal(text: str) -> str:
    """A long text repeats a phrase, and is written so."""
    found = re.search(r"((?: [a-z]+){5})\1{3,}", text)
    if found is None:
        return json.dumps(text) if text.isascii() else ascii(text)
    repeated = f"{_literal(found[1])} * {len(found[0]) // len(found[1])}"
    before, after = text[: found.start()], text[found.end() :]
    return " + ".join([_literal(before), repeated, *[_literal(after)] * bool(after)])
