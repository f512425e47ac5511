"""A new engine is one class and one registration."""

import pickle

import numpy as np
import pytest

from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.workload import stage
from harness.model import download
from harness.model.cost import cost_key
from harness.model.engines.engine import Engine
from harness.model.engines.registry import ENGINES
from harness.model.packed import cache
from harness.scheduling.batch import Layout
from harness.scheduling.request import Arrival
from harness.scheduling.trial import Conditions
from harness.system.errors import InputError
from harness.system.messages import unheard
from harness.traces.trace import Trace
from tests.support import cost_model


class Sums(Engine):
    name = "sums"

    def run(self, inputs, layout):
        return np.array([[len(row), row.sum()] for row in inputs], np.float32)


@pytest.fixture
def lineup(monkeypatch):
    monkeypatch.setitem(ENGINES, "sums", f"{__name__}:Sums")
    return ContenderResolver("minilm", engine="sums")


def test_it_runs_in_a_worker_is_checked_against_itself_and_refuses_a_layout_it_lacks(lineup):
    runner = ModelRunner(lineup)
    trace = Trace("t", tuple(Arrival(str(n), 0, tokens=n) for n in (5, 9, 30)))
    workload = stage(runner.admit(trace), Conditions())
    longest, fixed, packed = runner.describe(["longest", "fixed", "continuous:pack=true"])
    equality = runner.together([(workload, longest)], 0, unheard)[0].equality
    assert (equality.passed, equality.compared) == (True, 3)
    for policy, layout in ((fixed, "fixed"), (packed, "packed")):
        with pytest.raises(InputError, match=f"engine sums has no {layout} layout"):
            runner.rehearse(workload, policy)


def test_it_has_a_cost_model_of_its_own(lineup):
    assert cost_key(lineup.engine()).path != cost_model().key.path


def test_contenders_share_what_they_have_in_common():
    resolve = ContenderResolver("minilm").contender
    one, same, wider = map(resolve, ["single", "fixed@manifest=minilm", "single@threads=2"])
    assert one.engine is same.engine is not wider.engine
    assert one.model is wider.model


def test_weights_are_hashed_once_and_never_in_a_worker(monkeypatch):
    engine = ContenderResolver("minilm").engine()
    engine.prepare(Layout.packed())
    monkeypatch.setattr(download, "_SETTLED_S", 0)
    download.fetch(engine.model.manifest)
    monkeypatch.setattr(download.hashlib, "file_digest", pytest.fail)
    download.fetch(engine.model.manifest)
    for module in (download, cache):
        monkeypatch.setattr(module, "sha256_of", pytest.fail)
    assert pickle.loads(pickle.dumps(engine)).layers == 6
