"""Choosing a model's weights: safetensors if we can build its graphs, or else an ONNX file."""

import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from harness.model.architectures.network import UnknownArchitecture
from harness.model.architectures.registry import parse_config
from harness.model.onnx_file import GraphFacts, read_graph
from harness.model.tensors import INDEX_SUFFIX, shards_of
from harness.system.errors import InputError, suggest
from harness.tools.pin.pipeline import Pipeline
from harness.tools.pin.source import ModelSource

# The exporter needs older libraries than ours, hence an environment of its own.
EXPORT_SETUP = (
    "python -m venv export-env",
    "export-env/bin/pip install torch==2.13.0",
    "export-env/bin/pip install 'optimum-onnx[onnxruntime]==0.1.0'",
)
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS = ("model.safetensors", f"model.safetensors{INDEX_SUFFIX}")


def choose_graph(source: ModelSource, chosen: str | None) -> str:
    graphs = source.graphs
    if chosen is not None:
        if (file := Path(chosen).as_posix()) in graphs:
            return file
        raise InputError(f"--onnx-file: {source.name} has no {chosen}. {suggest(chosen, graphs)}")
    if usual := [file for file in _USUAL_FILES if file in graphs]:
        return usual[0]
    if len(graphs) > 1:
        raise InputError(
            f"{source.name} has several graphs. Name one with --onnx-file: {', '.join(graphs)}."
        )
    return graphs[0]


def export_command(model: str, folder: str) -> list[str]:
    return [
        *("export-env/bin/optimum-cli", "export", "onnx", "--model", model),
        *("--library-name", "transformers", "--task", "feature-extraction", folder),
    ]


def export_recipe(source: ModelSource) -> str:
    """The commands that export a model and pin the export, each on an indented line."""
    folder = f"{Path(source.name).resolve().name}-onnx"
    pin = ["batch-budget", "manifest", "init", folder, "--settings-from", source.name]
    steps = [*EXPORT_SETUP, shlex.join(export_command(source.name, folder)), shlex.join(pin)]
    return "".join(f"\n  {step}" for step in steps)


@dataclass(frozen=True)
class ChosenWeights:
    file: str
    parts: tuple[str, ...]
    """Shards or external data, from the file's folder."""
    config: str | None = None
    """For safetensors."""
    graph: GraphFacts | None = None
    """For an ONNX file."""
    notes: tuple[str, ...] = ()


def choose_weights(
    own: Pipeline, onnx_file: str | None, needs_onnx: bool, any_architecture: bool = False
) -> ChosenWeights:
    source = own.source
    cause = ""
    if onnx_file is None and not needs_onnx:
        try:
            return _safetensors(own, any_architecture)
        except UnknownArchitecture as error:
            cause = str(error)
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in source.files)
    if not source.graphs:
        if not has_weights:
            raise InputError(
                f"{source.name} holds no safetensors, no .onnx file and no PyTorch weights. "
                "Give a model's folder."
            )
        lack = f"none can be built for it: {cause}" if cause else "the flags ask for one"
        library = bool(cause) and any(own.transformer_file(f) in source.files for f in _SAFETENSORS)
        raise InputError(
            f"{source.name} has no ONNX file, and {lack}. "
            f"{'It may run with --engine sentence-transformers, or as an ONNX file. ' * library}"
            f"Export it, then pin it:{export_recipe(source)}"
        )
    file = choose_graph(source, onnx_file)
    graph = read_graph(source.path(file))
    note = f"{file} is pinned, since no graph can be built from the model's weights: {cause}."
    notes = (note,) if cause and has_weights else ()
    return ChosenWeights(file, graph.external_data, graph=graph, notes=notes)


def choose_tokenizer(own: Pipeline, weights: ChosenWeights) -> str:
    beside = str(PurePosixPath(weights.file).with_name("tokenizer.json"))
    for file in (own.transformer_file("tokenizer.json"), beside):
        if file in own.source.files:
            return file
    raise InputError(
        f"{own.source.name} has no tokenizer.json. Save one beside the weights, with transformers' "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
    )


def _safetensors(own: Pipeline, any_architecture: bool) -> ChosenWeights:
    source, config = own.source, own.transformer_file("config.json")
    if own.transformer_file("adapter_config.json") in source.files:
        raise UnknownArchitecture("it has an adapter, which must be merged into its weights")
    if not any_architecture and (code := own.own_code()):
        raise UnknownArchitecture(f"it runs code of its own ({code})")
    if config not in source.files:
        raise UnknownArchitecture("it has no config.json")
    if not any_architecture:
        parse_config(source.read(config, dict[str, Any]))
    for file in map(own.transformer_file, _SAFETENSORS):
        if file in source.files:
            return ChosenWeights(file, tuple(shards_of(source.path(file))), config=config)
    raise UnknownArchitecture(
        "it has no model.safetensors, and a pickle such as pytorch_model.bin is never loaded"
    )
