"""One request's way through a trial, in words."""

from harness.measuring.display.story import stories, story_document
from harness.measuring.verdict.summary import summarise
from tests.measuring.display import made


def test_a_request_that_waited_its_turn_was_passed_by_none():
    summary = summarise(made.make_result(("single",), size=8, rounds=1))
    (story,) = story_document(stories(summary, "r7"))["stories"]
    assert story["batches_ahead"] and not story["overtaken_by"]
    assert any(told.endswith("No later request passed it.") for told in story["sentences"])
