"""The recipes for clients in docs/serving.md, run as they stand.

They have passed with openai 3.76.1, langchain-openai 1.8.11, huggingface_hub 2.8.0 and
llama-index-embeddings-text-embeddings-inference 0.6.0. The large ones have their own environment:

    python -m venv ../clients
    ../clients/bin/pip install langchain-openai llama-index-embeddings-text-embeddings-inference
    CLIENTS_PYTHON=../clients/bin/python pytest -m slow tests/serving/test_recipes.py
"""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from harness.measuring.trials.reference import Reference
from harness.model.engines.registry import open_engine
from harness.model.model import Model, load_manifest
from harness.model.tokenizer import Tokenizer
from tests.conftest import ROOT
from tests.serving.test_serve import serving

PAGE = (ROOT / "docs/serving.md").read_text()
RECIPES = dict(re.findall(r"```python\n# with_(\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
SHOW = "\nprint([[float(x) for x in vector] for vector in vectors])"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve"), key=None) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def expected():
    manifest = load_manifest("minilm")
    reference, texts = (
        Reference(open_engine(Model(manifest), 1)),
        ["Where is the pump?", "In the hall."],
    )
    return [reference.vector(each.ids.tobytes()) for each in Tokenizer(manifest).encode(texts)]


def check(python, client, origin, expected):
    code = RECIPES[client].replace("http://127.0.0.1:8000", origin) + SHOW
    environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    done = subprocess.run(
        [python, "-c", code], env=environment | QUIET, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    vectors = np.array(json.loads(done.stdout))
    assert vectors.shape == (2, 384) and np.abs(vectors - expected).max() < 1e-5


@pytest.mark.parametrize("client", ["openai", "huggingface_hub"])
def test_a_light_client_gets_right_vectors(client, origin, expected):
    check(sys.executable, client, origin, expected)


@pytest.mark.slow
@pytest.mark.skipif("CLIENTS_PYTHON" not in os.environ, reason="needs CLIENTS_PYTHON")
@pytest.mark.parametrize("client", ["langchain", "llama_index"])
def test_a_heavy_client_gets_right_vectors(client, origin, expected):
    check(os.environ["CLIENTS_PYTHON"], client, origin, expected)
