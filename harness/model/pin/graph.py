"""Finding a model's ONNX file, or saying how to export one."""

import shlex
from pathlib import Path

from harness.core.errors import InputError, suggest
from harness.model.pin.source import ModelSource

# The exporter needs older libraries than ours, hence an environment of its own.
EXPORT_SETUP = (
    "python -m venv export-env",
    "export-env/bin/pip install torch==2.13.0",
    "export-env/bin/pip install 'optimum-onnx[onnxruntime]==0.1.0'",
)
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")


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
