"""From a shrunk case to the record of it: who got what, what set it off, and a script."""

from dataclasses import replace

import numpy as np

from harness.tools.blackbox import record as problems
from harness.tools.blackbox.bench import CaseRunner, PlayedCase
from harness.tools.blackbox.greeting import GREETING
from harness.tools.blackbox.record import Reproducer, Trigger, rank
from harness.tools.blackbox.script import Expected, ScriptSetup, write_script
from harness.tools.blackbox.shrink import FEW_CALLS, Shrunk
from harness.tools.blackbox.target import Case
from harness.tools.blackbox.texts import FOUR_LETTERS, fold, is_ordinary

_LARGE = 4
_SHOWN = 4
_ROUNDING = 0.01
"""Of the largest component: what a script lets pass, if the fault is plainly more."""
_NO_VECTOR = (problems.TIMEOUT, problems.DIED, problems.STOPPED, problems.FOR_A_NEIGHBOUR)


def reproducer(bench: CaseRunner, shrunk: Shrunk, shrunk_from: int) -> Reproducer:
    played, breach = shrunk.played, shrunk.played.breaches[0]
    case, reply = played.case, played.replies[breach.call]
    places = [(c, t) for c, call in enumerate(played.sent) for t in range(len(call.texts))]
    owner = next((p for p in places if played.sent[p[0]].texts[p[1]] == breach.wrong.owner), None)
    closing = len(case.calls)
    # The closing call is shown only where it matters: it suffers, or overwrites a buffer.
    worn = rank(breach.problem) == rank(problems.STOPPED) and shrunk.repeats < max(shrunk.tries, 1)
    needed = (
        closing in (breach.call, owner and owner[0])
        or (worn and (breach.call in played.refused or closing < FEW_CALLS))
        or (breach.problem == problems.CHANGED and breach.call == closing - 1)
    )
    calls = played.sent[: closing + needed]
    if renewed := bench.cached and not case.exact:
        calls = (*case.calls, *calls[closing:])
    check = _check(bench, played)
    if isinstance(check, Expected):
        calls, renewed = played.sent[: len(calls)], False
    vectors = [row for row in reply.rows if not isinstance(row, str)]
    rounding = _ROUNDING * max((float(np.abs(row).max(initial=0)) for row in vectors), default=0)
    recipe = ScriptSetup(
        problem=breach.problem,
        calls=calls,
        may_fail=[
            number != closing
            and ((number in played.refused and not reply.is_error) or number != breach.call)
            for number in range(len(calls))
        ],
        patience_s=min(replace(bench.pace, timeout_s=None).patience_s(calls) + 2, 30),
        tolerance=max(bench.judge.tolerance, min((breach.wrong.difference or 0) / 4, rounding)),
        check=check,
        words=FOUR_LETTERS[:16] if renewed else (),
        suffix=bench.alone.suffix,
        second_copy=bench.alone.target is not bench.target,
    )
    return Reproducer(
        problem=breach.problem,
        trigger=_trigger(replace(case, calls=calls), played),
        calls=calls,
        victim=(breach.call, breach.text),
        owner=owner,
        refused=tuple(sorted(number for number in played.refused if number < len(calls))),
        repeats=shrunk.repeats,
        tries=shrunk.tries,
        shrunk_from=shrunk_from,
        script=write_script(recipe, bench.target.client()),
    )


def _check(bench: CaseRunner, played: PlayedCase) -> Expected | str:
    breach, reference = played.breaches[0], bench.judge.reference
    text, reply = played.sent[breach.call].texts[breach.text], played.replies[breach.call]
    if breach.problem in (*_NO_VECTOR, problems.CHANGED) or not reply.rows:
        return "answered"
    if breach.wrong.owner is not None and breach.wrong.difference is None:
        return "distinct"
    got = reply.rows[breach.text]
    if reference is bench.alone or isinstance(got, str):
        if breach.problem == "wrong_size" and len(played.case.texts) == 1:
            return Expected(text, bench.judge.size or 0, 0, [0.0])
        return "alone"
    if reference.refusal(text) or (want := reference.vector(text)) is None:
        return Expected(text)
    if len(played.case.texts) > 1 and not bench.cached:
        return "alone"
    worst = int(np.nan_to_num(np.abs(got - want)).argmax()) if got.shape == want.shape else 0
    return Expected(text, want.size, worst, want[worst : worst + _SHOWN].tolist())


def _trigger(case: Case, played: PlayedCase) -> Trigger:
    """Shrinking has taken out what it could, so the rarest thing that is left set it off."""
    calls, texts = case.calls, case.texts
    stems = {fold(text)[:20] for text in texts}, {fold(text)[-20:] for text in texts}
    signs: dict[Trigger, bool] = {
        "leaving": any(call.leaves_ms is not None for call in calls),
        "refused_text": bool(played.refused),
        "silence": case.name == "after-silence" and any(call.after_ms for call in calls),
        "other_call": played.breaches[0].problem == problems.CHANGED,
        "large_call": any(len(call.texts) > _LARGE for call in calls),
        "repeated_text": len(texts) < sum(len(call.texts) for call in calls),
        "similar_texts": min(map(len, stems)) < len(texts) <= _LARGE,
        "unusual_text": any(not is_ordinary(text) and text != GREETING for text in texts),
        "company": len({call.step for call in calls}) < len(calls),
        "several_texts": any(len(call.texts) > 1 for call in calls),
    }
    plain: Trigger = "other_call" if len(calls) > 1 else "lone_call"
    return next((trigger for trigger, seen in signs.items() if seen), plain)
