"""From a symptom to its mechanism, and the one setting to change next."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from harness.analysis.equality import Excuse
from harness.analysis.findings import Finding
from harness.analysis.metrics import has_slots, left_queue_ns, waits_ms
from harness.analysis.runs import Run
from harness.analysis.starvation import in_bulk
from harness.core.request import NS_PER_MS
from harness.records.plan import PolicyInfo

HIGH_PADDING = 0.3
_BULK_BATCHES = 5

Cause = Literal[
    "one_width", "long_neighbour", "no_company", "overtaken", "behind_bulk", "overload", "any_load",
    "slow_server", "none_accepted", "accepts_overlong", "ranks_otherwise", "on_purpose",
    "not_the_reference", "misplaced", "depends_on_batch", "disrupted",
]  # fmt: skip
Action = Literal[
    "raise", "lower", "without", "lower_wait", "pad_to_longest", "add_bound", "separate_lengths",
    "cut_padding", "cut_padding_first", "pad_less", "oldest", "share_encoder", "let_short_pass",
    "find_idleness", "pause_less", "smaller_batches", "lighter_batches", "threads",
    "workers_or_load", "replicas", "trace_deadline", "server_queue", "policy_queue", "read_log",
    "simulate", "fit_manifest", "agree_limits", "keep_baseline", "check_server", "do_not_ship",
    "unbatch", "check_model", "fix", "fix_unshown", "forget_requests",
]  # fmt: skip


class Remedy(Finding, frozen=True):
    action: Action
    setting: str = ""
    """The flag or the policy's parameter, for an action that names one."""
    otherwise: "Remedy | None" = None


@dataclass(frozen=True)
class Advice:
    policy: str
    symptom: Finding | None
    cause: Finding | Cause
    remedy: Remedy | Excuse


class Padded(Finding, frozen=True):
    share: float
    slots_filled: float | None


class Idling(Finding, frozen=True):
    idle_ms: float
    slots_filled: float | None
    mean_batch_size: float | None


class Starving(Finding, frozen=True):
    class_name: str
    oldest_age_ms: float


class BehindBulk(Finding, frozen=True):
    requests: int
    longest_wait_ms: float


class Backlog(Finding, frozen=True):
    early_wait_ms: float
    late_wait_ms: float


def advise(policy: PolicyInfo, run: Run) -> list[Advice]:
    if not run.trial.batches:
        return []
    bulk = _behind_bulk(policy, run)  # It would explain a starved class, and a backlog too.
    rules = (_padding, _idle_wait) if bulk else (_starved, _padding, _backlog, _idle_wait)
    found = [bulk, *(rule(policy, run) for rule in rules)]
    return [Advice(policy.label, *each) for each in found if each]


def lower_wait(policy: PolicyInfo) -> Remedy:
    setting = next((key for key in policy.settings if "wait" in key or "delay" in key), None)
    return Remedy("lower", setting) if setting else Remedy("lower_wait")


def is_wasteful(run: Run) -> bool:
    return (run.metrics.padding_share or 0) >= HIGH_PADDING


_Found = tuple[Finding, Cause, Remedy] | None


def _padding(policy: PolicyInfo, run: Run) -> _Found:
    if not is_wasteful(run):
        return None
    slots = (run.metrics.slot_occupancy or 0) if has_slots(policy) else None
    symptom = Padded(run.metrics.padding_share or 0, slots)
    if any(batch.layout == "fixed" for batch in run.trial.batches or ()):
        return symptom, "one_width", Remedy("pad_to_longest")
    bounded = "bounds" in policy.settings
    return symptom, "long_neighbour", Remedy("add_bound" if bounded else "separate_lengths")


def _idle_wait(policy: PolicyInfo, run: Run) -> _Found:
    slots, p50_ms = run.metrics.slot_occupancy or 0, run.metrics.completed_only_latency_ms.p50
    if not policy.max_wait_ms or slots > 0.5 or not p50_ms:
        return None
    free_since: dict[int, int] = {}
    idle_ms = []
    for batch in run.trial.batches or ():
        could_ns = max(free_since.get(batch.worker, 0), run.scenario.arrival_ns[min(batch.members)])
        idle_ms.append((batch.dispatch_ns - could_ns) / NS_PER_MS)
        free_since[batch.worker] = batch.end_ns or batch.dispatch_ns
    if fmean(idle_ms) < 0.05 * p50_ms:
        return None
    filled = slots if has_slots(policy) else None
    symptom = Idling(fmean(idle_ms), filled, run.metrics.mean_batch_size)
    return symptom, "no_company", lower_wait(policy)


def _starved(policy: PolicyInfo, run: Run) -> _Found:
    found = run.starvation
    if found is None or not found.starved or found.class_name not in run.metrics.classes:
        return None
    symptom = Starving(found.class_name, run.metrics.classes[found.class_name].oldest_age_ms)
    patient = "patience" in policy.settings
    return symptom, "overtaken", Remedy("lower", "patience") if patient else Remedy("oldest")


def _behind_bulk(policy: PolicyInfo, run: Run) -> _Found:
    bulk, arrival = in_bulk(run.scenario), np.array(run.scenario.arrival_ns)
    left, batches = np.array(left_queue_ns(run.trial)), run.trial.batches or []
    starts = [batch.dispatch_ns for batch in batches if bulk[min(batch.members)]]
    passed = np.searchsorted(starts, left) - np.searchsorted(starts, arrival)
    stuck = ~bulk & (passed >= _BULK_BATCHES)
    if not stuck.any() or policy.spec.startswith("continuous"):
        return None
    symptom = BehindBulk(int(stuck.sum()), float((left - arrival)[stuck].max() / NS_PER_MS))
    return symptom, "behind_bulk", Remedy("share_encoder")


def _backlog(policy: PolicyInfo, run: Run) -> _Found:
    third = len(run.scenario.id) // 3
    if not third or not run.scenario.duration_ns or (run.metrics.utilisation or 0) < 0.9:
        return None
    waits = waits_ms(run.scenario, run.trial)
    early, late = fmean(waits[:third]), fmean(waits[-third:])
    if late < 2 * early or late < 0.1 * run.scenario.duration_ns / NS_PER_MS:
        return None
    remedy = Remedy("cut_padding_first") if is_wasteful(run) else Remedy("raise", "--workers")
    return Backlog(early, late), "overload", remedy
