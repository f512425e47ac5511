"""What the real bench and the simulator share: a manifest, and policies loaded from their specs."""

from collections.abc import Sequence
from functools import cached_property

import msgspec

from harness.core.policy import Policy
from harness.experiments.provenance import provenance
from harness.experiments.rig import labels
from harness.model.cost import CostModel
from harness.model.manifest import Manifest
from harness.model.tokenizer import Tokenizer
from harness.policies.spec import load_policy, settings_of, source_digest, takes_cost
from harness.records.plan import PolicyInfo
from harness.records.result import Provenance


class LocalRig:
    def __init__(self, manifest: Manifest, cost: CostModel | None) -> None:
        self.manifest = manifest
        self.cost = cost

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.manifest)

    def policy(self, spec: str) -> Policy:
        return load_policy(spec, self.cost)

    def provenance(self) -> Provenance:
        return provenance(self.manifest, msgspec.json.decode(msgspec.json.encode(self.cost)))

    def resume(self, stored: Provenance) -> None:
        """Policies go on with the cost model that they began with, whatever is in the cache now."""
        self.cost = msgspec.convert(stored.cost_model, CostModel | None)

    def describe(self, specs: Sequence[str]) -> tuple[PolicyInfo, ...]:
        handed = f"calibrated {self.cost.created}" if self.cost else "positions"
        return tuple(
            PolicyInfo(
                spec=spec,
                label=label,
                settings=settings_of(policy),
                max_batch=policy.max_batch,
                max_wait_ms=policy.max_wait_ms,
                source_sha256=source_digest(policy),
                cost=handed if takes_cost(type(policy)) else None,
            )
            for spec, label, policy in zip(
                specs, labels(specs), map(self.policy, specs), strict=True
            )
        )
