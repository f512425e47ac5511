"""`compare`, on seeded predictions and a stored sample."""

import pytest

from tests.contract.command import SAMPLES
from tests.contract.expected import check


def test_a_slower_policy_is_a_regression_and_a_faster_one_is_not(cli, cost_model):
    for policy in ("buckets", "fixed"):
        flags = f"--trace article --policy {policy} --repeats 3 --seed 1 --out {policy}"
        assert cli("simulate", *flags.split(), "--cost-model", cost_model).status == 0
    worse = cli("compare", "buckets", "fixed", "--json")
    assert (worse.status, worse.json["verdict"]["decision"]) == (1, "regression")
    better = cli("compare", "fixed", "buckets", "--strict", "--json")
    assert (better.status, better.json["verdict"]["decision"]) == (0, "no_regression")
    assert cli("compare", "buckets", "fixed", "--threshold", "10000%").status == 0
    check("compare", worse.json["changes"])


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_invalid_trials_are_inconclusive(cli, flags, status):
    ran = cli("compare", *[SAMPLES / "result-1-run.json"] * 2, *flags, "--json")
    assert (ran.status, ran.json["verdict"]["decision"]) == (status, "inconclusive")
