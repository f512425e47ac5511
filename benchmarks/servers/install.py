"""Installs and starts other embedding servers, each with all-MiniLM-L6-v2 in float32 on one thread.

    python -m benchmarks.servers.install FOLDER [SERVER ...]

benchmarks/servers and the slow tests use it. llama.cpp and Ollama need `micromamba`.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.peers.install import fill_model_folder

_TORCH = "torch==2.13.0"
PIP = {
    "infinity": [_TORCH, "infinity-emb[server,torch,logging]==0.0.78"],
    "infinity-onnx": [_TORCH, "infinity-emb[server,optimum,logging]==0.0.78"],
    "gguf": ["gguf==0.19.0", "safetensors"],
}
CONDA = {"llama.cpp": ["llama.cpp=9222=cpu*"], "ollama": ["ollama=0.24.0=cpu*"]}
"""In one environment, Ollama would load llama.cpp's build of ggml, and crash."""
OTHERS = ("infinity", "infinity-onnx", "llama.cpp", "ollama")
ROUTES = {
    "serve": "/v1/embeddings",
    "infinity": "/embeddings",
    "infinity-onnx": "/embeddings",
    "llama.cpp": "/embeddings",
    "ollama": "/api/embed",
}
MODEL, MAX_LENGTH = "minilm", "256"
QUIET = {
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "OLLAMA_NO_CLOUD": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")},
}
_INFINITY_ON_ONE_THREAD = """
import onnxruntime as ort
start = ort.InferenceSession.__init__
def on_one_thread(self, model, sess_options=None, *args, **kwargs):
    options = sess_options or ort.SessionOptions()
    options.intra_op_num_threads = 1
    start(self, model, options, *args, **kwargs)
ort.InferenceSession.__init__ = on_one_thread
from infinity_emb.cli import cli
cli()
"""
"""Infinity has no flag for ONNX Runtime's threads, and that reads no environment variable."""


def install(folder, names=OTHERS):
    """Whatever `folder` does not hold yet."""
    needs_gguf = any(name in CONDA for name in names)
    for name in [*names, *["gguf"] * needs_gguf]:
        _install(folder / name, name)
    if not (folder / "model").exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fill_model_folder(Path(scratch) / "model")
            (Path(scratch) / "model").rename(folder / "model")
    if needs_gguf and not (folder / "minilm.gguf").exists():
        writer = [folder / "gguf/bin/python", Path(__file__).with_name("write_gguf.py")]
        subprocess.run([*writer, folder / "model", folder / "minilm.part"], check=True)
        (folder / "minilm.part").rename(folder / "minilm.gguf")


def _install(place, name):
    ready, wanted = place / "installed.txt", (PIP | CONDA)[name]
    if ready.is_file() and ready.read_text().split() == wanted:
        return
    print(f"Installing {name} in {place}.", file=sys.stderr)
    if name in PIP:
        steps = [[sys.executable, "-m", "venv", place]]
        steps += [[place / "bin/python", "-m", "pip", "install", "-q", each] for each in wanted]
    elif shutil.which("micromamba"):
        channel = "--override-channels", "-c", "conda-forge"
        steps = [["micromamba", "create", "-q", "-y", "-p", place, *channel, *wanted]]
    else:
        sys.exit(f"{name} comes from conda-forge. Install micromamba first.")
    for step in steps:
        subprocess.run(step, check=True, stdout=sys.stderr)
    ready.write_text("\n".join(wanted))


def isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextmanager
def running(name, folder, cpu=None, settings=None, flags=()):
    """Yields the server's root URL and its process, once it has given a vector."""
    if not isolated():
        sys.exit(f"This network namespace has more than loopback, so {name} is not started.")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        env = os.environ | QUIET | (settings or {})
        if name == "ollama":
            env |= {"HOME": scratch, "OLLAMA_MODELS": f"{scratch}/models"}
            env = {"OLLAMA_KEEP_ALIVE": "-1", **env, "OLLAMA_HOST": f"127.0.0.1:{port}"}
        place = scratch
        if name.startswith("infinity"):
            # Its ONNX engine finds a local model's file only if that is the current folder.
            place, env = folder / "model", env | {"INFINITY_HOME": scratch, "HF_HUB_CACHE": scratch}
        pin = [] if cpu is None else ["taskset", "--cpu-list", str(cpu)]
        words = [*pin, *_command(name, folder, port), *flags]
        process = subprocess.Popen(
            words, cwd=place, env=env, stdout=log, stderr=log, start_new_session=True
        )
        root = f"http://127.0.0.1:{port}"

        def wait_until(ready):
            deadline = time.monotonic() + 180
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{name} did not start:\n{Path(log.name).read_text()[-4000:]}")
                time.sleep(0.2)

        try:
            if name == "ollama":
                wait_until(lambda: _answers(root))
                _give_ollama_the_model(folder, Path(scratch), env)
            wait_until(lambda: _answers(root + ROUTES[name], {"model": MODEL, "input": ["Up?"]}))
            yield root, process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _command(name, folder, port):
    programs, address = folder / name / "bin", ["--host", "127.0.0.1", "--port", str(port)]
    infinity = [
        *("v2", "--model-id", ".", "--served-model-name", MODEL, *address),
        *("--device", "cpu", "--dtype", "float32", "--no-bettertransformer"),
        *("--no-model-warmup", "--log-level", "warning"),
    ]
    return {
        "serve": [sys.executable, "-m", "harness", "serve", "--threads", "1", *address],
        "infinity": [programs / "infinity_emb", *infinity, "--engine", "torch"],
        "infinity-onnx": [
            *(programs / "python", "-c", _INFINITY_ON_ONE_THREAD, *infinity),
            *("--engine", "optimum", "--pooling-method", "mean"),
        ],
        "llama.cpp": [
            *(programs / "llama-server", "-m", folder / "minilm.gguf", "--embeddings", *address),
            *("-t", "1", "-np", "4", "-c", "2048", "-b", MAX_LENGTH, "-ub", MAX_LENGTH),
            "--log-disable",
        ],
        "ollama": [programs / "ollama", "serve"],
    }[name]


def _give_ollama_the_model(folder, scratch, env):
    lines = [f"FROM {folder / 'minilm.gguf'}", "PARAMETER num_thread 1"]
    (scratch / "Modelfile").write_text("\n".join([*lines, f"PARAMETER num_ctx {MAX_LENGTH}"]))
    words = [folder / "ollama/bin/ollama", "create", MODEL]
    subprocess.run(words, cwd=scratch, env=env, check=True, capture_output=True)


def _answers(url, body=None):
    data = body and json.dumps(body).encode()
    call = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call, timeout=60):
            return True
    except OSError:
        return False


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(OTHERS):
        sys.exit(f"Give a folder, and then any of {', '.join(OTHERS)}.")
    install(Path(sys.argv[1]).resolve(), sys.argv[2:] or OTHERS)
