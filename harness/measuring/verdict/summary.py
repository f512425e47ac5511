"""All that can be said of a stored result. Every table, chart and document starts here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.measuring.metrics.objective import Objective
from harness.measuring.metrics.runs import Run, runs_of
from harness.measuring.records.result import Part, PolicyInfo, Result, Scenario
from harness.measuring.verdict.comparison import compare, model_error_of
from harness.measuring.verdict.gates import Check, correctness_checks, failures, timing_checks
from harness.measuring.verdict.ranking import Answer, Assessment, decide
from harness.report.chart import Chart, Look
from harness.report.page import Fields, Gallery, Place, Section
from harness.scheduling.specs import split_spec
from harness.tool_table import TOOLS, tool_module

_LONG_LABEL = 30
_CORE_TOOLS = {
    "reproduce": "harness.measuring.display.article",
    "verify": "harness.measuring.display.vectors",
}
"""Two of the core's commands add to their results as a tool does."""


def _nothing(*_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Tool:
    """What a job adds to the verdict and the report of each result that it has a part in."""

    parts: Sequence[Part[Any]] = ()
    shared_checks: Callable[[Result, Sequence[Run]], Iterable[Check]] = _nothing
    """Those that judge the result as a whole."""
    checks: Callable[[Result, int, Sequence[Run]], Iterable[Check]] = _nothing
    """For one policy. A check takes the place of a usual one that has its name."""
    compares: bool = True
    """False where the usual comparisons with the baseline, and their tables, do not apply."""
    decide: Callable[[Result, Sequence[Assessment]], Answer] | None = None
    explain: "Callable[[Summary], Fields] | None" = None
    next_steps: "Callable[[Summary], list[Advice]] | None" = None
    """Each of these three takes the place of the usual one."""
    amend: "Callable[[Summary, Fields], Fields]" = lambda _, told: told
    """Changes the five fields, whoever made them."""
    falls_short: "Callable[[Summary], object]" = lambda _: False
    """Whether the choice, though it won, is not enough."""
    warnings: "Callable[[Summary], Iterable[Caveat]]" = _nothing
    sections: "Sequence[Section[Summary]]" = ()
    """They follow the first table."""
    closing: "Sequence[Section[Summary]]" = ()
    """They come last, just before the verdict."""
    charts: "Callable[[Summary, list[Look]], Iterable[Chart]]" = _nothing
    gallery: "Callable[[Summary], Gallery] | None" = None
    """In place of all the usual charts."""
    document: "Callable[[Summary], dict[str, Any]]" = lambda _: {}
    """Its keys of `--json`. One whose value is None is left out."""
    columns: Callable[[Result, Run], dict[str, Any]] = lambda _result, _run: {}
    """What it adds to each row of `runs()`, `batches()` and `requests()`."""
    reproducer: Callable[[Result], str | None] = lambda _: None


@dataclass(frozen=True)
class Advice:
    """The field names are the keys of `--json`. Each of the last three is a clause."""

    policy: str
    symptom: str
    mechanism: str
    change: str


@dataclass(frozen=True)
class Caveat:
    """A warning: its cause, and its remedy."""

    text: str
    place: Place = Place.TERMINAL | Place.VERDICT
    """By default it stands beside the verdict, which it weakens."""


@dataclass(frozen=True)
class Summary:
    result: Result
    tools: list[Tool]
    contenders: list[Assessment]
    """In the plan's order: the baseline first."""
    shared_checks: list[Check]
    answer: Answer
    folder: Path | None = None
    """Where the result is, for the commands that a report prints."""

    @property
    def verifies(self) -> bool:
        """It judges vectors alone, and no timing."""
        return self.result.kind == "verify"

    @property
    def compares(self) -> bool:
        return bool(self.result.trials) and all(tool.compares for tool in self.tools)

    @property
    def loads(self) -> dict[int, Scenario]:
        """By their places among the scenarios."""
        return {n: each for n, each in enumerate(self.result.scenarios) if each.role == "load"}

    @property
    def objective(self) -> Objective:
        return Objective.parse(self.result.plan.objective)

    @property
    def labels(self) -> list[str]:
        return [contender.label for contender in self.contenders]

    @property
    def chosen(self) -> int | None:
        """The place in the plan of the contender that the verdict names."""
        return self.answer.chosen.number if self.answer.chosen else None

    @property
    def failed(self) -> bool:
        """A vector was wrong, or no policy passed the gates: exit status 1."""
        if self.verifies:
            return any(contender.failures for contender in self.contenders)
        wrong = any(contender.has_wrong_vectors for contender in self.contenders)
        return wrong or self.answer.decision == "none_passes"

    def at(self, scenario: int) -> list[Assessment]:
        """Each contender that ran it, with those runs alone."""
        return [replace(e, runs=runs) for e in self.contenders if (runs := e.runs_at(scenario))]


def tools_of(result: Result) -> list[Tool]:
    """That of the command that made it, and then those that added to it."""
    own = [name for name, entry in TOOLS.items() if entry.command == result.kind]
    others = [name for name, entry in TOOLS.items() if entry.keys.keys() & result.parts.keys()]
    core = [import_module(_CORE_TOOLS[result.kind])] if result.kind in _CORE_TOOLS else []
    modules = [tool_module(f"{name}.report") for name in dict.fromkeys(own + others)]
    return [module.TOOL for module in core + modules]


def _names(policies: Sequence[PolicyInfo]) -> list[str]:
    classes = [split_spec(each.spec)[0] for each in policies]
    return [
        name if len(each.label) > _LONG_LABEL and classes.count(name) == 1 else each.label
        for each, name in zip(policies, classes, strict=True)
    ]


def summarise(
    result: Result, runs: Sequence[Run] | None = None, folder: Path | None = None
) -> Summary:
    """Judge a result. `runs` saves assessing its trials again, where the caller already has."""
    plan, tools = result.plan, tools_of(result)
    runs = runs_of(result, result.trials) if runs is None else runs
    own = [[run for run in runs if run.trial.policy == n] for n in range(len(plan.policies))]
    compares, error = all(tool.compares for tool in tools), model_error_of(result)
    contenders, names = [], _names(plan.policies)
    for number, info in enumerate(plan.policies):
        checks = correctness_checks(result, number, own[number])
        checks += [check for tool in tools for check in tool.checks(result, number, own[number])]
        checks += [] if result.kind == "verify" else timing_checks(plan.limits, own[number])
        checks = list({check.name: check for check in checks}.values())
        comparison = compare(plan, own[number], own[0], error) if number and compares else None
        contenders.append(Assessment(number, info, names[number], own[number], checks, comparison))
    shared = [check for tool in tools for check in tool.shared_checks(result, runs)]
    answer = next((t.decide for t in reversed(tools) if t.decide), decide)(result, contenders)
    if failures(shared) and all(each.timed_runs for each in contenders):
        answer = Answer("none_passes", answer.ranking, None)
    return Summary(result, tools, contenders, shared, answer, folder)
