"""Pinning a model: for `manifest init`, or at the first use of `--manifest OWNER/NAME`."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from rich.console import Console

from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.report.text import say, table
from harness.scheduling.batch import Layout
from harness.system.engine_names import DEFAULT_ENGINE, needs_our_graphs
from harness.system.errors import InputError
from harness.system.outputs import own, write_atomically
from harness.tools.pin.infer import Inferred, infer
from harness.tools.pin.source import open_source

_SHOWN_DEFAULTS = ("tolerance", "threads", "inter_op_threads", "spinning", "warmups")
_FILES = ("model", "config", "dense", "tokenizer")
_MOST_POINTS = 1
RECALL_AT_10: dict[str, tuple[float, float]] = {
    # all-MiniLM-L6-v2
    "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db": (99.0, 99.0),
    # e5-small-v2
    "45bfa60070649aae2244fbc9d508537779b93b6f353c17b0f95ceccb1c5116c1": (99.7, 99.7),
    # paraphrase-multilingual-MiniLM-L12-v2
    "eaa086f0ffee582aeb45b36e34cdd1fe2d6de2bef61f8a559a1bbc9bd955917b": (96.6, 96.5),
    # all-mpnet-base-v2
    "78c0197b6159d92658e319bc1d72e4c73a9a03dd03815e70e555c5ef05615658": (99.0, 99.1),
    # granite-embedding-small-english-r2
    "dcbfaf2ee50d358763cbc0c08e5b045ecbf6aeb02dc0e86ffb910029bf9ebb5f": (99.5, 99.4),
    # distilbert-base-uncased
    "5e3f1108e3cb34ee048634875d8482665b65ac713291a7e32396fb18f6ff0063": (96.1, 95.7),
    # roberta-base
    "5bde1d28afb363d0103324efeb5afc8b2b397fe5e04beabb9b1ef355255ade81": (36.3, 35.6),
    # xlm-roberta-base
    "6fd4797bc397c3b8b55d6bb5740366b57e6a3ce91c04c77f22aafc0c128e6feb": (24.4, 22.5),
}
"""By the weights' SHA-256: percent in float32 and in int8, from benchmarks/models.py."""
_LONGEST_TRIAL = 512  # Attention over a limit of 32,768 tokens would take minutes.


@dataclass(frozen=True)
class WrittenManifest(Inferred):
    path: Path
    dimensions: int

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "path": str(self.path),
            "digest": self.manifest.digest,
            "dimensions": self.dimensions,
            "manifest": self.manifest.as_dict(),
            "origins": {key: setting.origin for key, setting in self.settings.items()},
            "assumed": [key for key, setting in self.settings.items() if setting.assumed],
            "notes": self.notes,
            "doubts": self.doubts,
        }


def pin(
    model: str,
    *,
    out: Path | None = None,
    force: bool = False,
    revision: str | None = None,
    onnx_file: str | None = None,
    settings_from: str | None = None,
    given: Mapping[str, object] = {},
    engine: str = DEFAULT_ENGINE,
) -> WrittenManifest:
    """Write a manifest for a repository or a folder. `given` holds flags, by manifest key."""
    source = open_source(model, revision)
    out = out or Path(f"{source.short_name}.toml")
    with own(out, force):
        inferred = infer(source, onnx_file, settings_from, given, not needs_our_graphs(engine))
        manifest = inferred.manifest
        dimensions, difference = _try_vectors(manifest, engine)
        write_atomically(out, as_toml(inferred, out.resolve().parent))
    notes = inferred.notes
    if manifest.quantize:
        notes.append(int8_note(manifest))
    if difference > manifest.tolerance:
        notes.append(
            f"In a trial batch a vector differed from its one-by-one value by {difference:.2g}, "
            f"above the tolerance of {manifest.tolerance:g}: expect `verify` to fail."
        )
    return WrittenManifest(manifest, inferred.settings, notes, inferred.doubts, out, dimensions)


def parse_prompts(flags: list[str]) -> dict[str, str]:
    """Parse the values of --prompt NAME=TEXT."""
    prompts: dict[str, str] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not (name and equals) or name in prompts:
            raise InputError(
                f"--prompt {flag!r}: give NAME=TEXT, as in 'query=query: ', and each name once."
            )
        prompts[name] = text
    return prompts


