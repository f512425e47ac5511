from typing import Annotated

import typer

from harness.cli import flags, url_options


@flags.grouped
def command(
    *,
    context: typer.Context,
    trace: flags.OptionalTrace = None,
    policies: flags.Policies = None,
    servers: url_options.Servers,
    manifest: Annotated[
        str | None,
        typer.Option(
            "--manifest", metavar="MANIFEST", help=url_options.MANIFEST_HELP, show_default="minilm"
        ),
    ] = None,
    load: flags.Load = 1.0,
    slo: flags.OptionalSlo = None,
    serving: flags.Serving,
    judging: flags.Judging,
    storing: flags.Storing,
    resume: flags.Resume = False,
) -> None:
    """Measure policies, or servers, on a trace, and say which to run.

    With no --policy or --url it compares single, fixed, longest and buckets.
    """
    from harness.analysis.reproduction import POLICIES
    from harness.analysis.summary import Summary
    from harness.cli.planning import carry_out, make_plan, trace_or_resume
    from harness.experiments.bench import Bench
    from harness.experiments.loads import compare_on
    from harness.experiments.study import Study
    from harness.model.manifest import load_manifest

    workload = trace_or_resume(context, trace, resume, storing)
    target = servers.target(context, manifest)
    contract = None if target else load_manifest("minilm" if manifest is None else manifest)
    plan = make_plan(contract, serving, judging, slo)

    def measure(study: Study) -> Summary:
        if target is not None:
            from harness.experiments.remote import Remote

            remote = Remote(target, study.observer.note)
            return compare_on(study, remote, target.urls, workload, load)
        assert contract is not None
        bench = Bench(contract, plan.conditions.threads)
        return compare_on(study, bench, policies or POLICIES, workload, load)

    carry_out("run", plan, storing, measure, resume)
