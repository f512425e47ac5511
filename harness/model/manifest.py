"""The manifest: everything that decides which vector a text gets, and how the model is run."""

import hashlib
import json
import re
from collections.abc import Callable
from os.path import basename
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, astuple, force_setattr, replace

from harness.system.errors import InputError, suggest
from harness.system.typed_files import read_toml

FORMAT = 1
MAX_LENGTH_LIMIT = 1 << 20
Pooling = Literal["mean", "cls", "last", "none"]
Dtype = Literal["float32", "float16", "int8"]
Quantize = Literal["int8-per-token", "int8-calibrated"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "sigmoid", "silu"]
_File = TypeVar("_File", bound="PinnedFile")
_Threads = Annotated[int, Meta(ge=1, le=1024)]
_Index = Annotated[int, Meta(ge=0, lt=1 << 31)]

# Every other key decides a vector, and is in the digest.
_RUNNING = (
    *("format", "name", "guesses", "tolerance"),
    *("threads", "inter_op_threads", "spinning", "warmups"),
)
# Keys added later count only where they are not at their defaults, so that digests and stored
# results stay comparable.
_ADDED = (
    *("prompts", "include_prompt", "truncate_prompt", "lowercase", "split_whitespace"),
    *("truncate_dim", "config", "dense", "added_tokens", "guesses"),
)
NO_PROMPT = "none"
# What models and clients call the two kinds of text in a search.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "search_document", "corpus")


class InputType(str):
    """A kind of text, such as `document`. It asks for that kind's prompt, whatever its name."""


