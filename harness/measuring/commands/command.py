"""From keywords to a finished, stored experiment. The command line and Python both come here."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import update_wrapper
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness.measuring.commands.experiment import Experiment
from harness.measuring.commands.result import ExperimentResult
from harness.measuring.display.exports import write_report
from harness.measuring.given_options import as_typed, checked, complete, given_in, taken_by
from harness.measuring.metrics.objective import Objective
from harness.measuring.options import OPTIONS, Options
from harness.measuring.records.result import Plan, Result
from harness.measuring.records.store import FILE_NAME, REPRODUCER, read_result, result_folder
from harness.measuring.verdict.summary import Summary
from harness.model.manifest import Manifest
from harness.model.model import load_manifest
from harness.scheduling.limits import read_limits
from harness.scheduling.specs import spec_of
from harness.scheduling.trial import Conditions
from harness.system.checks import JSON
from harness.system.engine_names import engine_name
from harness.system.errors import InputError
from harness.system.messages import Observer, without_flags
from harness.system.outputs import write_atomically
from harness.tool_table import tool_module
from harness.traces.trace import Trace, open_trace

_SPELLERS: dict[str, Callable[[Any], str]] = {"--policy": spec_of, "--engine": engine_name}
_OF_OUTPUT = {"--out": True, "--force": False, "--json": False, "--full": False}
"""Flags that leave an experiment as it is, and whether each takes a value."""


class Command:
    """Makes a function of keywords from a job that is named as its command is."""

    def __init__(
        self,
        job: Callable[[Experiment, Options], Summary],
        is_whole: Callable[[Result], bool] | None = None,
    ) -> None:
        """With `is_whole`, the same command goes on from a result of its own that is not."""
        update_wrapper(self, job)
        self._job, self._is_whole = job, is_whole
        self._kind = job.__name__
        only, declared = inspect.Parameter.KEYWORD_ONLY, taken_by(self._kind).values()
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(each.name, only, default=each.default) for each in declared]
        )

    def __call__(self, **keywords: Any) -> ExperimentResult:
        return self.carry_out(keywords, Observer(lambda note: print(note, file=sys.stderr)))

    def carry_out(
        self, keywords: Mapping[str, Any], observer: Observer, words: list[str] | None = None
    ) -> ExperimentResult:
        """`words` is the command as it was typed."""
        if "vary" in keywords:
            keywords = {**keywords, "vary": as_typed(keywords["vary"])}
        kind, given = self._kind, checked(self._kind, keywords, as_flags=True)
        words = ["batch-budget", *(words or [kind, *_as_flags(keywords)])]
        earlier, force = self._earlier(given, words), given.get("force", False)
        with result_folder(given.get("out"), kind, force, bool(earlier)) as folder:
            return self._into(folder, given, observer, words, earlier)

    def _earlier(self, given: Mapping[str, Any], words: list[str]) -> Result | None:
        """Find the interrupted result in --out that this command is to finish."""
        out = given.get("out")
        if given.get("resume"):
            if out is None:
                raise InputError("--resume needs --out, with the folder of the interrupted result.")
            stored = read_result(out)
            if stored.kind != self._kind or not (given_in(stored) | {**given}).get("trace"):
                raise InputError(f"{out} holds no `{self._kind}` result. Check --out.")
            return stored
        if out and self._is_whole and not given.get("force"):
            with suppress(InputError):
                stored = read_result(out)
                same = without_flags(stored.command, _OF_OUTPUT) == without_flags(words, _OF_OUTPUT)
                return stored if same and not self._is_whole(stored) else None
        return None

    def _into(
        self,
        folder: Path,
        given: dict[str, Any],
        observer: Observer,
        words: list[str],
        earlier: Result | None,
    ) -> ExperimentResult:
        kind, stored = self._kind, earlier if given.get("resume") else None
        if kind == "simulate" and given.get("vary"):
            given.setdefault("repeats", 1)
        given = (given_in(stored) if stored else {}) | given
        options = complete(kind, given)
        plan = _plan(options, stored)
        experiment = Experiment(kind, words, plan, folder, observer, earlier, given)
        try:
            summary = dataclasses.replace(self._job(experiment, options), folder=folder)
        except KeyboardInterrupt:
            if "resume" in taken_by(kind) and (folder / FILE_NAME).exists():
                observer.note(
                    f"Interrupted. Finish it with: batch-budget {kind} --resume --out {folder}"
                )
            elif self._is_whole and (folder / FILE_NAME).exists():
                observer.note(f"Interrupted. The same command, with --out {folder}, finishes it.")
            raise
        paths = {"result": folder}
        if options.vary or summary.failed or kind not in ("verify", "simulate"):
            paths["report"] = folder / "report.html"
            write_report(summary, paths["report"])
        for script in filter(None, (tool.reproducer(summary.result) for tool in summary.tools)):
            paths["reproducer"] = folder / REPRODUCER
            write_atomically(paths["reproducer"], script.encode())
        return ExperimentResult(summary, paths)


def manifest_of(options: Options) -> Manifest:
    return load_manifest(options.first_manifest, options.first_engine)


def retrieval_task(options: Options, manifest: Manifest) -> Any:
    """What --retrieval asks for, read now so that a mistake shows early. None without it."""
    if options.retrieval is None:
        return None
    return tool_module("retrieval.scoring").read_task(options, manifest)


def trace_of(options: Options) -> Trace:
    return open_trace(options.trace, options.encoding)


def _plan(options: Options, stored: Result | None) -> Plan:
    """With no policies yet: a runner describes those."""
    Objective.parse(options.objective)
    threads = options.threads or (
        1 if options.urls or options.function else manifest_of(options).threads
    )
    conditions = {
        name: getattr(options, name)
        for name in Conditions.__struct_fields__
        if getattr(options, name, None) is not None
    }
    return Plan(
        policies=(),
        conditions=replace(Conditions(**conditions), threads=threads),
        repeats=options.repeats if isinstance(options.repeats, int) else None,
        budget_s=options.budget_s or (600 if options.repeats else 120),
        least_rounds=1 if options.repeats else 3,
        interleave=options.interleave,
        seed=options.seed,
        objective=options.objective,
        min_gain=options.min_gain,
        limits=read_limits(options.slo) if options.slo else stored.plan.limits if stored else None,
    )


def _as_flags(keywords: Mapping[str, Any]) -> list[str]:
    words = []
    for keyword, given in keywords.items():
        flag = OPTIONS[keyword].flag if keyword in OPTIONS else f"--{keyword.replace('_', '-')}"
        given = JSON.accept(given) if keyword == "request" and given is not None else given
        for value in given if isinstance(given, list | tuple) else [given]:
            if keyword in ("function", "reference", "refusal") and callable(value):
                words += [flag, tool_module("blackbox.function").name_of(value)]
            elif keyword == "interleave":
                words += [] if value or value is None else ["--no-interleave"]
            elif value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, _SPELLERS.get(flag, str)(value)]
    return words
