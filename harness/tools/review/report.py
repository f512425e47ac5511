"""The checks that only a review makes, and its criterion for rolling back.

A review disrupts requests on purpose, and a request's ID says which part it plays.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from harness.measuring.metrics.objective import latency_limits
from harness.measuring.metrics.runs import Run, ending
from harness.measuring.records.result import Result
from harness.measuring.verdict.coverage import Coverage, Obstacle, Topic, probe_coverage
from harness.measuring.verdict.gates import GATES, PROBES, Check, answered
from harness.measuring.verdict.summary import Summary, Tool
from harness.report.page import Block, Place, Section, Sentence
from harness.report.text import joined, per_second
from harness.scheduling.request import WORKER_DIED, Outcome
from harness.system.messages import counted

DISRUPTED, DRAINED, KILLED = "disruptions", "the drain", "a worker's death"
"""The names of the traces."""
BEFORE_THE_DRAIN = 4
"""So many requests come early enough to be served."""
_DISRUPTIONS: dict[Topic, tuple[str, Outcome]] = {
    "cancellation": ("cancellation", Outcome.CANCELLED),
    "deadlines": ("deadlines", Outcome.EXPIRED),
    "worker_death": ("a worker's death", Outcome.FAILED),
    "drain": ("the drain", Outcome.UNFINISHED),
}
"""Each one's check as `--json` names it, and how the requests that it strikes should end."""


def _provenance(result: Result) -> Check:
    provenance, policies = result.provenance, result.plan.policies
    manifest, trace = provenance.manifest or {}, result.scenarios[0].trace_digest
    model, tokenizer = (manifest.get(key, {}).get("sha256") for key in ("model", "tokenizer"))
    wanted = {
        "the model's digest": model,
        "the tokenizer's digest": tokenizer,
        "the truncation rule": manifest.get("overlong"),
        "trace digests": all(s.trace_digest and s.inputs_digest for s in result.scenarios),
        "dependency versions": provenance.versions.get("onnxruntime"),
        "the CPU": provenance.cpu,
        "each policy's source": all(policy.source_sha256 for policy in policies),
    }
    if missing := [item for item, value in wanted.items() if not value]:
        return Check(1, "provenance", False, f"the result lacks {joined(missing)}")
    engine = f"{provenance.engine} {provenance.versions.get(provenance.engine, '')}".strip()
    told = f"model {model[:8]}, tokenizer {tokenizer[:8]}, trace {trace[:8]}, {engine}"
    return Check(1, "provenance", True, f"{told}, {provenance.cpu}")


def _coverage(result: Result, runs: Sequence[Run]) -> Check:
    check, labels = partial(Check, 2, "coverage"), [each.label for each in result.plan.policies]
    loads = {n: s for n, s in enumerate(result.scenarios) if s.role == "load"}
    wanted = {
        (n, p): f"{label} at {s.name}" for n, s in loads.items() for p, label in enumerate(labels)
    }
    timed = [run for run in runs if run.scenario.role == "load"]
    ran = {(run.trial.scenario, run.trial.policy) for run in timed}
    valid = [(run.trial.scenario, run.trial.policy) for run in timed if run.valid]
    if gaps := [name for slot, name in wanted.items() if slot not in ran]:
        return check(False, f"these have not run: {', '.join(gaps)}")
    if len({scenario.inputs_digest for scenario in loads.values()}) > 1:
        return check(False, "the loads did not have the same inputs")
    if unseen := sorted(ran.difference(valid)):
        return check(None, f"no trial of {wanted[unseen[0]]} is valid, so it is not shown")
    names = [scenario.name for scenario in loads.values()]
    told = f"{joined(labels)} ran on the same requests at {joined(names)}"
    return check(True, told, [f"{len(valid)} of {len(timed)} trials are valid"])