def _try_vectors(manifest: Manifest, name: str) -> tuple[int, float]:
    """Run the model. Return its vectors' size, and how far a batch is from one by one."""
    model = Model(manifest)
    tokenizer, engine = model.tokenizer, open_engine(model, spec=name)
    longest = min(manifest.max_length, _LONGEST_TRIAL)
    (tokens,) = tokenizer.encode(["a b c"])
    ids = tokens.ids if tokens.refusal is None else tokenizer.encode([""])[0].ids
    rows = [ids, np.pad(ids, (0, longest - min(len(ids), longest)), mode="edge")]
    if engine.takes_texts:
        rows = [engine.input(engine.row(each)) for each in tokenizer.encode(["a", "a b c"])]
    alone, together = (engine.encode(rows, how) for how in (Layout.own(), Layout.longest()))
    if not np.isfinite([alone, together]).all():
        raise InputError(f"{manifest.name} gave NaN or infinite vectors. Try another --onnx-file.")
    return alone.shape[1], float(np.abs(alone - together).max())


def as_toml(inferred: Inferred, folder: Path) -> bytes:
    """Write a manifest as TOML. Local files are named from `folder`, where it will lie."""
    document = inferred.manifest.as_dict(partial(os.path.relpath, start=folder))
    keys, tables = list(map(_comment, inferred.doubts)), list[str]()
    for key in ("format", "name", *inferred.settings, *_SHOWN_DEFAULTS, *_FILES):
        if (setting := inferred.settings.get(key)) and setting.assumed:
            keys.append(_comment(f"Assumed {key}: {setting.origin}."))
        if key in document:
            text = tomli_w.dumps({key: document[key]})
            (tables if text.startswith("[") else keys).append(text)
    return "\n".join(["".join(keys), *tables]).encode()


def _comment(text: str) -> str:
    return f"# {text.encode('unicode_escape').decode()}\n"


def int8_note(manifest: Manifest) -> str:
    advice = "`batch-budget verify --retrieval` measures it on your own data."
    if manifest.quantize != "int8-per-token" or manifest.model.sha256 not in RECALL_AT_10:
        return f"What int8 costs this model in recall has not been measured; {advice}"
    exact, rounded = RECALL_AT_10[manifest.model.sha256]
    figures = f"our XQuAD test gave a recall@10 of {rounded:.1f}%, and {exact:.1f}% in float32"
    if exact - rounded > _MOST_POINTS:
        return f"Int8 costs this model more than a point of recall: {figures}. Prefer float32."
    return f"Int8 costs this model less than a point of recall: {figures}."


def pin_at_first_use(repository: str, path: Path, any_architecture: bool) -> None:
    """Pin a repository that is used by its name, and print its settings."""
    source = open_source(repository)
    inferred = infer(source, any_architecture=any_architecture)
    _ = Model(inferred.manifest).tokenizer  # A manifest that cannot tokenise is not worth keeping.
    write_atomically(path, as_toml(inferred, path.parent))
    lines = [f"Pinned {inferred.manifest.model.file} of {repository} at commit {source.revision}:"]
    for key, setting in inferred.settings.items():
        origin = "assumed" if setting.assumed else setting.origin
        lines.append(f"  {key} = {json.dumps(setting.value, ensure_ascii=False)} ({origin})")
    lines += inferred.notes
    lines.append(f"Kept as {path}. For other settings: batch-budget manifest init {repository}")
    print("\n".join(lines), file=sys.stderr)


def show_pinned(console: Console, pinned: Mapping[str, Any]) -> None:
    manifest, origins, assumed = pinned["manifest"], pinned["origins"], pinned["assumed"]
    values = {key: json.dumps(manifest[key], ensure_ascii=False) for key in origins}
    rows = [(key, values[key], "assumed" if key in assumed else origins[key]) for key in origins]
    files = [(key, manifest[key]) for key in ("model", "config", "tokenizer") if key in manifest]
    for key, file in (*files, *(("dense", module) for module in manifest.get("dense", ()))):
        place = f"commit {file['revision'][:12]}" if "revision" in file else "the folder"
        rows.append((key, file["file"], place))
    console.print(table(("Key", "Value", "From"), rows, left=3))
    console.print()
    for note in pinned["notes"]:
        say(console, note, "yellow" if note in pinned["doubts"] else "")
    for key in assumed:
        say(console, f"Could not infer {key}, and assumed {values[key]}: {origins[key]}.", "yellow")
    path = shlex.quote(pinned["path"])
    first = f"Check {', '.join(assumed)} against the model's card, then run" if assumed else "Next"
    say(
        console,
        f"Wrote {path}, for vectors of {pinned['dimensions']} dimensions. "
        f"{first}: batch-budget verify --manifest {path}",
        "bold",
    )
