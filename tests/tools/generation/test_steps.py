import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from harness.system.errors import InputError
from harness.tools.generation.report import show_generation
from harness.tools.generation.sweep import count_steps


def test_three_requests_on_two_slots_sit_ab_ac_ac():
    result = count_steps("3,1,2", 2, [])
    assert result.steps == {"sequential": 6, "static": 5, "continuous": 3}
    console = Console(file=io.StringIO(), width=80)
    show_generation(console, result)
    static, continuous = console.file.getvalue().split("static:")[1].split("continuous:")

    def seating(text):
        strips = [line.split()[1] for line in text.split("\n") if line[:1].isdigit()]
        return ["".join(step) for step in zip(*strips, strict=True)]

    assert seating(static) == ["ab", "a-", "a-", "c.", "c."]
    assert seating(continuous) == ["ab", "ac", "ac"]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 6))
def test_steps_agree_with_arithmetic(outputs, slots):
    ends = [0] * slots
    for tokens in outputs:
        ends[ends.index(min(ends))] += tokens
    assert count_steps(",".join(map(str, outputs)), slots, []).steps == {
        "sequential": sum(outputs),
        "static": sum(max(outputs[i : i + slots]) for i in range(0, len(outputs), slots)),
        "continuous": max(ends),
    }


@pytest.mark.parametrize(
    ("outputs", "slots", "flag"),
    [("3,1", 0, "--slots"), *((bad, 2, "--outputs") for bad in ("", "3,0", "-1", "2.5", "a"))],
)
def test_impossible_steps_are_refused(outputs, slots, flag):
    with pytest.raises(InputError, match=flag):
        count_steps(outputs, slots, [])


def test_a_long_run_on_many_slots_is_scaled_and_cut_to_fit():
    console = Console(file=io.StringIO(), width=80)
    show_generation(console, count_steps(",".join(["30", "400"] * 10), 18, []))
    text = console.file.getvalue()
    assert "A column is 62 steps" in text and "and 2 more slots" in text
    assert "\n2     bbbbbbbtttttt\n" in text
