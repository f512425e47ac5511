from contextlib import nullcontext
from typing import Any

from harness.cli.flags import with_options
from harness.cli.output import Json, output, progress, remark
from harness.measuring.given_options import checked, complete


@with_options("calibrate")
def command(typed: dict[str, Any], as_json: Json = False) -> None:
    """Time the real encoder, and store the cost model that predictions rest on."""
    import msgspec

    from harness.measuring.trials.contender import ContenderResolver
    from harness.report.terminal import show
    from harness.system.messages import Observer
    from harness.system.outputs import own
    from harness.tools.predict.calibrate import calibrate, calibration_blocks, write_cost_model
    from harness.tools.predict.replica_cost import with_replica

    options = complete("calibrate", checked("calibrate", typed, as_flags=True))
    out = options.out
    with own(out, options.force) if out else nullcontext(), output(as_json) as shown:
        lineup = ContenderResolver(
            options.first_manifest, options.threads, engine=options.first_engine
        )
        engine = lineup.engine()
        with progress("Calibrating") as advance:
            observer = Observer(remark, advance)
            lineup.set_cost(engine, model := calibrate(engine, options.duration_s, observer))
            model = with_replica(model, lineup, observer)
        paths = [model.key.path, *([out] if out else [])]
        for path in paths:
            write_cost_model(model, path)
        show(shown.console, calibration_blocks(msgspec.to_builtins(model), list(map(str, paths))))
        shown.document(lambda: model)
