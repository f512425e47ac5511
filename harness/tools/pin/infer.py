"""Inferring a manifest from a model's own files, with the origin of each value.

The weights are safetensors if we can build their graphs, or else an ONNX file.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from harness.model.architectures.network import UnknownArchitecture
from harness.model.architectures.registry import parse_config
from harness.model.download import sha256_of
from harness.model.manifest import FORMAT, Manifest, is_repository_name
from harness.model.onnx_file import GraphFacts, read_graph
from harness.model.tensors import INDEX_SUFFIX, shards_of
from harness.system.errors import InputError, MachineError, suggest
from harness.tools.pin.settings import ModelSettings, Setting, named_origin, refuse_other_tasks
from harness.tools.pin.source import DenseStep, ModelSource, Pipeline, Unsupported, open_source

# The exporter needs older libraries than ours, hence an environment of its own.
EXPORT_SETUP = (
    "python -m venv export-env",
    "export-env/bin/pip install torch==2.13.0",
    "export-env/bin/pip install 'optimum-onnx[onnxruntime]==0.1.0'",
)
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS = ("model.safetensors", f"model.safetensors{INDEX_SUFFIX}")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUT = "sentence_embedding"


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


@dataclass(frozen=True)
class Inferred:
    manifest: Manifest
    settings: dict[str, Setting]
    notes: list[str]
    assumptions: list[str]
    """Those that belong to no key of the manifest. Each completes "Assumed that"."""


def name_of(source: ModelSource) -> str:
    return Path(source.name).name if source.revision else Path(source.name).resolve().name


def infer(
    source: ModelSource,
    onnx_file: str | None = None,
    settings_from: str | None = None,
    given: Mapping[str, object] = {},
    any_architecture: bool = False,
) -> Inferred:
    """Infer a manifest from a model's files. `given` holds flags, by manifest key."""
    flags = {key: Setting(value, "given") for key, value in given.items() if value is not None}
    own = Pipeline(source)
    refuse_other_tasks(own)
    needs_onnx = "output" in flags or given.get("pooling") == "none"
    weights = choose_weights(own, onnx_file, needs_onnx, any_architecture)
    stated, notes = _stated(own, settings_from, is_export=weights.graph is not None)
    refuse_other_tasks(stated)
    try:
        found = ModelSettings(own, stated, tokenizer := choose_tokenizer(own, weights))
        pooling, dense = _pooling(found, stated, weights.graph, flags.get("pooling"))
    except Unsupported:
        if weights.graph or not source.graphs:
            raise
        return infer(source, choose_graph(source, None), settings_from, given)
    graph_pools = pooling.value == "none"
    settings = _settings(found, flags, pooling, weights.graph)
    if found.wraps_in_chat and not (graph_pools or "pooling" in flags):
        raise InputError(
            f"{source.name} has a chat template and no modules.json, so sentence-transformers "
            "wraps each text in a chat, and batch-budget does not. Call the library in a "
            "function, with --engine FILE.py:NAME; or, for the bare texts, give `manifest init` "
            "--pooling."
        )
    limit, length = found.position_limit(), settings["max_length"]
    if limit and length.value > limit and not found.is_rotary:
        raise InputError(
            f"the maximum length is {length.value} ({length.origin}), and {source.name} has "
            f"positions for {limit} tokens. Give `manifest init` --max-length {limit} or less."
        )
    document = {key: setting.value for key, setting in settings.items()} | {
        "format": FORMAT,
        "name": name_of(source),
        "model": _pin_file(source, weights.file, weights.parts),
        "config": _pin_file(source, weights.config) if weights.config else None,
        "dense": [
            _pin_file(stated.source, step.file)
            | {"activation": step.activation, "residual": step.residual}
            for step in dense
        ],
        "tokenizer": _pin_file(source, tokenizer),
    }
    try:
        manifest = msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(
            f"cannot pin {source.name}: {error}. Give that setting by its flag, or correct the "
            "model's file."
        ) from error
    if manifest.truncate_dim and manifest.normalize:
        notes.append(
            f"Vectors are cut to {manifest.truncate_dim} dimensions after they are normalised, as "
            "in sentence-transformers, so their length is below 1."
        )
    notes += weights.notes
    return Inferred(manifest, settings, notes, list(found.assumptions(graph_pools)))


def _stated(own: Pipeline, chosen: str | None, is_export: bool) -> tuple[Pipeline, list[str]]:
    """Find sentence-transformers' files. An export drops them, so its origin may have them."""
    if chosen is not None:
        note = f"Pooling, length and prefix were looked up in {chosen}."
        return Pipeline(open_source(chosen)), [note]
    origin = named_origin(own) if is_export and not own.has("Pooling") else None
    if origin is None or origin == own.source.name or not is_repository_name(origin):
        return own, []
    if own.source.revision is None:  # A folder is pinned without the network, unless asked.
        return own, [f"If this is an export of {origin}, add --settings-from {origin}."]
    try:
        found = Pipeline(open_source(origin))
    except MachineError:
        return own, [f"The model names {origin} as its origin, which could not be looked up."]
    if not found.has("Pooling"):
        return own, []
    return found, [f"The model states no pooling, so settings come from its origin, {origin}."]


