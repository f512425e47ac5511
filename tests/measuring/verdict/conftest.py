import math

import pytest

from harness.measuring.verdict import statistics


@pytest.fixture
def float_variance(monkeypatch):
    """The standard library sums exact fractions, which is slow for thousands of experiments."""

    def squares(values):
        mean = sum(values) / len(values)
        return sum([(value - mean) ** 2 for value in values])

    monkeypatch.setattr(statistics, "pvariance", lambda v: squares(v) / len(v))
    monkeypatch.setattr(statistics, "stdev", lambda v: math.sqrt(squares(v) / (len(v) - 1)))
