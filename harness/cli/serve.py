"""`serve`: a policy behind OpenAI's and TEI's embedding routes."""

import signal
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import typer

from harness.cli.flags import with_options
from harness.cli.output import remark
from harness.measuring.given_options import checked, complete
from harness.measuring.options import OPTIONS, Options
from harness.report.text import printable
from harness.system.errors import InputError, missing_extra
from harness.system.outputs import own

if TYPE_CHECKING:
    from harness.serving.batcher import Replica

_SET_BY_RESULT = ("policies", "workers", "threads", "batch_timeout_ms")
_ADMISSION = ("max_queue", "max_bulk_queue", "deadline_ms", "drain_ms")


@with_options("serve")
def command(typed: dict[str, Any]) -> None:
    """Serve a policy to OpenAI's clients at /v1/embeddings, and to TEI's at /embed.

    If BATCH_BUDGET_API_KEY is set, callers must send that key.
    """
    options = complete("serve", checked("serve", typed, as_flags=True))
    try:
        from harness.serving.server.lifecycle import serve
    except ModuleNotFoundError as error:
        raise missing_extra("serve", "http") from error

    if (record := options.record) is not None:
        if record.suffix != ".jsonl":
            raise InputError(f"--record {record}: a recording is JSON Lines. Name a .jsonl file.")
        if options.access_log is not None and options.access_log.resolve() == record.resolve():
            raise InputError(f"--record and --access-log both name {record}. Give each its own.")

    def announce(url: str) -> None:
        remark(batcher.cost_model)
        if options.prompt_name is None:
            try:
                batcher.contender.engine.check_prompt(None)
            except InputError as error:
                remark(f"Calls that name no prompt will be refused, as {error}")
        served = f"Serving {batcher.model} with policy {batcher.contender.spec} at {url}"
        is_logging = str(options.access_log) == "-"
        print(printable(served), file=sys.stderr if is_logging else sys.stdout, flush=True)

    with own(record, options.force, flag="--record") if record else nullcontext():
        batcher = _batcher(options, typed)
        if serve(batcher, options, announce, remark) == signal.SIGINT:
            raise typer.Exit(130)


def _batcher(options: Options, typed: dict[str, Any]) -> "Replica":
    from harness.scheduling.specs import split_contender
    from harness.serving.batcher import Replica

    passed_on = (*_ADMISSION, "manifest", "engine", "prompt_name")
    keywords = {name: typed[name] for name in passed_on if name in typed}
    fixed = {name: typed[name] for name in _SET_BY_RESULT if name in typed}
    if options.result is not None:
        for name in fixed:
            raise InputError(
                f"{OPTIONS[name].flag} does not go with --from, which serves what was measured. "
                "Leave one of them out."
            )
        return Replica.from_result(
            options.result, **keywords, warn=lambda warning: remark(f"Warning: {warning}")
        )
    policy = fixed.pop("policies", None)
    for name, value in vars(split_contender(policy)[1]).items() if policy else ():
        if value and name in typed:
            raise InputError(f"--policy {policy} sets {name} too. Leave out {OPTIONS[name].flag}.")
    return Replica(policy, **keywords | fixed)
