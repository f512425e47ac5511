"""Inferring a manifest from a model's own files, with the origin of each value.

The weights are safetensors if we can build their graphs, or else an ONNX file.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from harness.model.architectures.network import UnknownArchitecture
from harness.model.architectures.registry import parse_config
from harness.model.download import sha256_of
from harness.model.manifest import FORMAT, Manifest, is_repository_name
from harness.model.onnx_file import read_graph
from harness.model.tensors import INDEX_SUFFIX, shards_of
from harness.system.errors import InputError, MachineError, suggest
from harness.tools.pin.settings import ModelSettings, Setting
from harness.tools.pin.source import MODEL_FILE, Document, ModelSource, Unsupported, open_source

# The exporter needs older libraries than ours, hence an environment of its own.
EXPORT_SETUP = (
    "python -m venv export-env",
    "export-env/bin/pip install torch==2.13.0",
    "export-env/bin/pip install 'optimum-onnx[onnxruntime]==0.1.0'",
)
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS = ("model.safetensors", f"model.safetensors{INDEX_SUFFIX}")
_SCORING_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")


@dataclass(frozen=True)
class Inferred:
    manifest: Manifest
    settings: dict[str, Setting]
    notes: list[str]
    doubts: list[str]
    """Those of the notes that are assumptions, and belong to no key of the manifest."""


def infer(
    own: ModelSource,
    onnx_file: str | None = None,
    settings_from: str | None = None,
    given: Mapping[str, object] = {},
    any_architecture: bool = False,
) -> Inferred:
    """Infer a manifest from a model's files. `given` holds flags, by manifest key."""
    given = {key: value for key, value in given.items() if value is not None}
    _refuse_other_tasks(own)
    needs_onnx = onnx_file is not None or "output" in given or given.get("pooling") == "none"
    file, why_onnx = _choose_weights(own, onnx_file, needs_onnx, any_architecture)
    graph = read_graph(own.path(file)) if file in own.graphs else None
    stated, notes = _stated(own, settings_from, is_export=graph is not None)
    _refuse_other_tasks(stated)
    tokenizer = _choose_tokenizer(own, file)
    try:
        found = ModelSettings(own, stated, Document(own, tokenizer), graph, given)
    except Unsupported:
        if graph or not own.graphs:
            raise
        return infer(own, _choose_graph(own, None), settings_from, given)
    settings, doubts = found.by_key(), [f"Assumed that {each}." for each in found.assumptions()]
    parts = _pin_parts(own, file, graph.external_data if graph else shards_of(own.path(file)))
    document = {key: setting.value for key, setting in settings.items()} | {
        "format": FORMAT,
        "name": own.short_name,
        "model": own.pinned(file) | {"external_data": list(parts)},
        "config": None if graph else own.pinned(own.config.file),
        "dense": found.dense,
        "tokenizer": own.pinned(tokenizer),
    }
    try:
        manifest = msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(
            f"cannot pin {own.name}: {error}. Give that setting by its flag, or correct the "
            "model's file."
        ) from error
    return Inferred(manifest, settings, notes + why_onnx + doubts, doubts)


def _refuse_other_tasks(source: ModelSource) -> None:
    """Refuse a reranker or a classifier, whose states were never trained to be compared."""
    classes = source.config.get("architectures", kind=list[str], default=[])
    heads = [name for name in classes if name.endswith(_SCORING_HEADS)]
    if (kind := source.model.get("model_type")) not in (None, "SentenceTransformer"):
        sign = f"{MODEL_FILE} calls it a {kind}"
    elif heads and not source.has("Pooling"):
        sign = f"config.json calls it a {heads[0]}"
    elif source.task == "text-ranking" and not source.has("Pooling"):
        sign = f"its card's pipeline_tag is {source.task}"
    else:
        return
    raise InputError(
        f"{source.name} is not an embedding model: {sign}. A reranker or a classifier gives "
        "scores, and not one dense vector for each text, so vectors pooled from it would not "
        "be fit to compare. Choose an embedding model, such as intfloat/e5-small-v2."
    )


