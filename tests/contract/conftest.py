import json

import pytest

from tests.contract.command import SAMPLES, run_command


@pytest.fixture
def cli(tmp_path):
    """Run the command in an empty folder, as a user would."""
    return lambda *args: run_command(*args, cwd=tmp_path)


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """A real run of three requests, on the real model."""
    folder = tmp_path_factory.mktemp("measured")
    (folder / "t.csv").write_text("arrival_ms,tokens\n0,8\n1,12\n2,40\n")
    words = "run --trace t.csv --policy longest --repeats 1 --threads 1 --json"
    return run_command(*words.split(), cwd=folder)


@pytest.fixture(scope="session")
def cost_model(measured, tmp_path_factory):
    """The sample cost model, relabelled for this machine as a run's provenance describes it."""
    here = measured.json["provenance"]
    model = json.loads((SAMPLES / "cost-model-1.json").read_text())
    model["key"] |= {"cpu": here["cpu"], "onnxruntime": here["versions"]["onnxruntime"]}
    path = tmp_path_factory.mktemp("cost") / "cost-model.json"
    path.write_text(json.dumps(model))
    return path
