"""Ray needs its own environment, a cached model, and Linux's network namespaces.

It has passed with Ray 2.61.0.

python -m venv ../ray-venv && ../ray-venv/bin/pip install -e . 'ray[serve]'
batch-budget verify    # fetches the model while there is a network
RAY_PYTHON=../ray-venv/bin/python unshare --map-root-user --net \\
    sh -c 'ip link set lo up && pytest -m slow tests/serving/test_ray.py'
"""

import json
import os
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url():
    if "RAY_PYTHON" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs RAY_PYTHON, and a network namespace with only loopback")
    command = [os.environ["RAY_PYTHON"], ROOT / "examples" / "ray_serve.py", "--replicas", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ray:
        try:
            yield next(line for line in ray.stdout if line.startswith("Serving at")).split()[-1]
        finally:
            ray.terminate()
            ray.communicate(timeout=90)
    assert ray.returncode == 0


def test_both_replicas_answer(url):
    def replica(number):
        body = json.dumps({"input": f"text {number}"}).encode()
        with urllib.request.urlopen(url, body, timeout=60) as reply:
            return reply.headers["Replica"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(replica, range(64)))) == 2


def test_run_measures_the_replicas_and_finds_every_vector_right(url, cli):
    ran = cli("run", "--url", url, "--trace", "article", "--repeats", 2, "--json")
    assert ran.status == 0, ran.err
    runs = ran.json["policies"][0]["runs"]
    assert [run["outcomes"]["completed"] for run in runs] == [64, 64]
    assert all(run["equality"]["passed"] and run["equality"]["compared"] == 64 for run in runs)


def test_verify_passes_the_replicas(url, cli):
    ran = cli("verify", "--url", url)
    assert ran.status == 0, ran.out + ran.err
