"""A model's files, in a folder or in a hub repository at one commit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from harness.model.download import hub_failure, hub_file, retrying
from harness.model.manifest import is_repository_name
from harness.system.errors import InputError, MachineError
from harness.system.outputs import check_input

_DEPTH = 3  # Deep enough for onnx/fp32/model.onnx, and no walk through a whole home folder.


@dataclass(frozen=True)
class ModelSource:
    name: str
    """The repository, or the folder as typed."""
    files: frozenset[str]
    revision: str | None = None
    """None for a folder."""
    base_model: str | None = None
    """The repository that the model's card names as its origin."""
    task: str | None = None
    """The card's pipeline_tag."""

    @property
    def graphs(self) -> list[str]:
        return sorted(file for file in self.files if file.endswith(".onnx"))

    def path(self, file: str) -> Path:
        if self.revision:
            return hub_file(self.name, self.revision, file)
        check_input(path := Path(self.name, file))
        return path

    def text(self, file: str) -> str:
        """Empty for a file that is not there."""
        return self.path(file).read_text("utf-8-sig", "replace") if file in self.files else ""

    def read(self, file: str, kind: Any) -> Any:
        """A JSON file as `kind`, or None for one that is not there."""
        if file not in self.files:
            return None
        try:
            return msgspec.json.decode(self.text(file), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._unreadable(file, error) from error

    def convert(self, file: str, document: object, kind: Any) -> Any:
        """What was read from `file`, as `kind`."""
        try:
            return msgspec.convert(document, kind)
        except msgspec.ValidationError as error:
            raise self._unreadable(file, error) from error

    def _unreadable(self, file: str, error: Exception) -> InputError:
        return InputError(
            f"cannot read {file} of {self.name}: {error}. Restore the model's own file."
        )


def open_source(model: str, revision: str | None = None) -> ModelSource:
    """The folder of that name if there is one, or else the repository."""
    folder = Path(model)
    if model and folder.is_dir():
        if revision:
            raise InputError(f"--revision is for a repository, and {model} is a folder. Drop it.")
        found = (path for depth in range(_DEPTH) for path in folder.glob("*/" * depth + "*"))
        return ModelSource(
            model, frozenset(p.relative_to(folder).as_posix() for p in found if p.is_file())
        )
    if folder.is_file():
        raise InputError(
            f"{model} is a file. Give the model's folder, and name its graph with --onnx-file."
        )
    repository = model.removeprefix("https://huggingface.co/").rstrip("/")
    if not is_repository_name(repository):
        raise InputError(
            f"{model!r} is neither a folder nor a repository's name, such as intfloat/e5-small-v2."
        )
    return open_repository(repository, revision)


def open_repository(name: str, revision: str | None = None) -> ModelSource:
    from huggingface_hub import constants, model_info

    try:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = retrying(lambda: model_info(name, revision=revision, timeout=timeout))
    except Exception as error:  # The client's network errors share no narrower base class.
        at = f" at {revision}" if revision else ""
        raise MachineError(
            f"{name} is not a folder here, and cannot be looked up{at} on the hub: "
            f"{hub_failure(error)}"
        ) from error
    card: Any = info.card_data or {}
    base = card.get("base_model")
    if isinstance(base, list):
        base = base[0] if len(base) == 1 else None  # A merge of several has no one origin.
    files = frozenset(file.rfilename for file in info.siblings or ())
    return ModelSource(name, files, info.sha, base, card.get("pipeline_tag"))
