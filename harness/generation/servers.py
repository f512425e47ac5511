"""From flags to the servers that a sweep compares. Impossible settings are refused here."""

from collections.abc import Sequence

from harness.core.errors import InputError, suggest
from harness.generation.engine import Decoder
from harness.generation.records import PolicyName, Serving
from harness.workloads.generate import check_range

POLICIES: dict[PolicyName, tuple[int, ...]] = {
    "sequential": (1,),
    "static": (8, 32),
    "continuous": (32,),
}
"""Each with the study's batch limits."""
MAX_RETRIES = 20


def plan_servers(
    settings: Serving, policies: Sequence[str] = (), max_batches: Sequence[int] = ()
) -> list[Decoder]:
    """With `long_above`, each batching server comes twice: without pools, then with them."""
    _check(settings)
    for size in max_batches:
        check_range("--max-batch", size, 1, 1e9)
    names = {str(name): name for name in POLICIES}
    servers = []
    for word in dict.fromkeys(policies or names):
        if (policy := names.get(word)) is None:
            raise InputError(f"--policy {word} is unknown here. {suggest(word, names)}")
        batches = policy != "sequential"
        for size in dict.fromkeys(max_batches if batches and max_batches else POLICIES[policy]):
            servers.append(Decoder(policy, size, settings))
            if batches and settings.long_above is not None:
                servers.append(Decoder(policy, size, settings, pools=True))
    for server in servers:
        if server.policy == "continuous" and min(server.pool_slots) < 1:
            raise InputError(
                f"--max-batch {server.max_batch} leaves one of the two pools without a slot. "
                "Give at least 2, and more than --long-slots."
            )
    return servers


def _check(settings: Serving) -> None:
    check_range("--step-ms", settings.step_ms, 0, 1e9)
    check_range("--sequence-ms", settings.sequence_ms, 0, 1e9)
    check_range("--prompt-token-ms", settings.prompt_token_ms, 0, 1e9)
    check_range("--step-ms plus --sequence-ms", settings.step_ms + settings.sequence_ms, 0.001, 1e9)
    check_range("--window-ms", settings.window_ms, 0, 1e9)
    check_range("--max-num-batched-tokens", settings.max_num_batched_tokens, 1, 1e9)
    check_range("--long-above", settings.long_above, 1, 1e9)
    check_range("--long-slots", settings.long_slots, 1, 1e9)
    check_range("--timeout-ms", settings.timeout_ms, 0.001, 1e9)
    check_range("--retries", settings.retries, 0, MAX_RETRIES)
    check_range("--backoff-ms", settings.backoff_ms, 0, 1e9)
    for flag, given, needs, present in (
        ("--long-slots", settings.long_slots, "--long-above", settings.long_above),
        ("--retries", settings.retries, "--timeout-ms", settings.timeout_ms),
        ("--abort-on-timeout", settings.abort_on_timeout, "--timeout-ms", settings.timeout_ms),
        ("--backoff-ms", settings.backoff_ms, "--retries", settings.retries),
    ):
        if given and not present:
            raise InputError(f"{flag} does nothing without {needs}. Give both, or neither.")
    if settings.as_published and settings.timeout_ms is not None:
        raise InputError(
            "--as-published looks ahead, so it would batch a retry before its timeout. "
            "Drop it, or drop --timeout-ms."
        )
