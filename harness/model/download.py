"""Pinned files on this machine: downloaded once, and checked against their digests at each use."""

import hashlib
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from harness.model.manifest import Manifest, PinnedFile
from harness.system.errors import MachineError
from harness.system.outputs import atomic_writer, check_input
from harness.system.places import cache_folder

_BUSY = (429, 500, 502, 503, 504)
_PAUSES_S = (1, 2, 4, 8, 16)
_LONGEST_PAUSE_S = 60
_SETTLED_S = 2


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    """An ONNX graph or, if there is a `config`, safetensors or their index."""
    tokenizer: Path
    config: Path | None = None
    dense: tuple[Path, ...] = ()


def fetch(manifest: Manifest) -> ModelFiles:
    return ModelFiles(
        tokenizer=fetch_file(manifest.tokenizer),
        config=fetch_file(manifest.config) if manifest.config else None,
        dense=tuple(map(fetch_file, manifest.dense)),
        model=_fetch_model(manifest.model, is_onnx=manifest.config is None),
    )


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256. A process reads a file once, unless it changes."""
    check_input(path)
    stat = path.stat()
    # A file's times are coarse, so one that has just changed may change again and keep them.
    settled = time.time() - stat.st_ctime > _SETTLED_S
    state = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return (_sha256_of if settled else _sha256_of.__wrapped__)(path, state)


@cache
def _sha256_of(path: Path, _state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hub_file(repository: str, revision: str, file: str) -> Path:
    """Return a repository's file at a commit. Only a missing one costs the network."""
    from huggingface_hub import constants

    def download(hub: Any) -> Any:
        # Asked first because it fails at once, where a download keeps retrying a dead network.
        url = hub.hf_hub_url(repository, file, revision=revision)
        size = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
        if size >= 1e5:
            print(f"Downloading {file} of {repository} ({size / 1e6:,.1f} MB).", file=sys.stderr)
        return hub.hf_hub_download(repository, file, revision=revision)

    # The cache's layout is documented, and importing the client to look there takes 0.1 s.
    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    if (cached := folder / "snapshots" / revision / file).is_file():
        return cached
    lack = f"{file} of {repository}, which is not in the cache ({constants.HF_HUB_CACHE})"
    remedy = " Or copy the cache from another machine."
    return Path(ask_hub(download, f"cannot download {lack}", remedy))


def ask_hub(request: Callable[[Any], Any], failure: str, remedy: str = "") -> Any:
    """Call `request` with the hub's client, and again while the hub says that it is busy.

    Any other error, such as a dead network, is raised at once, in words that start with `failure`.
    """
    import huggingface_hub

    pauses_s = list(_PAUSES_S)
    while True:
        try:
            return request(huggingface_hub)
        except Exception as error:  # The client's network errors share no narrower base class.
            response: Any = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            if status not in _BUSY or not pauses_s:
                raise MachineError(f"{failure}: {_cause(error, status)}{remedy}") from error
        asked, pause_s = response.headers.get("Retry-After", ""), pauses_s.pop(0)
        wait_s = min(int(asked), _LONGEST_PAUSE_S) if asked.isdecimal() else pause_s
        print(f"The hub answered {status}. Trying again in {wait_s} s.", file=sys.stderr)
        time.sleep(wait_s)


def _cause(error: Exception, status: int | None) -> str:
    """Word the cause and the remedy for whatever the hub's client raised."""
    if status in (401, 403, 404):
        return (
            f"the hub answered {status}. Check the repository, revision and file; "
            "a private or gated model needs HF_TOKEN."
        )
    if status in _BUSY:
        return f"the hub kept answering {status}. Try later; HF_TOKEN raises its rate limit."
    if type(error).__name__ == "OfflineModeIsEnabled":
        return "HF_HUB_OFFLINE is set. Unset it for one run."
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{cause}. Check the network and the free disk space."


def _fetch_model(pinned: PinnedFile, is_onnx: bool) -> Path:
    graph = fetch_file(pinned)
    parts = {graph.name: (graph, pinned.sha256)}
    for data in pinned.external_data:
        file = str(PurePosixPath(pinned.file).parent / data.file)
        parts[data.file] = fetch_file(replace(pinned, file=file, sha256=data.sha256)), data.sha256
    is_linked = any(path.is_symlink() for path, _ in parts.values())
    if not (is_onnx and pinned.external_data and is_linked):
        return graph
    # The hub's cache is made of symbolic links, which the onnx package and some versions of
    # ONNX Runtime refuse for external data. onnx refuses hard links too, so these are copies.
    key = hashlib.sha256("".join(sha256 for _, sha256 in parts.values()).encode()).hexdigest()
    folder = cache_folder() / "models" / key[:32]
    for name, (source, sha256) in parts.items():
        copy = folder / name
        if not copy.is_file() or sha256_of(copy) != sha256:
            with source.open("rb") as reader, atomic_writer(copy) as writer:
                shutil.copyfileobj(reader, writer)
    return folder / graph.name


def fetch_file(pinned: PinnedFile) -> Path:
    file, sha256 = pinned.file, pinned.sha256
    if pinned.repository and pinned.revision:
        path = hub_file(pinned.repository, pinned.revision, file)
        remedy = f"If the manifest is right, delete {path.resolve()} to download it again."
    else:
        path = Path(file)
        remedy = "If the file was meant to change, pin it again with `batch-budget manifest init`."
    if not path.is_file():
        raise MachineError(
            f"the manifest pins {path}, and there is no such file. "
            "A local file's path counts from the manifest's folder."
        )
    if (found := sha256_of(path)) != sha256:
        raise MachineError(
            f"{file} has the wrong digest: its SHA-256 is {found}, "
            f"and the manifest's sha256 is {sha256}. {remedy}"
        )
    return path
