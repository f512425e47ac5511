"""The commands that prepare a model and a policy: `manifest init`, `calibrate`, `policies`."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from harness.cli.flags import Group, Typed
from harness.cli.output import Force, Shown, progress, remark
from harness.measuring.given_options import checked, complete
from harness.report.text import say
from harness.system.checks import check_range
from harness.system.messages import Observer
from harness.system.outputs import own


@dataclass(frozen=True)
class Settings:
    """What the user says in place of the model's files, by manifest key."""

    prefix: Annotated[str | None, "Put before every text, as in 'query: '."] = None
    pooling: Annotated[
        Literal["mean", "cls", "last", "none"] | None, "Say none if the graph pools."
    ] = None
    normalize: Annotated[bool | None, "Scale vectors to unit length."] = None
    max_length: Annotated[int | None, "The most tokens in a text, special ones included."] = None
    prompts: Annotated[
        list[str] | None, "One that a call can pick by name. Repeatable.", "--prompt", "NAME=TEXT"
    ] = None
    overlong: Annotated[
        Literal["reject", "truncate"] | None, "What to do with a longer text. Default: reject."
    ] = None
    quantize: Annotated[
        Literal["int8-per-token", "int8-calibrated"] | None,
        "Int8, the same in any batch. int8-calibrated is faster.",
    ] = None
    output: Annotated[str | None, "The graph's output to read.", "--onnx-output"] = None


def init(
    model: Annotated[str, "A Hugging Face repository, or a model's folder."],
    /,
    *,
    out: Annotated[Path | None, "The manifest to write. Default: the model's name + .toml."] = None,
    revision: Annotated[str | None, "The branch, tag or commit to pin. Default: main."] = None,
    onnx_file: Annotated[
        str | None, "Pin this ONNX file, such as onnx/model.onnx, and not safetensors."
    ] = None,
    settings_from: Annotated[
        str | None, "For an export: the original repository or folder, which states the pooling."
    ] = None,
    engine: Annotated[
        Literal["onnxruntime", "sentence-transformers"],
        "With sentence-transformers, any architecture is pinned.",
    ] = "onnxruntime",
    settings: Annotated[Settings, "In place of what the model's files say"],
    force: Force = False,
    shown: Shown,
) -> None:
    """Write a manifest for a model, and say what could not be inferred from its files."""
    from harness.tools.pin.init import parse_prompts, pin, show_pinned

    check_range("--max-length", settings.max_length, 1, 1e9)
    document = pin(
        model,
        out=out,
        force=force,
        revision=revision,
        onnx_file=onnx_file,
        settings_from=settings_from,
        engine=engine,
        given=vars(settings) | {"prompts": settings.prompts and parse_prompts(settings.prompts)},
    ).as_dict()
    show_pinned(shown.console, document)
    shown.document(lambda: document)


GROUP = Group("Write a manifest: a model's exact files and settings.", {"Commands": {"init": init}})


def calibrate(typed: Typed, shown: Shown) -> None:
    """Time the model on this machine, so that `simulate` can predict it."""
    from harness.measuring.trials.contender import ContenderResolver
    from harness.report.terminal import show
    from harness.tools.predict import calibrate as job
    from harness.tools.predict.replica_cost import with_replica

    options = complete("calibrate", checked("calibrate", typed, as_flags=True))
    out = options.out
    with own(out, options.force) if out else nullcontext():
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
    show(shown.console, job.calibration_blocks(model, list(map(str, paths))))
    shown.document(lambda: model)


def policies(shown: Shown) -> None:
    """List the policies that --policy knows by name, with their parameters."""
    from harness.scheduling.loading import catalogue

    entries = catalogue()
    for entry in entries:
        say(shown.console, entry.name, "bold")
        say(shown.console, f"  {entry.summary}")
        defaults = ",".join(f"{name}={value}" for name, value in entry.parameters.items())
        say(shown.console, f"  {defaults}", "dim")
    say(
        shown.console,
        "Set parameters as in buckets:bounds=16/64/256,max_batch=16, and name a policy of your "
        "own as FILE.py:CLASS.",
    )
    shown.document(lambda: {"format": 1, "policies": entries})