def _stated(own: ModelSource, chosen: str | None, is_export: bool) -> tuple[ModelSource, list[str]]:
    """Find sentence-transformers' files. An export drops them, so its origin may have them."""
    if chosen is not None:
        return open_source(chosen), [f"Pooling, length and prefix were looked up in {chosen}."]
    origin = own.base_model or own.config.get("_name_or_path", kind=str, default="")
    if not is_export or own.has("Pooling") or origin == own.name or not is_repository_name(origin):
        return own, []
    if own.revision is None:  # A folder is pinned without the network, unless asked.
        return own, [f"If this is an export of {origin}, add --settings-from {origin}."]
    try:
        found = open_source(origin)
    except MachineError:
        return own, [f"The model names {origin} as its origin, which could not be looked up."]
    if not found.has("Pooling"):
        return own, []
    return found, [f"The model states no pooling, so settings come from its origin, {origin}."]


def _pin_parts(source: ModelSource, file: str, parts: Sequence[str]) -> Iterator[dict[str, str]]:
    """Pin the shards or the external data of a file of weights."""
    for location in parts:
        if (part := str(PurePosixPath(file).parent / location)) not in source.files:
            raise InputError(
                f"{file} keeps its weights in {location}, which {source.name} lacks. "
                "Put that file beside it."
            )
        yield {"file": location, "sha256": sha256_of(source.path(part))}


def _choose_weights(
    source: ModelSource, onnx_file: str | None, needs_onnx: bool, any_architecture: bool
) -> tuple[str, list[str]]:
    """Name the file of weights. A note says why, if it is an ONNX file that was not asked for."""
    found = [file for file in map(source.transformer_file, _SAFETENSORS) if file in source.files]
    cause = "" if needs_onnx else _why_not_built(source, bool(found), any_architecture)
    if not (needs_onnx or cause):
        return found[0], []
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in source.files)
    if source.graphs:
        file = _choose_graph(source, onnx_file)
        note = f"{file} is pinned, since no graph can be built from the model's weights: {cause}."
        return file, [note] if cause and has_weights else []
    if not has_weights:
        raise InputError(
            f"{source.name} holds no safetensors, no .onnx file and no PyTorch weights. "
            "Give a model's folder."
        )
    lack = f"none can be built for it: {cause}" if cause else "the flags ask for one"
    other = "It may run with --engine sentence-transformers, or as an ONNX file. "
    folder = f"{source.short_name}-onnx"
    pin = ["batch-budget", "manifest", "init", folder, "--settings-from", source.name]
    steps = [*EXPORT_SETUP, shlex.join(export_command(source.name, folder)), shlex.join(pin)]
    raise InputError(
        f"{source.name} has no ONNX file, and {lack}. {other if cause and found else ''}"
        "Export it, then pin it:" + "".join(f"\n  {step}" for step in steps)
    )


def _why_not_built(source: ModelSource, has_safetensors: bool, any_architecture: bool) -> str:
    """Say why the model cannot run from its safetensors. It is empty if the model can."""
    if source.transformer_file("adapter_config.json") in source.files:
        return "it has an adapter, which must be merged into its weights"
    if source.config.file not in source.files:
        return "it has no config.json"
    if not any_architecture:
        if code := source.own_code():
            return f"it runs code of its own ({code})"
        try:
            parse_config(source.config.content)
        except UnknownArchitecture as error:
            return str(error)
    if not has_safetensors:
        return "it has no model.safetensors, and a pickle such as pytorch_model.bin is never loaded"
    return ""


def _choose_graph(source: ModelSource, chosen: str | None) -> str:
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


def _choose_tokenizer(source: ModelSource, weights: str) -> str:
    beside = str(PurePosixPath(weights).with_name("tokenizer.json"))
    for file in (source.transformer_file("tokenizer.json"), beside):
        if file in source.files:
            return file
    raise InputError(
        f"{source.name} has no tokenizer.json. Save one beside the weights, with transformers' "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
    )


def export_command(model: str, folder: str) -> list[str]:
    return [
        *("export-env/bin/optimum-cli", "export", "onnx", "--model", model),
        *("--library-name", "transformers", "--task", "feature-extraction", folder),
    ]
