"""What `manifest init` found, and what it had to assume."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from harness.report.text import say, table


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
