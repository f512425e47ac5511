import numpy as np
import pytest

from harness.measuring.metrics.equality import Vectors, check_equality
from harness.tools.retrieval.scoring import agreement, rank

RIGHT = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def check(changes, inputs="abcd"):
    received = dict(enumerate(RIGHT)) | changes
    return check_equality(Vectors(range(4), "wxyz", inputs, received.get, RIGHT.__getitem__), 1e-5)


def test_right_vectors_pass():
    found = check({})
    assert (found.passed, found.compared, found.max_abs_diff, found.hidden_swaps) == (True, 4, 0, 0)


@pytest.mark.parametrize(
    ("vector", "problem"),
    [
        (None, "missing"),
        (RIGHT[1, :7], "wrong_size"),
        (RIGHT[1] * np.nan, "not_finite"),
        (RIGHT[1] * np.inf, "not_finite"),
        (RIGHT[1] * 0, "zero"),
        (RIGHT[1] + 1e-4, "different"),
    ],
)
def test_every_kind_of_wrong_vector_fails(vector, problem):
    found = check({1: vector})
    assert not found.passed
    assert [(m.id, m.problem) for m in found.mismatches] == [("x", problem)]


def test_a_perfect_cosine_is_no_pass():
    found = check({1: RIGHT[1] * 1.01})
    assert found.min_cosine > 0.99999
    assert not found.passed


def test_a_misplaced_vector_names_its_owner():
    found = check({0: RIGHT[2], 2: RIGHT[0]})
    assert [(m.id, m.belongs_to) for m in found.mismatches] == [("w", "y"), ("y", "w")]


def test_swaps_between_equal_texts_are_counted_as_hidden():
    assert check({}, inputs="aaab").hidden_swaps == 3


def test_retrieval_figures_on_a_worked_example():
    passages = np.array([[1, 0], [0, 1], [0, 0]], np.float32)
    questions = np.array([[1, 0.1], [1, 0.1], [1, 0.1], [0, 0]], np.float32)
    # First, second, a passage with no vector, and a question with none.
    found = rank(questions, passages, [frozenset({n}) for n in (0, 1, 2, 0)])
    assert found.recall == {1: 0.25, 5: 0.5, 10: 0.5}
    assert found.mrr == (1 + 1 / 2) / 4
    fewer = rank(questions, passages * np.float32([[1], [0], [0]]), [frozenset({0})] * 4)
    assert (agreement(found, found), agreement(fewer, found)) == (1, (3 * 0.5 + 1) / 4)
