"""The commands that prepare a model and a policy: `manifest init`, `calibrate`, `policies`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from harness.cli.flags import flag, with_options
from harness.cli.output import Force, Json, output, progress, remark
from harness.measuring.given_options import checked, complete
from harness.report.text import say

app = typer.Typer(help="Write a manifest: a model's exact files and settings.")


@app.command()
def init(
    model: Annotated[str, typer.Argument(help="A Hugging Face repository, or a model's folder.")],
    out: Annotated[
        Path | None, flag("The manifest to write.", show_default="the model's name + .toml")
    ] = None,
    revision: Annotated[
        str | None, flag("The branch, tag or commit to pin.", show_default="main")
    ] = None,
    onnx_file: Annotated[
        str | None, flag("Pin this ONNX file, such as onnx/model.onnx, and not safetensors.")
    ] = None,
    onnx_output: Annotated[str | None, flag("The graph's output to read.")] = None,
    settings_from: Annotated[
        str | None,
        flag("For an export: the original repository or folder, which states the pooling."),
    ] = None,
    prefix: Annotated[str | None, flag("Put before every text, as in 'query: '.")] = None,
    prompt: Annotated[
        list[str] | None,
        flag("A prompt that a call can pick by name. Repeatable.", metavar="NAME=TEXT"),
    ] = None,
    pooling: Annotated[
        Literal["mean", "cls", "last", "none"] | None,
        flag("mean, cls or last; none if the graph pools.", metavar="MODE"),
    ] = None,
    normalize: Annotated[bool | None, flag("Scale vectors to unit length.")] = None,
    max_length: Annotated[
        int | None, flag("The most tokens in a text, special ones included.", min=1, metavar="N")
    ] = None,
    overlong: Annotated[
        Literal["reject", "truncate"] | None,
        flag("reject or truncate a longer text.", metavar="RULE", show_default="reject"),
    ] = None,
    quantize: Annotated[
        Literal["int8-per-token", "int8-calibrated"] | None,
        flag(
            "Int8, the same in any batch: int8-per-token, or the faster int8-calibrated.",
            metavar="RECIPE",
        ),
    ] = None,
    engine: Annotated[
        Literal["onnxruntime", "sentence-transformers"],
        flag("With sentence-transformers, any architecture is pinned.", metavar="NAME"),
    ] = "onnxruntime",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a manifest for a model, and say what could not be inferred from its files."""
    from harness.tools.pin.init import parse_prompts, pin, show_pinned

    with output(as_json) as to:
        document = pin(
            model,
            out=out,
            force=force,
            revision=revision,
            onnx_file=onnx_file,
            settings_from=settings_from,
            engine=engine,
            given={
                "prefix": prefix,
                "pooling": pooling,
                "normalize": normalize,
                "max_length": max_length,
                "prompts": parse_prompts(prompt) if prompt else None,
                "overlong": overlong,
                "quantize": quantize,
                "output": onnx_output,
            },
        ).as_dict()
        show_pinned(to.console, document)
        to.document(lambda: document)


@with_options("calibrate")
def calibrate(typed: dict[str, Any], as_json: Json = False) -> None:
    """Time the model on this machine, so that `simulate` can predict it."""
    import msgspec

    from harness.measuring.trials.contender import ContenderResolver
    from harness.report.terminal import show
    from harness.system.messages import Observer
    from harness.system.outputs import own
    from harness.tools.predict import calibrate as job
    from harness.tools.predict.replica_cost import with_replica

    options = complete("calibrate", checked("calibrate", typed, as_flags=True))
    out = options.out
    with own(out, options.force) if out else nullcontext(), output(as_json) as shown:
        resolver = ContenderResolver(
            options.first_manifest, options.threads, engine=options.first_engine
        )
        engine = resolver.engine()
        with progress("Calibrating") as advance:
            observer = Observer(remark, advance)
            resolver.set_cost(engine, model := job.calibrate(engine, options.duration_s, observer))
            model = with_replica(model, resolver, observer)
        paths = [model.key.path, *([out] if out else [])]
        for path in paths:
            job.write_cost_model(model, path)
        show(
            shown.console, job.calibration_blocks(msgspec.to_builtins(model), list(map(str, paths)))
        )
        shown.document(lambda: model)


def policies(as_json: Json = False) -> None:
    """List the policies that --policy knows by name, with their parameters."""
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
