"""Policies, or servers, measured on one trace at one load."""

from collections.abc import Sequence
from typing import cast

from harness.measuring.commands.command import Command, manifest_of, trace_of
from harness.measuring.commands.experiment import Experiment, at_own_load
from harness.measuring.display.article import POLICIES
from harness.measuring.options import Options
from harness.measuring.trials.model_runner import ModelRunner
from harness.measuring.trials.runner import Runner
from harness.measuring.verdict.summary import Summary
from harness.scheduling.policy import Policy
from harness.tool_table import tool_module
from harness.traces.trace import Trace


@Command
def run(experiment: Experiment, options: Options) -> Summary:
    """Measure policies, or servers, on a trace, and say which to run."""
    trace = trace_of(options)
    if options.urls:
        servers = tool_module("blackbox.runner").ServerRunner(options, experiment.observer.note)
        return run_on(experiment, servers, options.urls, trace, options.load)
    runner = ModelRunner(experiment.lineup(manifest_of(options)))
    if options.vary:
        return cast(
            Summary, tool_module("sweep.run").sweep(experiment, options, trace, lambda: runner)
        )
    return run_on(experiment, runner, options.policies or POLICIES, trace, options.load)


def run_on(
    experiment: Experiment, runner: Runner, specs: Sequence[str | Policy], trace: Trace, load: float
) -> Summary:
    experiment = experiment.with_policies(runner, specs)
    return experiment.conduct(runner, [at_own_load(experiment, runner, trace, load)])
