"""Advice and next steps: the symptom, its mechanism, and the change to make."""

from dataclasses import dataclass

from harness.analysis import advice as found
from harness.analysis.equality import Excuse
from harness.analysis.findings import Finding
from harness.analysis.gates import Check
from harness.analysis.remedies import Found, Injected, Late, Lost
from harness.core.request import QUEUE_FULL, TOO_MANY_INPUTS, Outcome
from harness.core.words import counted
from harness.report.words import checks, verification

_CAUSES: dict[found.Cause, str] = {
    "one_width": "each batch is stretched to one width",
    "long_neighbour": "short requests are stretched to a long neighbour's length",
    "no_company": "lanes wait for company that does not come",
    "overtaken": "later arrivals keep overtaking it",
    "behind_bulk": "they queue behind a bulk call",
    "overload": "work arrives faster than the workers clear it",
    "any_load": "that happens even at the lowest load tried, so more replicas would not help",
    "slow_server": "the server answers too slowly at this load",
    "none_accepted": "no request was accepted",
    "accepts_overlong": "it accepts more tokens than the manifest allows",
    "ranks_otherwise": "its vectors rank passages otherwise than the baseline's",
    "on_purpose": "it may be doing this on purpose",
    "not_the_reference": "its answers are not those of the reference",
    "misplaced": "vectors go to the wrong requests",
    "depends_on_batch": "a vector changes with the batch that it runs in",
    "disrupted": "requests beside one that ended early were never served",
}
_ACTIONS: dict[found.Action, str] = {
    "raise": "raise {}",
    "lower": "lower {}",
    "without": "run without {}",
    "lower_wait": "lower the wait",
    "pad_to_longest": "pad to the longest member: longest",
    "add_bound": "add a bound to `bounds`, between the common lengths",
    "separate_lengths": "keep unlike lengths apart (buckets), or pack them (packed)",
    "cut_padding": "cut the padding: keep unlike lengths apart (buckets), or pack them (packed)",
    "cut_padding_first": "cut the padding first",
    "pad_less": "cut the padding (buckets or packed)",
    "oldest": "serve the oldest once it is overdue",
    "share_encoder": "share the encoder between calls: --policy continuous",
    "let_short_pass": "let short requests pass long ones (--policy continuous), or raise --workers",
    "find_idleness": "find out why a worker stays idle while requests wait; a late driver is one "
    "cause",
    "pause_less": "lower patience, or raise --workers",
    "smaller_batches": "make the batches smaller: lower {}",
    "lighter_batches": "lower {}, in case a batch ran out of memory or time",
    "threads": "raise --threads or the limit, since even alone such a request takes that long",
    "workers_or_load": "raise --workers, or lower the load",
    "replicas": "lower the load, or add replicas",
    "trace_deadline": "raise deadline_ms in the trace",
    "server_queue": "raise the server's limit on its queue",
    "policy_queue": "raise the policy's max_open",
    "read_log": "read the server's log, and lower the load if it was shedding requests",
    "simulate": "run `simulate` with the same trace and limits, to find the requests at fault",
    "fit_manifest": "give texts that fit the manifest, or let it truncate",
    "agree_limits": "make the two limits agree",
    "keep_baseline": "keep the baseline",
    "check_server": "check that the manifest names the server's model, then turn its batching off "
    "and verify again",
    "check_model": "check that the reference has its model, pooling and prefix",
    "fix": "run the reproducer, fix the batcher until that passes, and verify again",
    "fix_unshown": "look at those requests of the trace, since made-up texts do not show it",
    "forget_requests": "let the policy decide from what is waiting, and not from its own count",
    "do_not_ship": "do not ship it; `verify` lists each such request",
    "unbatch": "run one text at a time (single), or use a manifest that batching cannot affect",
}


@dataclass(frozen=True)
class Told:
    """The field names are the keys of `--json`."""

    policy: str
    symptom: str
    mechanism: str
    change: str


def tell(advice: found.Advice) -> Told:
    return Told(advice.policy, _symptom(advice.symptom), _cause(advice.cause), _do(advice.remedy))


def _symptom(finding: Finding | None) -> str:
    match finding:
        case Check():
            return checks.symptom(finding)
        case Found(defect):
            return verification.meaning(defect)
        case found.Padded(share, slots):
            filled = "" if slots is None else f", with {slots:.0%} of slots filled"
            return f"{share:.0%} of positions are padding{filled}"
        case found.Idling(idle_ms, slots, size):
            how = (
                f"hold {size:.1f} requests on average" if slots is None else f"are {slots:.0%} full"
            )
            return f"batches {how}, yet each idles a worker for {idle_ms:.1f} ms"
        case found.Starving(name, age_ms):
            return f"class {name} starves, to an age of {age_ms:,.0f} ms"
        case found.BehindBulk(requests, wait_ms):
            return f"{counted(requests, 'request')} of small calls waited up to {wait_ms:,.0f} ms"
        case found.Backlog(early, late):
            return f"the backlog grows: the mean wait rose from {early:,.0f} to {late:,.0f} ms"
    return checks.breach(finding) if finding else "it misses the limits"


def _cause(finding: Finding | found.Cause) -> str:
    match finding:
        case str():
            return _CAUSES[finding]
        case Found(_, case):
            return f"it is set off by {verification.cause(case)}" if case else "it needs your texts"
        case Injected(injection):
            return f"--inject {injection} broke the pipeline on purpose"
        case Late(part, share, injected):
            fault = ", with a fault injected" if injected else ""
            return f"its late requests spent {share:.0%} of their time {part}{fault}"
        case Lost(count=1):
            return f"request {finding.first_id} {_fate(finding)}"
        case Lost(count=count, first_id=first):
            return f"{counted(count, 'request')} (the first is {first}) {_fate(finding)}"
    raise NotImplementedError(finding)


def _fate(lost: Lost) -> str:
    if lost.outcome is Outcome.EXPIRED:
        return "expired at the deadline"
    if lost.reason == QUEUE_FULL:
        return "met a full queue"
    if lost.reason == TOO_MANY_INPUTS:
        return "came in a call of more texts than it takes at once"
    if lost.outcome is Outcome.UNFINISHED:
        return "had not finished when the replay ended"
    verb = "" if lost.outcome is Outcome.FAILED else "got "
    fault = " under the injected fault" if lost.fault_injected else ""
    return f"{verb}{ending(lost.outcome, lost.reason)}{fault}"


def ending(outcome: str, reason: str | None) -> str:
    return outcome + (f" ({reason.replace('_', ' ')})" if reason else "")


def _do(remedy: found.Remedy | Excuse) -> str:
    if isinstance(remedy, Excuse):
        return checks.excuse(remedy)
    otherwise = f", or else {_do(remedy.otherwise)}" if remedy.otherwise else ""
    return _ACTIONS[remedy.action].format(remedy.setting) + otherwise
