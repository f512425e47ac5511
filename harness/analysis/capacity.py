"""The verdict of a capacity search, which keeps its points and none of its trials."""

from harness.analysis.verdict import Verdict
from harness.records.findings import Capacity
from harness.records.result import Result


def capacity_verdict(result: Result, capacity: Capacity) -> Verdict:
    """A challenger wins by the minimum gain, and across its range."""
    policies, prefix = (
        result.plan.policies,
        "Predicted, not measured. " * (result.basis == "predicted"),
    )
    best = max(capacity.policies, key=lambda row: row.rate_per_s or 0, default=None)
    if best is None or best.rate_per_s is None or best.range_per_s is None:
        return Verdict(
            "none_passes", None, f"{prefix}No policy holds the limits at any load tried."
        )
    base, name = capacity.policies[0], policies[0].label
    holds = f"holds the limits up to {best.rate_per_s:,.1f} requests a second"
    if best.workers_needed:
        workers = f"{best.workers_needed} worker{'s' * (best.workers_needed > 1)}"
        holds += f" (so {capacity.target_rate_per_s:g} a second needs {workers})"
    if best is base:
        others = ", and no challenger holds more" if len(policies) > 1 else ""
        return Verdict("keep", policies[0].spec, f"{prefix}Keep {name}: it {holds}{others}.")
    winner = policies[best.policy]
    if base.rate_per_s is None or base.range_per_s is None:
        sentence = f"Adopt {winner.label}: it {holds}, and {name} at no load."
        return Verdict("adopt", winner.spec, prefix + sentence)
    ratio = best.rate_per_s / base.rate_per_s
    against = f"{holds}, {ratio:.2f} times {name}'s"
    (low, high), (base_low, base_high) = best.range_per_s, base.range_per_s
    # An error in cost moves both predictions the same way, so like ends are compared.
    apart = low >= base_high if result.basis == "measured" else low > base_low and high > base_high
    if ratio >= 1 + result.plan.min_gain and apart:
        return Verdict("adopt", winner.spec, f"{prefix}Adopt {winner.label}: it {against}.")
    sentence = f"Inconclusive: {winner.label} {against}, which is too close to tell apart."
    return Verdict("inconclusive", policies[0].spec, prefix + sentence)
