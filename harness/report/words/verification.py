"""A target's faults, what set them off, and the topics that were and were not tried."""

from collections.abc import Iterator, Sequence

from harness.core.words import counted
from harness.records import verification as problems
from harness.records.verification import (
    Defect,
    Obstacle,
    Reproducer,
    Topic,
    Trigger,
    Untested,
    Verification,
)
from harness.report.text import joined

_TOPICS: dict[Topic, str] = {
    "silence": "a call after silence",
    "own_texts": "your trace",
    "cached_vectors": "swaps that its cache has kept",
    "right_model": "whether it runs the right model",
    "worker_death": "a worker's death",
    "drain": "the drain",
}
_OBSTACLES: dict[Obstacle, str] = {
    "outside": "which cannot be brought about from outside",
    "cannot_leave": "since the caller of a plain function cannot leave",
    "one_text_a_call": "since --request takes one text",
    "nothing_refused": "since it refused no text",
    "large_calls_refused": "since it refuses larger calls",
    "large_calls_slow": "since larger calls would take too long",
    "own_reference": "which takes --manifest or --reference",
    "own_texts": "since --trace takes their place",
    "stopped": "since it stopped at the faults that it had found",
    "no_labels": "which takes a policy and labels (--retrieval)",
    "needs_review": "which a new `review` tries",
    "never_happened": "since every request ended too soon to be struck",
}
_MEANINGS = {
    problems.CHANGED: "a vector changed after it was returned",
    problems.MISPLACED: "a caller holds the vector of another text",
    problems.TIMEOUT: "a call that was not cancelled got no answer",
    problems.DIED: "a call ended the whole process",
    problems.STOPPED: "it went on refusing ordinary calls when it had nothing else to do",
    problems.RAISED: "a call of good texts raised",
    problems.FOR_A_NEIGHBOUR: "a call of good texts failed because of another caller",
    problems.NO_ANSWER_ALONE: "a text that is answered in company gets no vector alone",
    problems.DEPENDS_ON_BATCH: "a text gets another vector than it does alone",
    problems.DIFFERENT: "a vector is not the reference's, even alone",
    problems.TRUNCATED: "the end of a long text is cut off",
    problems.OVERLONG_ACCEPTED: "a text that the manifest refuses got a vector",
    problems.SCALE: "the vectors differ from the reference's in length alone",
    problems.ROUNDING: "a vector is beyond the tolerance, but only slightly",
    "missing_result": "a call got fewer vectors than it had texts",
    "extra_result": "a call got more vectors than it had texts",
}
_TRIGGERS: dict[Trigger, str] = {
    "leaving": "a caller who leaves",
    "refused_text": "a text that is refused",
    "silence": "a silence before the call",
    "unusual_text": "an empty, long or unusual text",
    "repeated_text": "a repeated text",
    "similar_texts": "texts that are nearly the same",
    "company": "callers who come at the same time",
    "large_call": "a large call",
    "several_texts": "a call of several texts",
    "other_call": "one call after another",
    "lone_call": "a lone call",
}


def listed(topics: Sequence[Topic]) -> str:
    return joined([_TOPICS.get(topic, topic.replace("_", " ")) for topic in topics])


def gaps(untested: Sequence[Untested]) -> Iterator[str]:
    """A clause for each obstacle."""
    for because in dict.fromkeys(gap.because for gap in untested):
        own = [gap for gap in untested if gap.because == because]
        what = listed([gap.topic for gap in own])
        if own[0].most_texts is not None:
            what = f"calls of more than {counted(own[0].most_texts, 'text')}"
        yield f"{what}, {_OBSTACLES[because]}"


def meaning(found: Defect) -> str:
    """What went wrong, with its name in `--json` after it."""
    failed = found.problem.startswith("http_") or found.error is not None
    told = _MEANINGS.get(
        found.problem, "a call failed" if failed else "a text got no usable vector"
    )
    if found.waited_s is not None and found.problem == problems.TIMEOUT:
        told += f" in {found.waited_s:.1f} s"
    if found.norms is not None:
        told += f", {found.norms[0]:.3g} against {found.norms[1]:.3g}"
    return f"{told} ({found.problem.replace('_', ' ')})"


def defect(found: Defect) -> str:
    told = meaning(found)
    told = f"{told[0].upper()}{told[1:]}: {counted(found.count, 'text')}, first in `{found.id}`"
    if found.max_abs_diff is not None and found.problem not in (problems.MISPLACED, problems.SCALE):
        told += f", by {found.max_abs_diff:.2g}"
    if found.error is not None and found.error != found.problem:
        told += f", with {found.error}"
    return f"{told}."


def _happened(case: Reproducer) -> str:
    def named(call: int, text: int) -> str:
        several = len(case.calls[call].texts) > 1
        return f"text {text + 1} of caller {call + 1}" if several else f"caller {call + 1}"

    victim, caller = named(*case.victim), f"Caller {case.victim[0] + 1}"
    victim = victim[0].upper() + victim[1:]
    if case.owner is not None:
        same = "the vector of" if case.problem == problems.MISPLACED else "the same vector as"
        return f"{victim} got {same} {named(*case.owner)}."
    others = [f"caller {call + 1}" for call in case.refused if call != case.victim[0]]
    error = f"the error of {others[0]}" if others else "an error"
    return {
        problems.CHANGED: f"The vector of {named(*case.victim)} changed after it was returned.",
        problems.MISPLACED: f"{victim} got the vector of a text from an earlier call.",
        problems.TIMEOUT: f"{caller} got no answer.",
        problems.DIED: "The process ended.",
        problems.STOPPED: f"{caller} was refused, as was every call after it.",
        problems.RAISED: f"{caller} got an error.",
        problems.FOR_A_NEIGHBOUR: f"{caller} got {error}.",
    }.get(case.problem, f"{victim} did not get its vector ({case.problem.replace('_', ' ')}).")


def cause(case: Reproducer) -> str:
    return _TRIGGERS[case.trigger]


def case_in_words(case: Reproducer, found: Verification) -> str:
    return f"{_happened(case)} {_trigger(case, found)} {_how_often(case)}"


def _trigger(case: Reproducer, found: Verification) -> str:
    left = [call.leaves_ms for call in case.calls if call.leaves_ms is not None]
    moment = ""
    if len(left) == 1 and found.latency_ms:
        moment = f" after {left[0]:g} ms, where a lone call takes {found.latency_ms:.1f}"
    return f"It is set off by {cause(case)}{moment}."


def _how_often(case: Reproducer) -> str:
    if not case.tries:
        return "It left the target broken, so it was not tried again. Restart that for the script."
    return f"It showed again in {case.repeats} of {counted(case.tries, 'repeat')}."


def caveats(found: Verification) -> Iterator[str]:
    if found.cuts_below_words is not None:
        yield f"It does not read a text of {found.cuts_below_words:,} words to its end."
    if found.accepted_rounding is not None:
        yield (
            f"Differences of up to {found.accepted_rounding:.2g} passed as rounding. "
            "To allow less, give --tolerance."
        )
