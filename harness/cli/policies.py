"""`policies`: the list of policies that have names."""

from harness.cli.output import Json, output


def command(as_json: Json = False) -> None:
    """List the policies that --policy knows by name, with their parameters."""
    from harness.report.text import say
    from harness.scheduling.loading import catalogue

    with output(as_json) as out:
        entries = catalogue()
        for entry in entries:
            say(out.console, entry.name, "bold")
            say(out.console, f"  {entry.summary}")
            defaults = ",".join(f"{name}={value}" for name, value in entry.parameters.items())
            say(out.console, f"  {defaults}", "dim")
        say(
            out.console,
            "Set parameters as in buckets:bounds=16/64/256,max_batch=16, and name a policy of your "
            "own as FILE.py:CLASS.",
        )
        out.document(lambda: {"format": 1, "policies": entries})
