import typer

from harness.cli import flags


@flags.grouped
def command(
    *,
    context: typer.Context,
    trace: flags.OptionalTrace = None,
    policies: flags.Policies = None,
    manifest: flags.ManifestName = "minilm",
    load: flags.Load = 1.0,
    slo: flags.OptionalSlo = None,
    serving: flags.Serving,
    judging: flags.Judging,
    storing: flags.Storing,
    resume: flags.Resume = False,
) -> None:
    """Measure policies on a trace, and say which to run.

    With no --policy it compares single, fixed, longest and buckets.
    """
    from harness.analysis.reproduction import POLICIES
    from harness.cli.planning import carry_out, make_plan, trace_or_resume
    from harness.experiments.bench import Bench
    from harness.experiments.loads import compare_on
    from harness.model.manifest import load_manifest

    workload = trace_or_resume(context, trace, resume, storing)
    contract = load_manifest(manifest)
    plan = make_plan(contract, serving, judging, slo)
    rig = Bench(contract, plan.conditions.threads)
    carry_out(
        "run",
        plan,
        storing,
        lambda study: compare_on(study, rig, policies or POLICIES, workload, load),
        resume,
    )
