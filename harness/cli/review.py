import typer

from harness.cli import flags
from harness.core.errors import InputError


@flags.grouped
def command(
    *,
    context: typer.Context,
    trace: flags.OptionalTrace = None,
    slo: flags.OptionalSlo = None,
    policies: flags.Policies = None,
    manifest: flags.ManifestName = "minilm",
    retrieval: flags.RetrievalFile = None,
    serving: flags.Serving,
    judging: flags.Judging,
    storing: flags.Storing,
    resume: flags.Resume = False,
) -> None:
    """Take policies through the four release gates, at three loads.

    The baseline (single, unless --policy is given), longest, fixed and buckets always take part.
    """
    from harness.cli.planning import carry_out, make_plan, trace_or_resume
    from harness.experiments.bench import Bench
    from harness.experiments.retrieval import read_task
    from harness.experiments.review import review
    from harness.model.manifest import load_manifest

    workload = trace_or_resume(context, trace, resume, storing)
    if slo is None:
        raise InputError(f"--slo is missing. {flags.SLO_HELP}")
    contract = load_manifest(manifest)
    plan = make_plan(contract, serving, judging, slo)
    bench, task = Bench(contract, plan.conditions.threads), read_task(retrieval)
    carry_out(
        "review",
        plan,
        storing,
        lambda study: review(study, bench, policies or [], workload, task),
        resume,
    )
