"""What `verify` found in somebody else's batcher. The only texts in it are made-up ones."""

from typing import Literal

from msgspec import Struct

from harness.measuring.metrics.equality import OVERLONG_ACCEPTED, ROUNDING, SCALE, TRUNCATED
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

_WORST_FIRST = (
    (
        CHANGED,
        SHARED,
    ),  # Callers who come at once see a reused buffer as a swap, so it is the cause.
    (MISPLACED,),
    (TIMEOUT, DIED, STOPPED),
    ("repeated_index",),  # It leaves another index missing.
    None,  # Any other way in which a text gets no usable vector.
    (FOR_A_NEIGHBOUR,),
    (DEPENDS_ON_BATCH,),
    (NO_ANSWER_ALONE,),
    (DIFFERENT,),
    (TRUNCATED,),
    (OVERLONG_ACCEPTED,),
    (SCALE,),
    (ROUNDING,),
)
_RANKS = {problem: rank for rank, group in enumerate(_WORST_FIRST) for problem in group or ()}


def rank(problem: str) -> int:
    """The lower, the worse."""
    return _RANKS.get(problem, _WORST_FIRST.index(None))


Trigger = Literal[
    "leaving",
    "refused_text",
    "silence",
    "first_calls",
    "overwriting",
    "other_function",
    "empty_call",
    "unusual_text",
    "repeated_text",
    "similar_texts",
    "company",
    "large_call",
    "several_texts",
    "other_call",
    "lone_call",
]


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
    trigger: Trigger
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
