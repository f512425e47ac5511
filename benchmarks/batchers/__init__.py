"""`verify` on batchers with known faults (zoo.py), and on real libraries' (libraries.py)."""

import json
import subprocess
import sys
from pathlib import Path

from harness.system.outputs import write_atomically

ROOT = Path(__file__).parent.parent.parent


def figures(result, seconds):
    """What one run of `verify` found, from its `--json` document."""
    (found,), case = result["verifications"], result.get("reproducer")
    row = {
        "seconds": round(seconds, 1),
        "latency_ms": found["latency_ms"] and round(found["latency_ms"], 1),
        "cases": found["cases"],
        "problems": [defect["problem"] for defect in found["defects"]],
    }
    if case:
        row["trigger"], row["repeats"] = case["trigger"], [case["repeats"], case["tries"]]
        row["texts_of_calls"] = [len(call["texts"]) for call in case["calls"]]
    return row


def script_fails(result, *words):
    """Whether the reproducer shows a fault, in a Python that cannot import this project."""
    barred = "import runpy, sys; sys.modules['harness'] = None; del sys.argv[0]; "
    code = barred + "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", code, result["reproducer"]["path"], *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    return done.returncode == 1 and "Traceback" not in done.stderr


def stored(out):
    return json.loads(out.read_text()) if out.exists() else {}


def store(out, table, rows):
    """Beside the tables that are there, with a line for each row."""
    tables = stored(out) | {table: rows}
    parts = [
        f" {json.dumps(name)}: [\n" + ",\n".join(f"  {json.dumps(row)}" for row in own) + "\n ]"
        for name, own in tables.items()
    ]
    write_atomically(out, ("{\n" + ",\n".join(parts) + "\n}\n").encode())
