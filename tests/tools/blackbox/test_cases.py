"""What holds for every case that is drawn."""

import random
from itertools import islice

import pytest

from harness.tools.blackbox.cases import CUTS, TAG, TOPICS, CaseGenerator, Profile
from harness.tools.blackbox.target import Traits


def drawn(seed, traits, profile, count=400):
    generator, cases = CaseGenerator(seed, traits, profile, 30, ()), []
    for case in islice(generator.cases(TOPICS, CUTS), count):
        generator.spent_s[case.topic] += 0.05
        cases.append(case)
    return cases


def test_beside_a_users_own_texts_no_rare_character_is_made_up():
    generator = CaseGenerator(0, Traits("async"), quick(), 30, (), unusual=False)
    cases = islice(generator.cases(["similar_texts"], CUTS), 100)
    assert all(text.isascii() for case in cases for text in case.texts)


def quick():
    return Profile(refused={"": "ValueError"}, rates=(1e6, 1e6, 1e6))


@pytest.mark.parametrize("seed", range(3))
def test_cases_cover_each_topic_and_range_and_end_with_a_lone_call(seed):
    cases = drawn(seed, Traits("async", functions=2), quick())
    calls = [call for case in cases for call in case.calls]
    assert {case.topic for case in cases} == set(TOPICS)
    assert max(len(case.calls) for case in cases) > 300
    assert {0, 1, 2056} <= {len(call.texts) for call in calls}
    assert {call.function for call in calls} == {0, 1}
    for case in cases:
        *steps, last = (call.step for call in case.calls)
        assert steps == sorted(steps) and last > steps[-1]


def test_a_seed_fixes_the_cases():
    first, again, other = (drawn(seed, Traits("async"), quick(), 40) for seed in (1, 1, 2))
    assert first == again != other


def test_cases_fit_a_slow_target_that_takes_one_text():
    slow = Profile(rates=(10, 10, 1e6))
    cases = drawn(0, Traits("api", one_text=True), slow)
    assert {len(call.texts) for case in cases for call in case.calls} == {1}
    assert max(len(case.calls) for case in cases) < 30


def test_a_renewed_case_has_other_texts_of_the_same_lengths():
    for case in drawn(0, Traits("async"), quick(), 60):
        for old, new in zip(case.texts, case.renewed(random.Random(0)).texts, strict=True):
            assert (len(new), new != old) == (len(old), TAG in old)
