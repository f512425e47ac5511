"""What `verify` found in somebody else's batcher. The only texts in it are made-up ones."""

from collections.abc import Sequence

from msgspec import Struct

from harness.measuring.metrics import equality
from harness.measuring.records.result import Part
from harness.measuring.verdict.coverage import Topic, Untested

CHANGED = "changed_after_return"
SHARED = "shared_vector"
MISPLACED = "misplaced"
TIMEOUT = "timeout"
DIED = "process_ended"
STOPPED = "stopped_serving"
RAISED = "raised"
FOR_A_NEIGHBOUR = "refused_for_a_neighbour"
NO_ANSWER_ALONE = "no_answer_alone"
DEPENDS_ON_BATCH = "depends_on_its_batch"
DIFFERENT = "different"
TRUNCATED, OVERLONG_ACCEPTED = equality.TRUNCATED, equality.OVERLONG_ACCEPTED
SCALE, ROUNDING = equality.SCALE, equality.ROUNDING

_PROBLEMS = {
    # Callers who come at once see a reused buffer as a swap, so it is the cause.
    CHANGED: (0, "a vector changed after it was returned"),
    SHARED: (0, "a caller who changes its vector in place changes another caller's"),
    MISPLACED: (1, "a caller holds the vector of another text"),
    TIMEOUT: (2, "a call that was not cancelled got no answer"),
    DIED: (2, "a call ended the whole process"),
    STOPPED: (2, "it went on refusing ordinary calls when it had nothing else to do"),
    "repeated_index": (3, "a text got no usable vector"),  # It leaves another index missing.
    RAISED: (4, "a call of good texts raised"),
    "missing_result": (4, "a call got fewer vectors than it had texts"),
    "extra_result": (4, "a call got more vectors than it had texts"),
    FOR_A_NEIGHBOUR: (5, "a call of good texts failed because of another caller"),
    DEPENDS_ON_BATCH: (6, "a text gets another vector than it does alone"),
    NO_ANSWER_ALONE: (7, "a text that is answered in company gets no vector alone"),
    DIFFERENT: (8, "a vector is not the reference's, even alone"),
    TRUNCATED: (9, "the end of a long text is cut off"),
    OVERLONG_ACCEPTED: (10, "a text that the manifest refuses got a vector"),
    SCALE: (11, "the vectors differ from the reference's in length alone"),
    ROUNDING: (12, "a vector is beyond the tolerance, but only slightly"),
}
_ANY_OTHER = 4, "a text got no usable vector"
TRIGGERS = {
    "leaving": "a caller who leaves",
    "refused_text": "a text that is refused",
    "silence": "a silence before the call",
    "first_calls": "callers who come together when it has just started",
    "overwriting": "a caller who changes its vector in place",
    "other_function": "calls to more than one function",
    "empty_call": "a call with no text",
    "unusual_text": "an empty, long or unusual text",
    "repeated_text": "a repeated text",
    "similar_texts": "texts that are nearly the same",
    "unequal_lengths": "texts of different lengths",
    "company": "callers who come at the same time",
    "large_call": "a large call",
    "several_texts": "a call of several texts",
    "other_call": "one call after another",
    "lone_call": "a lone call",
}
_MARK = "\U0010fffe"


def rank(problem: str) -> int:
    """The lower, the worse."""
    return _PROBLEMS.get(problem, _ANY_OTHER)[0]


def meaning(problem: str, *, failed: bool = False) -> str:
    """Say what a problem is. `failed` is for one that a call got as its error."""
    unlisted = (failed or problem.startswith("http_")) and problem not in _PROBLEMS
    return "a call failed" if unlisted else _PROBLEMS.get(problem, _ANY_OTHER)[1]


class Call(Struct, frozen=True):
    """One caller. The calls of a step start once those of the step before have ended."""

    texts: tuple[str, ...]
    step: int = 0
    after_ms: float = 0
    """From the start of its step."""
    leaves_ms: float | None = None
    """How long the caller waits before it cancels."""
    function: int = 0
    """Which --function it calls."""
    overwrites: bool = False
    """The caller changes its vectors in place, once it has read them."""

    @property
    def keys(self) -> Sequence[str]:
        """Its texts, each marked with its function, since each function has its own vector."""
        mark = f"{_MARK}{self.function}{_MARK}"
        return [mark + text for text in self.texts] if self.function else self.texts


def lone_call(key: str) -> Call:
    _, function, text = key.split(_MARK, 2) if key.startswith(_MARK) else ("", "0", key)
    return Call((text,), function=int(function))


class Defect(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One problem, as it was first seen."""

    problem: str
    topic: Topic
    id: str
    count: int
    belongs_to: str | None = None
    max_abs_diff: float | None = None
    norms: tuple[float, float] | None = None
    """For a difference of scale: the vector's length, and the reference's."""
    error: str | None = None
    """An exception's type and place, or a status. Never its words, which may quote a text."""
    waited_s: float | None = None
    refusal: str | None = None
    """The exception's class, where --refusal could excuse it."""


class Reproducer(Struct, frozen=True, kw_only=True):
    """The smallest case that was found to show the worst defect."""

    problem: str
    trigger: str
    """One of `TRIGGERS`."""
    calls: tuple[Call, ...]
    victim: tuple[int, int]
    """The call and the text that went wrong, each counted from 0."""
    owner: tuple[int, int] | None
    """The text whose vector it got, if that is in these calls."""
    refused: tuple[int, ...]
    """The calls that hold a text which is refused alone too."""
    repeats: int
    tries: int
    """None are made on a target that the fault left broken, and that cannot be started again."""
    shrunk_from: int
    """The calls of the case in which it was found."""
    script: str
    script_fails: bool | None = None
    """Whether the script showed the fault when it was run. None if it could not be run."""
    spans: tuple[tuple[float, float, str], ...] = ()
    """Each call's start and end, in ms, and how it ended."""


class Reach(Struct, kw_only=True):
    """How far a search got."""

    seconds: float = 0
    texts: int = 0
    callers_who_left: int = 0
    most_callers: int = 0
    """At once. This and the next two count only calls that were answered."""
    most_texts: int = 0
    most_words: int = 0
    good_texts: int = 0
    """Of callers who stayed, and sent no text that is refused alone."""
    turned_away: int = 0
    """Those of them that it refused on purpose."""


class Verification(Struct, frozen=True, kw_only=True):
    policy: int = 0
    """The target's place in the plan."""
    seed: int
    latency_ms: float | None
    """Of a lone call. The cases are timed from it."""
    cases: int
    calls: int
    tested: list[Topic]
    not_tested: list[Untested]
    defects: list[Defect]
    """The worst first."""
    reproducer: Reproducer | None = None
    accepted_rounding: float | None = None
    """The largest difference beyond the default tolerance that passed as rounding."""
    cuts_below_words: int | None = None
    """A text of so many words is not read to its end, which was allowed."""
    reach: Reach | None = None


VERIFICATIONS = Part("verifications", list[Verification])
