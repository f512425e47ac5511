from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import flags
from harness.cli.output import Force, Json, output, remark
from harness.cli.progress import progress


def command(
    manifest: flags.ManifestName = "minilm",
    threads: flags.Threads = None,
    duration_s: Annotated[
        float, typer.Option(callback=flags.positive, help="About how long to time shapes.")
    ] = 45,
    out: Annotated[
        Path | None, typer.Option(help="Also write the cost model to this file.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Time the real encoder, and store the cost model that predictions rest on."""
    import msgspec

    from harness.core.progress import Observer
    from harness.engine.contender import Lineup
    from harness.experiments.calibrate import calibrate, write_cost_model
    from harness.files.atomic import refuse_to_overwrite
    from harness.report.formats.terminal import show
    from harness.report.sections.calibration import calibration_blocks

    engine = Lineup(manifest, threads).engine()
    if out is not None:
        refuse_to_overwrite(out, force)
    with output(as_json) as shown:
        with progress("Calibrating") as advance:
            model = calibrate(engine, duration_s, Observer(remark, advance))
        paths = [model.key.path, *([out] if out else [])]
        for path in paths:
            write_cost_model(model, path)
        show(shown.console, calibration_blocks(msgspec.to_builtins(model), list(map(str, paths))))
        shown.document(lambda: model)
