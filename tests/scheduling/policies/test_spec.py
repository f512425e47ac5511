import pytest

from harness.scheduling.loading import catalogue, load_policy
from harness.scheduling.specs import BUILT_IN, settings_of, with_settings
from harness.system.errors import HarnessError
from tests.conftest import ROOT
from tests.support import COST, members, play

MINE = f"{ROOT}/examples/powers_of_two.py:PowersOfTwo"


def test_parameters_are_parsed_by_their_types():
    policy = load_policy("buckets:bounds=16/64/256,max_batch=16,max_wait_ms=2.5")
    assert (policy.bounds, policy.max_batch, policy.max_wait_ms) == ((16, 64, 256), 16, 2.5)
    assert load_policy("buckets:bounds=64").bounds == (64,)


@pytest.mark.parametrize("name", BUILT_IN)
def test_listed_settings_can_be_pasted_back(name):
    policy = load_policy(name)
    assert load_policy(with_settings(name, settings_of(policy))) == policy


def test_a_users_file_is_a_policy():
    trial = play(f"{MINE}:max_batch=2", [(0, 9), (0, 17), (0, 16), (0, 10)])
    assert members(trial) == [[0, 2], [1], [3]]


def test_an_installed_package_adds_a_name_and_a_broken_one_hides_no_other(tmp_path, monkeypatch):
    (tmp_path / "plug.py").write_text(
        "from harness import Policy\nclass P(Policy):\n    max_batch = 3"
    )
    info = tmp_path / "plug-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[batch_budget.policies]\nmine = plug:P\nbad = gone:P\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_policy("mine").max_batch == load_policy("plug:P").max_batch == 3
    listed = {entry.name: entry for entry in catalogue()}
    assert listed["mine"].parameters["max_batch"] == "3"
    assert "Cannot be loaded" in listed["bad"].summary


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bucket", "unknown policy. Did you mean buckets"),
        ("buckets:max_bach=4", "unknown parameter max_bach. Did you mean max_batch"),
        ("buckets:max_batch=many", "max_batch cannot be 'many'"),
        ("buckets:max_batch=0", "max_batch must be a whole number of 1 or more"),
        ("buckets:max_wait_ms=nan", "max_wait_ms must be"),
        ("buckets:bounds=64/32", "bounds must be positive and rising"),
        ("buckets:bounds=16,64", "slashes between"),
        ("buckets:max_batch=2,max_batch=3", "given twice"),
        ("buckets:fast", "key=value"),
        ("tei:max_batch=4", "unknown parameter max_batch"),
        (MINE.rpartition(":")[0], "names no class.*PowersOfTwo"),
        ("missing.py:Mine", "there is no file missing.py"),
        ("no_such_module:Mine", "there is no module"),
        (MINE[:-1], "Did you mean PowersOfTwo"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, message):
    with pytest.raises(HarnessError, match=message) as caught:
        load_policy(spec)
    assert caught.value.exit_status == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef (", "SyntaxError.*line 2"),
        ("\n\n1 / 0", "ZeroDivisionError.*line 3"),
        ("exit()", "SystemExit"),
    ],
)
def test_a_file_that_cannot_be_loaded_names_its_line(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(HarnessError, match=message):
        load_policy(f"{tmp_path}/mine.py:Mine")


def test_only_a_field_annotated_as_a_cost_is_handed_one(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness import Cost, Policy, PositionCost\n"
        "class Own(Policy):\n    cost: float = 2.0\n"
        "class Handed(Policy):\n    cost: Cost = PositionCost()\n"
    )
    assert load_policy(f"{tmp_path}/mine.py:Own:cost=3", COST).cost == 3
    assert load_policy(f"{tmp_path}/mine.py:Handed", COST).cost is COST


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("def lanes(self, request): return 1", "", r"Did you mean lane\(\)"),
        ("bounds: list[int] = [16]", "", r"tuple\[int, ...\]"),
        ("def __init__(self): self.step = 1", "", r"mine.py, line 3\); a policy is frozen"),
        ("step = 32", ":step=16", "until it has an annotation"),
    ],
)
def test_the_common_mistakes_get_their_own_remedy(tmp_path, body, settings, message):
    (tmp_path / "mine.py").write_text(
        f"from harness import Policy\nclass Mine(Policy):\n    {body}"
    )
    with pytest.raises(HarnessError, match=message):
        load_policy(f"{tmp_path}/mine.py:Mine{settings}")
