"""`manifest init`: infer a model's manifest, and try it before writing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.batch import Layout
from harness.core.engine import DEFAULT_ENGINE, needs_our_graphs
from harness.core.errors import InputError
from harness.files.atomic import own, write_atomically
from harness.model.engines.registry import open_engine
from harness.model.manifest import Manifest
from harness.model.model import Model
from harness.model.pin.infer import infer, name_of
from harness.model.pin.int8 import int8_note
from harness.model.pin.settings import Setting
from harness.model.pin.source import open_source
from harness.model.pin.toml import as_toml

_LONGEST_TRIAL = 512  # Attention over a limit of 32,768 tokens would take minutes.


@dataclass(frozen=True)
class WrittenManifest:
    path: Path
    manifest: Manifest
    settings: dict[str, Setting]
    notes: list[str]
    doubts: list[str]
    """Those of the notes that are assumptions."""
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
    out = out or Path(f"{name_of(source)}.toml")
    with own(out, force):
        inferred = infer(source, onnx_file, settings_from, given, not needs_our_graphs(engine))
        manifest = inferred.manifest
        dimensions, difference = _try(manifest, engine)
        write_atomically(out, as_toml(inferred, out.resolve().parent))
    doubts = [f"Assumed that {each}." for each in inferred.assumptions]
    notes = [*inferred.notes, *doubts]
    if manifest.quantize:
        notes.append(int8_note(manifest))
    if difference > manifest.tolerance:
        notes.append(
            f"In a trial batch a vector differed from its one-by-one value by {difference:.2g}, "
            f"above the tolerance of {manifest.tolerance:g}: expect `verify` to fail."
        )
    return WrittenManifest(out, manifest, inferred.settings, notes, doubts, dimensions)


def parse_prompts(flags: list[str]) -> dict[str, str]:
    """From --prompt NAME=TEXT."""
    prompts: dict[str, str] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not (name and equals) or name in prompts:
            raise InputError(
                f"--prompt {flag!r}: give NAME=TEXT, as in 'query=query: ', and each name once."
            )
        prompts[name] = text
    return prompts


def _try(manifest: Manifest, name: str) -> tuple[int, float]:
    """The vectors' size, and how far a padded batch is from one by one."""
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
