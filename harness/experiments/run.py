"""Policies, or servers, measured on one trace at one load."""

from collections.abc import Sequence

from harness.analysis.reproduction import POLICIES
from harness.analysis.summary import Summary
from harness.core.policy import Policy
from harness.experiments.command import Command, manifest_of, trace_of
from harness.experiments.experiment import Experiment
from harness.experiments.loads import at_own_load
from harness.experiments.runners.base import Runner
from harness.experiments.runners.model import ModelRunner
from harness.experiments.sweep import sweep
from harness.options.declared import Options
from harness.workloads.trace import Trace


@Command
def run(experiment: Experiment, options: Options) -> Summary:
    """Measure policies, or servers, on a trace, and say which to run."""
    trace = trace_of(options)
    if options.urls:
        from harness.experiments.runners.server import ServerRunner

        servers = ServerRunner(options, experiment.observer.note)
        return run_on(experiment, servers, options.urls, trace, options.load)
    runner = ModelRunner(experiment.lineup(manifest_of(options)))
    if options.vary:
        return sweep(experiment, options, trace, lambda: runner)
    return run_on(experiment, runner, options.policies or POLICIES, trace, options.load)


def run_on(
    experiment: Experiment, runner: Runner, specs: Sequence[str | Policy], trace: Trace, load: float
) -> Summary:
    experiment = experiment.with_policies(runner, specs)
    return experiment.conduct(runner, [at_own_load(experiment, runner, trace, load)])
