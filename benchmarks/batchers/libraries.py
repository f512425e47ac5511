"""`verify` on real libraries' batchers, with each finding confirmed by its reproducer.

    python -m benchmarks.batchers.libraries FOLDER [NAME ...] [--out FILE]

It installs each library in an environment of its own under FOLDER. Then it moves to a network
namespace that has only loopback, which takes `unshare` and `ip`. Each library serves twice: with an
overlong text refused inside the batch, and with it refused in front of the batcher.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.batchers import figures, script_fails, store

SERVICES = Path(__file__).with_name("services")
PACKAGES = {
    "litserve-old": "litserve==0.2.3",  # The release against which its issue 340 was filed.
    "litserve": "litserve==0.2.19",
    "mosec": "mosec==0.9.8",
    "bentoml": "bentoml==1.4.40",
    "batched": "batched==0.1.5",
}
_ONE_TEXT = '{"text": "$text"}', "vector"
APIS = {
    "litserve": ("/predict", *_ONE_TEXT),
    "mosec": ("/inference", *_ONE_TEXT),
    "bentoml": ("/embed", '{"texts": "$texts"}', "."),
}
QUIET = {"DO_NOT_TRACK": "1", "BENTOML_DO_NOT_TRACK": "True", "PYTHONDONTWRITEBYTECODE": "1"}


def install(place, package):
    if not place.exists():
        subprocess.run([sys.executable, "-m", "venv", place], check=True)
    subprocess.run([place / "bin/pip", "install", "-q", package, "numpy"], check=True)


@contextmanager
def served(place, library, where):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    route, request, _ = APIS[library]
    url = f"http://127.0.0.1:{port}{route}"
    body = request.replace('"$texts"', '["up"]').encode()
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        server = subprocess.Popen(
            [place / "bin/python", SERVICES / f"with_{library}.py", str(port), where],
            cwd=scratch,
            env=os.environ | {"BENTOML_HOME": scratch},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 180
            while not _answers(url, body):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{library} did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _answers(url, body):
    call = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call, timeout=20),
    ):
        return True
    return False


def verify(out, *flags):
    started = time.monotonic()
    words = [sys.executable, "-m", "harness", "verify", *flags, "--json", "--out", out]
    done = subprocess.run(words, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    row = {"failed": bool(done.returncode), **figures(result, time.monotonic() - started)}
    return result, row | {"found": result.get("reproducer", {}).get("sentence")}


def examine(folder, name, variant):
    library = name.removesuffix("-old")
    with tempfile.TemporaryDirectory() as out:
        if library in APIS:
            _, request, response = APIS[library]
            with served(folder / name, library, variant) as url:
                result, row = verify(
                    out, "--url", url, "--request", request, "--response", response
                )
            if row["failed"]:  # On a new server, which has seen no other call.
                with served(folder / name, library, variant) as url:
                    row["script_fails"] = script_fails(result, url)
        else:
            result, row = verify(out, "--function", f"{SERVICES}/with_{library}.py:{variant}")
            if row["failed"]:
                row["script_fails"] = script_fails(result)
    row = {"library": PACKAGES[name], "variant": variant, **row}
    print(row, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(PACKAGES))
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    folder = given.folder.resolve()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        for name in given.names:
            install(folder / name, PACKAGES[name])
        apart = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"'
        os.execvp("unshare", [*apart, "sh", sys.executable, "-m", __spec__.name, *sys.argv[1:]])
    os.environ.update(QUIET)
    os.environ["BATCHED_PACKAGES"] = str(next(folder.glob("batched/lib/*/site-packages"), ""))
    functions = [
        f"{how}_in_{where}" for how in ("threads", "asyncio") for where in ("batch", "front")
    ]
    jobs = [
        (name, variant)
        for name in given.names
        for variant in (functions if name == "batched" else ("in-batch", "in-front"))
    ]
    with ThreadPoolExecutor(3) as threads:
        rows = list(threads.map(lambda job: examine(folder, *job), jobs))
    if given.out:
        store(given.out, "libraries", rows)


if __name__ == "__main__":
    main()
