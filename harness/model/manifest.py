"""The manifest: everything that decides which vector a text gets, and how the model is run."""

import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from harness.files.places import locate
from harness.files.toml import read_toml

FORMAT = 1
MAX_LENGTH_LIMIT = 1 << 20
Pooling = Literal["mean", "cls", "last", "none"]
Dtype = Literal["float32", "float16", "int8"]
_Threads = Annotated[int, Meta(ge=1, le=1024)]
_Index = Annotated[int, Meta(ge=0, lt=1 << 31)]

# The keys that decide a vector. A key added later joins the digest only when it is not at its
# default, so that stored results stay comparable.
_CONTRACT = (
    "prefix",
    "max_length",
    "overlong",
    "truncation_side",
    "pad_id",
    "position_offset",
    "dtype",
    "output",
    "pooling",
    "normalize",
    "graph",
    "quantize",
)


class _Digested(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    file: Annotated[str, Meta(min_length=1)]
    sha256: str

    def __post_init__(self) -> None:
        if "\0" in self.file:
            raise ValueError("file holds a null character. Give a file's name")
        if not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise ValueError("sha256 must be 64 hexadecimal digits, as sha256sum prints them")


class ExternalData(_Digested, frozen=True, kw_only=True):
    """Weights kept outside the graph. `file` is relative to the graph's folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_stays_inside(self.file, "the graph's folder")


class PinnedFile(_Digested, frozen=True, kw_only=True, omit_defaults=True):
    """A file in a hub repository or, without `repository`, on this machine."""

    repository: str | None = None
    revision: str | None = None
    external_data: tuple[ExternalData, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.repository is None:
            if self.revision is not None:
                raise ValueError("revision needs a repository. For a local file, leave both out")
            return
        if not is_repository_name(self.repository):
            raise ValueError("repository must be a name such as Xenova/all-MiniLM-L6-v2")
        if not re.fullmatch("[0-9a-fA-F]{40}", self.revision or ""):
            raise ValueError(
                "revision must be a commit's 40 hexadecimal digits, since a branch can move. "
                "`batch-budget manifest init` looks it up"
            )
        _check_stays_inside(self.file, "the repository")


class Manifest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/models.md describes each key."""

    format: int
    name: str = ""
    prefix: str = ""
    max_length: Annotated[int, Meta(ge=1, le=MAX_LENGTH_LIMIT)]
    overlong: Literal["reject", "truncate"] = "reject"
    truncation_side: Literal["right", "left"] = "right"
    pad_id: _Index = 0
    position_offset: _Index = 0
    dtype: Dtype = "float32"
    output: str = "last_hidden_state"
    pooling: Pooling
    normalize: bool
    tolerance: Annotated[float, Meta(ge=0, le=1e6)] = 1e-5
    graph: Literal["stock", "packed"] = "stock"
    quantize: Literal["int8-per-token"] | None = None
    threads: _Threads = 1
    inter_op_threads: _Threads = 1
    spinning: bool = False
    warmups: Annotated[int, Meta(ge=0, le=1000)] = 4
    model: PinnedFile
    tokenizer: PinnedFile

    def __post_init__(self) -> None:
        if self.format != FORMAT:
            raise ValueError(
                f"format is {self.format}, and this version reads manifests of format {FORMAT}. "
                "For a newer one, upgrade batch-budget"
            )
        if self.quantize and self.graph != "packed":
            raise ValueError('quantize works on the packed graph. Add graph = "packed"')
        if self.quantize and self.dtype != "float32":
            raise ValueError("quantize starts from float32 weights. Pin the float32 file")
        if self.tokenizer.external_data:
            raise ValueError("external_data belongs under [model], not under [tokenizer]")

    @property
    def digest(self) -> str:
        """The same for two manifests that promise the same vectors, wherever their files lie."""
        contract = {key: getattr(self, key) for key in _CONTRACT} | {
            "model": self.model.sha256,
            "external_data": sorted(data.sha256 for data in self.model.external_data),
            "tokenizer": self.tokenizer.sha256,
        }
        return hashlib.sha256(json.dumps(contract, sort_keys=True).encode()).hexdigest()

    def as_dict(self) -> dict[str, Any]:
        """Every setting, for a result. Results get shared, so local files lose their folders."""
        plain: dict[str, Any] = json.loads(msgspec.json.encode(self))
        for pinned in (plain["model"], plain["tokenizer"]):
            if "repository" not in pinned:
                pinned["file"] = Path(pinned["file"]).name
        return plain


def load_manifest(name_or_path: str | Path) -> Manifest:
    """A built-in manifest or a user's, with the paths of local files made absolute."""
    path = locate("manifest", name_or_path)
    manifest = read_toml(path, Manifest)
    folder = path.resolve().parent
    return replace(
        manifest,
        name=manifest.name or path.stem,
        model=_settled(manifest.model, folder),
        tokenizer=_settled(manifest.tokenizer, folder),
    )


def is_repository_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def _settled(pinned: PinnedFile, folder: Path) -> PinnedFile:
    """One spelling for each value: PowerShell, for one, prints digests in upper case."""
    return replace(
        pinned,
        file=pinned.file if pinned.repository else str(folder / pinned.file),
        revision=pinned.revision and pinned.revision.lower(),
        sha256=pinned.sha256.lower(),
        external_data=tuple(
            replace(data, sha256=data.sha256.lower()) for data in pinned.external_data
        ),
    )


def _check_stays_inside(file: str, place: str) -> None:
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"file {file} must be a relative path inside {place}")
