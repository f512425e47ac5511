from hypothesis import given
from hypothesis import strategies as st

from harness.measuring.trials.loads import LoadSearch, edge


@given(start=st.floats(1, 100), limit=st.floats(0.1, 200))
def test_it_finds_the_edge_from_either_side_in_a_few_steps(start, limit):
    tried = []
    search = LoadSearch(start=start, lowest=1, highest=100, step=1.16, precision=1.08)
    found = search.run(lambda load: tried.append(load) or load <= limit)
    if limit < 1:
        assert found is None
    else:
        assert min(limit, 100) / 1.08 <= found <= min(limit, 100)
    assert len(tried) == len(set(tried)) <= 14
    assert 1 <= min(tried) <= max(tried) <= 100


def test_a_load_holds_only_if_every_lower_one_does():
    assert edge({1: True, 2: False, 3: True}) == (1, 2)
    assert edge({1: False, 3: True}) == (None, 1)
