"""The evidence of a gate's check, and the limit that broke in a search for capacity."""

import math

from harness.analysis import evidence as found
from harness.analysis.capacity import Breach
from harness.analysis.disruptions import Disrupted
from harness.analysis.equality import Excuse
from harness.analysis.findings import Finding, Quoted
from harness.analysis.gates import Check
from harness.analysis.metrics import Objective
from harness.core.words import counted
from harness.records.plan import PolicyInfo
from harness.records.trial import Mismatch
from harness.records.verification import OVERLONG_ACCEPTED, SCALE, TRUNCATED

GATES = {1: "provenance", 2: "coverage", 3: "correctness", 4: "limits"}
_PLAIN: dict[found.Plain, str] = {
    "no_vectors": "no vector was made",
    "no_probes": "the probes have not run",
    "none_overlong": "no request was overlong",
    "no_retrieval": "needs `review` or `verify` with --retrieval",
    "no_mixed_batches": "no batches of unlike requests were seen",
    "none_waited": "no class waited while only others ran",
    "no_limits": "no --slo was given",
    "none_counted": "no request was counted",
}
_ITEMS: dict[found.Item, str] = {
    "model": "the model's digest",
    "tokenizer": "the tokenizer's digest",
    "overlong": "the truncation rule",
    "traces": "trace digests",
    "versions": "dependency versions",
    "cpu": "the CPU",
    "sources": "each policy's source",
}


def evidence(check: Check) -> str:
    return "; ".join(_clauses(check.evidence))


def topic(check: Check) -> str:
    """What a failure is called. A starved request still gets the right vector."""
    return "starvation" if isinstance(check.evidence, found.Unserved) else GATES[check.gate]


def symptom(check: Check) -> str:
    """The evidence's main clause."""
    return _clauses(check.evidence)[0]


def _clauses(finding: Finding | found.Plain) -> list[str]:
    match finding:
        case str():
            return [_PLAIN[finding]]
        case found.Unrecorded(items):
            return [f"missing: {', '.join(_ITEMS[item] for item in items)}"]
        case found.Recorded(provenance, trace, baseline):
            files = provenance.manifest or {}
            engine = f"{provenance.engine} {provenance.versions.get(provenance.engine, '')}"
            return [
                f"model {files['model']['sha256'][:8]}, tokenizer "
                f"{files['tokenizer']['sha256'][:8]}, trace {trace[:8]}, "
                f"{engine.strip()}, {provenance.cpu}",
                f"rollback configuration: {configuration(baseline)}",
            ]
        case found.NotRun(slots, same_inputs):
            gaps = [f"{policy} at {load}" for policy, load in slots]
            gaps += [] if same_inputs else ["the loads with the same inputs"]
            return [f"not run: {', '.join(gaps)}"]
        case found.NoValidTrial(policy, load):
            return [f"no trial of {policy} at {load} is valid, so it is not shown"]
        case found.Covered(policies, loads, valid, trials):
            ran = f"{', '.join(policies)} ran on the same requests at {', '.join(loads)}"
            return [ran, f"{valid} of {trials} trials are valid"]
        case found.Mapped(compared, astray):
            return [mismatch(astray) if astray else f"{compared:,} vectors, none astray"]
        case found.Tolerance(largest, tolerance, wrong, excuses):
            clauses = [mismatch(wrong)] if wrong else []
            if not wrong or largest > tolerance:
                clauses.append(f"largest difference {largest:.2g}, tolerance {tolerance:g}")
            return [*clauses, *map(excuse, excuses)]
        case found.Answered(lost_ids=lost) if lost:
            return [f"{counted(len(lost), 'request')} failed or never finished, first {lost[0]}"]
        case found.Answered(completed=0):
            return ["no request got a vector, so nothing was verified"]
        case found.Answered(completed, offered, _, scenario):
            rest = ["the rest were refused or withdrawn"] if completed < offered else []
            return [f"{completed:,} of the {offered:,} in {scenario} got a vector", *rest]
        case Disrupted(ending, struck, completed, harmed):
            if harmed:
                return [f"{counted(len(harmed), 'request')} got no vector, first {harmed[0]}"]
            return [f"{struck:,} {ending} as intended, and {completed:,} completed beside them"]
        case found.OverlongRan(request, tokens):
            return [f"{request} ran with {tokens} tokens"]
        case found.OverlongStopped(0, refused):
            return [f"{refused:,} rejected, and none reached a batch"]
        case found.OverlongStopped(truncated):
            return [f"{truncated:,} truncated, as the manifest says"]
        case found.Recall(depth, recall, theirs, top, agreement):
            against = f"recall@{depth} {recall:.1%} against the baseline's {theirs:.1%}"
            return [f"{against}, top-{top} agreement {agreement:.1%}"]
        case found.Unserved():
            return _unserved(finding)
        case found.EmptyClass(name):
            return [f"the trace has no counted request of class {name}"]
        case found.Latency():
            return _latency(finding)
        case found.Errors(errors, total, budget, at):
            lost_of = f"{errors:,} of {total:,} counted requests did not complete{_at(at)}"
            return [f"{lost_of} ({errors / total:.2%}, budget {budget:.2%})"]
    raise NotImplementedError(finding)