def _disruption(topic: Topic, runs: Sequence[Run]) -> Iterator[Check]:
    """It passes only if some request was struck, and every bystander is seen to be served."""
    name, intended = _DISRUPTIONS[topic]
    tally: Counter[str] = Counter()
    harmed, doubtful = [], 0
    for run in runs:
        if run.scenario.role != "check" or run.scenario.trace not in (DISRUPTED, DRAINED, KILLED):
            continue
        for request, outcome, reason in zip(
            run.scenario.id, run.trial.outcome, run.trial.reason, strict=True
        ):
            own, _, place = request.rpartition("-")
            if own != topic:
                continue
            is_target = int(place) > BEFORE_THE_DRAIN if topic == "drain" else int(place) % 2 == 1
            is_target = reason == WORKER_DIED if topic == "worker_death" else is_target
            if is_target and outcome is intended:
                tally["struck"] += 1
            elif outcome is Outcome.COMPLETED:
                tally["too quick to be affected" if is_target else "served"] += 1
            else:
                tally[ending(outcome, reason)] += 1
                # A slow machine, or a policy's own limit on its queue, is no fault of its logic.
                if reason == WORKER_DIED or (topic == "drain" and reason != "queued"):
                    doubtful += not is_target
                elif outcome is not Outcome.REJECTED:
                    harmed.append(request)
    struck, served = tally.pop("struck", 0), tally.pop("served", 0)
    rest = [f"{count:,} {how}" for how, count in tally.items()]
    if harmed:
        told = f"{counted(len(harmed), 'request')} got no vector, first {harmed[0]}"
        yield Check(3, name, False, told, rest)
    elif struck or served or rest:
        told = f"{struck:,} {intended} as intended, and {served:,} completed beside them"
        yield Check(3, name, True if struck and served and not doubtful else None, told, rest)


def _checks(_result: Result, _policy: int, runs: Sequence[Run]) -> Iterator[Check]:
    yield answered([run for run in runs if run.scenario.trace == PROBES])
    for topic in _DISRUPTIONS:
        yield from _disruption(topic, runs)


def _topics(summary: Summary) -> Coverage:
    tried: dict[Topic, Obstacle | None] = {}
    for topic, (name, _) in _DISRUPTIONS.items():
        if seen := [c.passed for each in summary.contenders for c in each.checks if c.name == name]:
            is_shown = len(seen) == len(summary.contenders) and None not in seen
            tried[topic] = None if is_shown else "never_happened"
    return probe_coverage(summary, tried)


def rollback(summary: Summary) -> str:
    """When to leave the chosen policy, and for which: the baseline, unless that fails too."""
    answer, limits = summary.answer, summary.result.plan.limits
    if answer.chosen is None:
        return "No policy passes, so there is nothing to release or to roll back to."
    triggers = ["any vector fails `verify`"]
    if limits is not None:
        share = f"over {limits.error_budget:.2%} of requests are"
        triggers.append(f"{share if limits.error_budget else 'any request is'} lost")
    triggers += [
        f"the {each.words} exceeds {ms:g} ms" for each, ms in latency_limits(limits).items()
    ]
    when = f"if {', or '.join(triggers)}"
    for each in (summary.contenders[0], *answer.ranking):
        if each is not answer.chosen and not each.failures:
            settings = ", ".join(f"{key}={value}" for key, value in each.info.settings.items())
            verb = "Fall back" if each.number else "Roll back"
            return f"{verb} to {each.info.spec}{f' ({settings})' if settings else ''} {when}."
    return f"No other policy passes, so none is fit to roll back to. Shed load, or stop, {when}."


def _release(summary: Summary) -> Iterator[Block]:
    """The four gates of the policy to run, or else of the best, and its way back."""
    contender, told = summary.answer.chosen or summary.answer.ranking[0], []
    for gate, name in GATES.items():
        seen = {c.passed for c in (*summary.shared_checks, *contender.checks) if c.gate == gate}
        status = "FAIL" if False in seen else "pass" if True in seen else "not shown"
        told.append(f"{name} {status}")
    yield Sentence(f"Gates for {contender.label}: {', '.join(told)}.")
    yield Sentence(rollback(summary))


def _loads(summary: Summary) -> Iterator[Block]:
    rates = [f"{each.name} is {per_second(each.rate_per_s)}" for each in summary.loads.values()]
    yield Sentence(f"In requests a second, {joined(rates)}.", "note")


TOOL = Tool(
    shared_checks=lambda result, runs: [_provenance(result), _coverage(result, runs)],
    checks=_checks,
    sections=[
        Section(_loads, Place.FIRST_SCREEN),
        Section(lambda summary: _topics(summary).blocks(), Place.TERMINAL | Place.SUMMARY),
    ],
    closing=[Section(_release, Place.TERMINAL | Place.VERDICT)],
    document=lambda summary: {"rollback": rollback(summary), **_topics(summary).document()},
)
