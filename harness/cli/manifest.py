"""`manifest init`: pin another model."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from harness.cli.output import Force, Json, output

app = typer.Typer(help="Pin another model.")


@app.command()
def init(
    model: Annotated[str, Argument(help="A Hugging Face repository, or a model's folder.")],
    out: Annotated[
        Path | None, Option(help="The manifest to write.", show_default="the model's name + .toml")
    ] = None,
    revision: Annotated[
        str | None, Option(help="The branch, tag or commit to pin.", show_default="main")
    ] = None,
    onnx_file: Annotated[
        str | None, Option(help="Pin this ONNX file, such as onnx/model.onnx, and not safetensors.")
    ] = None,
    onnx_output: Annotated[str | None, Option(help="The graph's output to read.")] = None,
    settings_from: Annotated[
        str | None,
        Option(help="For an export: the original repository or folder, which states the pooling."),
    ] = None,
    prefix: Annotated[str | None, Option(help="Put before every text, as in 'query: '.")] = None,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="NAME=TEXT", help="A prompt that a call can pick by name. Repeatable."),
    ] = None,
    pooling: Annotated[
        Literal["mean", "cls", "last", "none"] | None,
        Option(metavar="MODE", help="mean, cls or last; none if the graph pools."),
    ] = None,
    normalize: Annotated[bool | None, Option(help="Scale vectors to unit length.")] = None,
    max_length: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most tokens in a text, special ones included."),
    ] = None,
    overlong: Annotated[
        Literal["reject", "truncate"] | None,
        Option(metavar="RULE", help="reject or truncate a longer text.", show_default="reject"),
    ] = None,
    quantize: Annotated[
        Literal["int8-per-token", "int8-calibrated"] | None,
        Option(
            metavar="RECIPE",
            help="Int8, the same in any batch: int8-per-token, or the faster int8-calibrated.",
        ),
    ] = None,
    engine: Annotated[
        Literal["onnxruntime", "sentence-transformers"],
        Option(metavar="NAME", help="With sentence-transformers, any architecture is pinned."),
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