def _unserved(finding: found.Unserved) -> list[str]:
    """Only the time that went out of turn is judged, so only that stands beside the allowance."""
    worst = finding.worst
    verb = "starved" if worst.starved else "waited longest"
    where = f'the check "{finding.scenario}"' if finding.on_purpose else finding.scenario
    told = (
        f"class {worst.class_name} {verb} in {where}: others ran out of turn for "
        f"{worst.passed_over_ms:,.0f} ms, with {worst.allowed_ms:,.0f} ms allowed"
    )
    overload = "this check overloads on purpose, so not every request completes"
    return [told, *[overload] * finding.on_purpose]


def _latency(finding: found.Latency) -> list[str]:
    figure, where = finding.figure, _at(finding.load)
    value_ms, limit_ms, run = finding.value_ms, finding.limit_ms, finding.median_run
    missed = value_ms > limit_ms
    # Rounded, a figure could read as if it were on the other side of its limit.
    digits = next((n for n in range(1, 6) if (round(value_ms, n) > limit_ms) == missed), 6)
    told = f"{subject(figure)} is {value_ms:,.{digits}f} ms{where}, limit {limit_ms:g} ms"
    if value_ms == math.inf:
        some = "some" if figure.percent == 100 else f"over {100 - figure.percent:g}% of"
        told = f"{some} {requests(figure)} never completed{where}, "
        told += f"so their {figure.figure} misses its {limit_ms:g} ms limit"
    held = f"held in {finding.held} of {finding.runs} runs"
    held += ", by each trial's CPU clock" if run.trial.clock == "cpu" else ""
    held += "" if run.valid else ", none of them valid"
    return [told, held, *([f"oldest age {finding.oldest_age_ms:,.0f} ms"] if missed else [])]


def subject(figure: Objective) -> str:
    """A figure as a sentence names it."""
    if figure.class_name:
        return f"class {figure.class_name}'s {figure.figure}"
    return f"the {figure.words}"


def requests(figure: Objective) -> str:
    return f"{figure.class_name or ''} {'calls' if figure.of_calls else 'requests'}".lstrip()


def _at(load: str | None) -> str:
    return f" at {load}" if load else ""


def breach(finding: Finding) -> str:
    match finding:
        case Breach(p95=(name, math.inf, limit_ms)):
            return f"over 5% of {name} requests never completed, p95 limit {limit_ms:g} ms"
        case Breach(p95=(name, p95_ms, limit_ms)):
            digits = 0 if round(p95_ms) > round(limit_ms) >= 10 else 2
            return f"{name} p95 {p95_ms:,.{digits}f} ms, limit {round(limit_ms, digits):,g}"
        case Breach(errors=(share, budget)):
            return f"{share:.2%} not completed, budget {budget:.2%}"
        case Breach():
            return "wrong vectors"
        case Quoted(sentence):
            return sentence or "a check whose figure this result does not hold"
    raise NotImplementedError(finding)


def mismatch(wrong: Mismatch) -> str:
    if wrong.belongs_to is not None:
        return f"{wrong.id} holds the vector of {wrong.belongs_to}"
    if wrong.problem == SCALE:
        return f"{wrong.id} differs in scale alone"
    if wrong.problem == "different":
        return f"{wrong.id} differs by {wrong.max_abs_diff:.2g}"
    return f"{wrong.id}: {wrong.problem.replace('_', ' ')}"


def excuse(finding: Excuse) -> str:
    """How to accept what a server may be doing on purpose."""
    if finding.problem == TRUNCATED:
        return "if it may cut overlong texts short, add --allow-truncation"
    if finding.problem == OVERLONG_ACCEPTED:
        return "if it has another length limit, give a --manifest with that limit"
    if finding.problem == SCALE:
        return "one side normalises and the other does not, so set `normalize` alike in both"
    return (
        f"{counted(finding.vectors, 'vector')} differed by no more than rounding, "
        f"which --tolerance {finding.tolerance:g} would pass"
    )


def configuration(policy: PolicyInfo) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in policy.settings.items())
    return f"{policy.spec} ({settings})" if settings else policy.spec
