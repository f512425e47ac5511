"""All that a result rests on, as flat facts: to list, or to set against another result's."""

from collections.abc import Iterator, Mapping

import msgspec

from harness.analysis.runs import method_of
from harness.records.plan import PolicyInfo
from harness.records.result import Result

Facts = dict[tuple[str, str], str]
"""From a topic and a name to a value."""


def facts(result: Result) -> Facts:
    provenance, plan = result.provenance, result.plan
    judging = {
        "repeats": plan.repeats or "auto",
        "seed": plan.seed,
        "objective": plan.objective,
        "min_gain": plan.min_gain,
        **dict(zip(("method", "clock"), method_of(result), strict=True)),
    }
    topics: dict[str, object] = {
        "result": {"kind": result.kind, "basis": result.basis, "created": provenance.created},
        "machine": {
            key: getattr(provenance, key) for key in ("cpu", "cpu_features", "cpus", "system")
        },
        "versions": provenance.versions,
        "manifest": {**(provenance.manifest or {}), "digest": provenance.manifest_digest},
        "cost model": provenance.cost_model,
        "conditions": plan.conditions,
        "plan": judging,
        "limits": plan.limits,
    }
    for number, scenario in enumerate(result.scenarios, 1):
        keys = ("name", "trace", "load", "trace_digest", "inputs_digest", "origin")
        described = {"requests": len(scenario.id)} | {key: getattr(scenario, key) for key in keys}
        topics[f"scenario {number}"] = described
    for number, policy in enumerate(plan.policies):
        source = {"source_sha256": policy.source_sha256, "cost": policy.cost}
        own = {"engine": result.engine_of(number), "workers": policy.workers, "own": policy.variant}
        topics[topic_of(policy)] = {**policy.settings, **source, **own}
    return flat_facts(topics)


def topic_of(policy: PolicyInfo) -> str:
    return f"policy {policy.label}"


def flat_facts(topics: Mapping[str, object]) -> Facts:
    return {
        (topic, name): value
        for topic, tree in topics.items()
        for name, value in _leaves("", msgspec.to_builtins(tree))
    }


def _leaves(name: str, tree: object) -> Iterator[tuple[str, str]]:
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            if key != "format":
                yield from _leaves(f"{name}.{key}" if name else key, branch)
    elif tree not in (None, "", [], ()):
        yield name, _spell(tree)


def _spell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