def _pooling(
    found: ModelSettings, stated: Pipeline, graph: GraphFacts | None, given: Setting | None
) -> tuple[Setting, list[DenseStep]]:
    """Choose the pooling. A graph's own is taken if we cannot match it, or no other is stated."""
    if given and given.value == "none":
        return given, []
    in_graph = Setting("none", "the graph pools")
    graph_pools = graph is not None and _POOLED_OUTPUT in graph.ranks and not given
    if graph_pools and (stated.has("Dense") or not stated.has("Pooling")):
        return in_graph, []
    try:
        return given or found.pooling(), stated.dense_steps()
    except Unsupported:
        if not graph_pools:
            raise
        return in_graph, []


def _settings(
    found: ModelSettings, flags: Mapping[str, Setting], pooling: Setting, graph: GraphFacts | None
) -> dict[str, Setting]:
    prompts, graph_pools = found.prompts(), pooling.value == "none"
    if "prompts" in flags:
        prompts = Setting(prompts.value | flags["prompts"].value, "given")
    settings = {
        "prefix": flags.get("prefix") or found.prefix(),
        **({"prompts": prompts} if prompts.value else {}),
        "max_length": flags.get("max_length") or found.max_length(),
        "overlong": flags.get("overlong") or Setting("reject", "the default"),
        "truncation_side": found.truncation_side(),
        "pad_id": found.pad_id(),
        "pooling": pooling,
        "normalize": flags.get("normalize") or found.normalize(),
        **found.unusual(graph_pools),
    }
    if "quantize" in flags:
        settings["graph"] = Setting("packed", "needed by quantize")
        settings["quantize"] = flags["quantize"]
    if graph:
        settings["output"] = flags.get("output") or _choose_output(graph, graph_pools)
        settings["dtype"] = Setting(graph.dtype, "the graph")
        settings["position_offset"] = found.position_offset()
    return settings


def _choose_output(graph: GraphFacts, pooled: bool) -> Setting:
    usual, rank = ((_POOLED_OUTPUT,), 2) if pooled else (_TOKEN_OUTPUTS, 3)
    if named := [name for name in usual if name in graph.ranks]:
        return Setting(named[0], "the graph")
    fitting = [name for name, found in graph.ranks.items() if found in (rank, 0)]
    if len(fitting) == 1:
        return Setting(fitting[0], "the only output of the right shape; give --onnx-output", True)
    raise InputError(
        f"cannot tell which output holds a vector for each {'text' if pooled else 'token'}. Give "
        f"--onnx-output, and --pooling none if the graph pools. {suggest(usual[0], graph.ranks)}"
    )


def _pin_file(
    source: ModelSource, file: str, external_data: tuple[str, ...] = ()
) -> dict[str, Any]:
    parts = []
    for location in external_data:
        part = str(PurePosixPath(file).parent / location)
        if part not in source.files:
            raise InputError(
                f"{file} keeps its weights in {location}, which {source.name} lacks. "
                "Put that file beside it."
            )
        parts.append({"file": location, "sha256": sha256_of(source.path(part))})
    path = source.path(file)
    place = {"repository": source.name, "revision": source.revision, "file": file}
    if source.revision is None:
        place = {"file": str(path.parent.resolve() / path.name)}
    return place | {"sha256": sha256_of(path), "external_data": parts}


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
        other = "It may run with --engine sentence-transformers, or as an ONNX file. "
        raise InputError(
            f"{source.name} has no ONNX file, and {lack}. {other if library else ''}"
            f"Export it, then pin it:{export_recipe(source)}"
        )
    file = choose_graph(source, onnx_file)
    graph = read_graph(source.path(file))
    note = f"{file} is pinned, since no graph can be built from the model's weights: {cause}."
    notes = (note,) if cause and has_weights else ()
    return ChosenWeights(file, graph.external_data, graph=graph, notes=notes)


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


def export_recipe(source: ModelSource) -> str:
    """The commands that export a model and pin the export, each on an indented line."""
    folder = f"{Path(source.name).resolve().name}-onnx"
    pin = ["batch-budget", "manifest", "init", folder, "--settings-from", source.name]
    steps = [*EXPORT_SETUP, shlex.join(export_command(source.name, folder)), shlex.join(pin)]
    return "".join(f"\n  {step}" for step in steps)


def export_command(model: str, folder: str) -> list[str]:
    return [
        *("export-env/bin/optimum-cli", "export", "onnx", "--model", model),
        *("--library-name", "transformers", "--task", "feature-extraction", folder),
    ]