class _Digested(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    file: Annotated[str, Meta(min_length=1)]
    sha256: str

    def __post_init__(self) -> None:
        if "\0" in self.file:
            raise ValueError("file holds a null character. Give a file's name")
        if not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise ValueError("sha256 must be 64 hexadecimal digits, as sha256sum prints them")
        force_setattr(self, "sha256", self.sha256.lower())  # PowerShell prints it in upper case.


class ExternalData(_Digested, frozen=True, kw_only=True):
    """Weights outside a graph, or a shard of safetensors. `file` counts from its folder."""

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
        force_setattr(self, "revision", str(self.revision).lower())


class PinnedDense(PinnedFile, frozen=True, kw_only=True, omit_defaults=True):
    """The safetensors file of a dense layer that follows the pooling."""

    activation: DenseActivation
    residual: bool = False


class AddedToken(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A token that is never split, and that tokenizer.json does not list as such."""

    content: Annotated[str, Meta(min_length=1)]
    special: bool = True
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Manifest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A model's pinned files and settings. docs/models.md describes each key."""

    format: int
    name: str = ""
    prefix: str = ""
    prompts: dict[str, str] = {}
    include_prompt: bool = True
    truncate_prompt: bool = False
    lowercase: bool = False
    split_whitespace: bool = False
    added_tokens: tuple[AddedToken, ...] = ()
    max_length: Annotated[int, Meta(ge=1, le=MAX_LENGTH_LIMIT)]
    overlong: Literal["reject", "truncate"] = "reject"
    truncation_side: Literal["right", "left"] = "right"
    pad_id: _Index = 0
    position_offset: _Index = 0
    dtype: Dtype = "float32"
    output: str = "last_hidden_state"
    pooling: Pooling
    normalize: bool
    truncate_dim: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    tolerance: Annotated[float, Meta(ge=0, le=1e6)] = 1e-5
    graph: Literal["stock", "packed"] = "stock"
    quantize: Quantize | None = None
    threads: _Threads = 1
    inter_op_threads: _Threads = 1
    spinning: bool = False
    warmups: Annotated[int, Meta(ge=0, le=1000)] = 4
    model: PinnedFile
    config: PinnedFile | None = None
    dense: tuple[PinnedDense, ...] = ()
    tokenizer: PinnedFile
    guesses: tuple[str, ...] = ()
    """What was assumed of a model that is used by its name, and that nobody has checked."""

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
        if any(each and each.external_data for each in (self.tokenizer, self.config, *self.dense)):
            raise ValueError("external_data belongs under [model], and under no other table")
        if self.pooling == "none" and not self.include_prompt:
            raise ValueError('include_prompt = false needs a pooling other than "none"')
        if self.config:
            self._check_safetensors()
        elif self.model.file.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError("safetensors need the model's config.json. Pin it under [config]")

    def __hash__(self) -> int:
        return hash(self.digest)  # `prompts` is a dict, which has none.

    @property
    def digest(self) -> str:
        """A SHA-256 that is equal for manifests with equal vectors, wherever their files lie."""
        values = asdict(self) | {
            "model": self.model.sha256,
            "external_data": sorted(data.sha256 for data in self.model.external_data),
            "tokenizer": self.tokenizer.sha256,
            "config": self.config and self.config.sha256,
            "dense": [(each.sha256, each.activation, each.residual) for each in self.dense],
            "added_tokens": list(map(astuple, self.added_tokens)),
        }
        contract = {key: values[key] for key in values.keys() - {*_RUNNING, *self._unset(_ADDED)}}
        return hashlib.sha256(json.dumps(contract, sort_keys=True).encode()).hexdigest()

    @property
    def counts_words(self) -> bool:
        return self.tokenizer == _NO_FILE

    @property
    def pools_first_token(self) -> bool:
        return self.pooling == "cls" and self.include_prompt

    @property
    def needs_prompt_name(self) -> bool:
        """Whether it has a prompt for queries, one for documents, and no default."""
        kinds = (self._name_among(_QUERY), self._name_among(_DOCUMENT))
        return not self.prefix and all(name and self.prompts[name] for name in kinds)

    def refuse_guesses(self) -> None:
        """Vectors that a user keeps need settings that somebody stated or wrote down."""
        if self.guesses:
            name = self.model.repository
            raise InputError(
                f"the files of {name} do not settle its vectors. {' '.join(self.guesses)} Write a "
                f"manifest with `batch-budget manifest init {name}`, check it against the "
                "model's card, and give that file as the manifest."
            )

    def prompt(self, name: str | None) -> str:
        """Return what is put before a text: the named prompt, or without a name the prefix."""
        if isinstance(name, InputType):
            name = self.prompt_name_for(name) or name
        if name is None:
            return self.prefix
        if name not in (known := self.prompts | {NO_PROMPT: self.prompts.get(NO_PROMPT, "")}):
            remedy = "It has none: add them under [prompts], or give no name."
            if self.prompts:
                remedy = suggest(name, known)
            raise InputError(f"manifest {self.name} has no prompt named {name!r}. {remedy}")
        return known[name]

    def prompt_name_for(self, kind: str) -> str | None:
        """Name the prompt for queries or documents. None if the manifest does not tell."""
        if self.prompts.get(kind):
            return str(kind)
        if kind not in (*_QUERY, *_DOCUMENT):
            return None
        own, opposite = (_QUERY, _DOCUMENT) if kind in _QUERY else (_DOCUMENT, _QUERY)
        other = self._name_among(opposite)
        # Many models mark one kind of text alone.
        is_bare = other is not None and self.prefix in ("", self.prompts[other])
        return self._name_among(own) or (NO_PROMPT if is_bare else None)

    def _name_among(self, names: tuple[str, ...]) -> str | None:
        """Pick a prompt by these names. sentence-transformers saves an empty one too: it loses."""
        known = [name for name in names if name in self.prompts]
        return max(known, key=lambda name: bool(self.prompts[name]), default=None)

    def as_dict(self, local: Callable[[str], str] = basename) -> dict[str, Any]:
        """List every setting. `local` renames local files: results get shared, so no folders."""
        plain: dict[str, Any] = json.loads(msgspec.json.encode(self))
        for pinned in (plain["model"], plain["tokenizer"], plain["config"], *plain["dense"]):
            if pinned and "repository" not in pinned:
                pinned["file"] = local(pinned["file"])
        unused = self._unset(_ADDED)
        return {key: value for key, value in plain.items() if key not in unused}

    def _unset(self, keys: tuple[str, ...]) -> set[str]:
        """Those of the keys that are at their defaults."""
        return {key for key in keys if getattr(self, key) == getattr(NO_MODEL, key)}

    def _check_safetensors(self) -> None:
        for key in ("position_offset", "dtype", "output"):
            if getattr(self, key) != getattr(NO_MODEL, key):
                raise ValueError(f"{key} is for an ONNX file, and [config] pins none. Remove it")
        if self.pooling == "none":
            raise ValueError('pooling = "none" is for an ONNX file that pools. Name the pooling')


_NO_FILE = PinnedFile(file="none", sha256="0" * 64)
NO_MODEL = Manifest(
    format=FORMAT,
    name="none",
    max_length=8192,
    pooling="none",
    normalize=False,
    model=_NO_FILE,
    tokenizer=_NO_FILE,
)
"""`--manifest none`: a word counts as a token. Each optional key is at its default."""


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, and make its local files' paths absolute."""
    manifest = read_toml(path, Manifest)

    def located(pinned: _File) -> _File:
        file = pinned.file if pinned.repository else str(path.resolve().parent / pinned.file)
        return replace(pinned, file=file)

    return replace(
        manifest,
        name=manifest.name or path.stem,
        model=located(manifest.model),
        config=manifest.config and located(manifest.config),
        dense=tuple(map(located, manifest.dense)),
        tokenizer=located(manifest.tokenizer),
    )


def is_repository_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def _check_stays_inside(file: str, place: str) -> None:
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"file {file} must be a relative path inside {place}")
