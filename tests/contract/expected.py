"""Compares figures with those kept in figures/. Keys may be added, but none may change or go.

To write the files again: `WRITE_FIGURES=1 pytest tests/contract`, and then read the diff.
"""

import json
import math
import os
from pathlib import Path

FIGURES = Path(__file__).with_name("figures")
WIDTH = 120
# Only the presence of these keys is promised. Their wording is free.
PROSE = {
    *("advice", "claim", "evidence", "invalid_because", "load_in_words", "next_steps", "note"),
    *("reason", "reference", "rollback", "script", "sentence", "traffic_note", "warnings"),
    "why_not_tested",
}


def check(name, found, unpinned=()):
    """Assert that `found` holds all of figures/NAME.json. Keys in `unpinned` may have any value."""
    found = _figures(json.loads(json.dumps(found)), PROSE.union(unpinned))
    changed = list(differences(_kept(name, found), found))
    assert not changed, "\n".join([f"{len(changed)} figures of {name} differ:", *changed[:40]])


def check_names(name, found):
    """Assert that each list in `found` holds the names that figures/NAME.json has for it."""
    kept = _kept(name, {owner: sorted(names) for owner, names in found.items()})
    gone = [f"{owner} {each}" for owner in kept for each in kept[owner] if each not in found[owner]]
    assert not gone, f"gone from {name}: {gone}"


def _kept(name, found):
    path = FIGURES / f"{name}.json"
    if os.environ.get("WRITE_FIGURES") == "1":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_layout(found) + "\n", "utf-8")
    return json.loads(path.read_text("utf-8"), object_hook=_rows)


def differences(kept, found, place=""):
    """Yield a line for each figure of `kept` that `found` lacks or gives otherwise."""
    if isinstance(kept, dict) and isinstance(found, dict):
        for key, value in kept.items():
            if key in found:
                yield from differences(value, found[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(kept, list) and isinstance(found, list) and len(kept) == len(found):
        for number, pair in enumerate(zip(kept, found, strict=True)):
            yield from differences(*pair, f"{place}[{number}]")
    elif isinstance(kept, float) and isinstance(found, float):
        if not math.isclose(kept, found, rel_tol=2e-6, abs_tol=1e-12):
            yield f"{place} was {kept}, and is {found}"
    elif kept != found:
        yield f"{place} was {kept!r:.200}, and is {found!r:.200}"


def _figures(value, unpinned):
    if isinstance(value, dict):
        return {k: "*" if k in unpinned else _figures(v, unpinned) for k, v in value.items()}
    if isinstance(value, list):
        return [_figures(item, unpinned) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _rows(value):
    if value.keys() == {"COLUMNS", "ROWS"}:
        return [dict(zip(value["COLUMNS"], row, strict=True)) for row in value["ROWS"]]
    return value


def _is_table(value):
    return (
        isinstance(value, list)
        and len(value) > 1
        and all(isinstance(row, dict) and list(row) == list(value[0]) for row in value)
        and all(len(_line(list(row.values()))) <= 2 * WIDTH for row in value)
    )


def _line(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _layout(value, indent=""):
    """Write JSON in short lines. A list of like objects becomes a table, with a row a line."""
    inner = indent + " "
    if _is_table(value):
        rows = ",\n".join(inner + _line(list(row.values())) for row in value)
        return f'{{"COLUMNS":{_line(list(value[0]))},"ROWS":[\n{rows}]}}'
    if not isinstance(value, dict | list) or len(_line(value)) <= WIDTH:
        return _line(value)
    if isinstance(value, dict):
        ends, parts = "{}", [f"{_line(k)}:{_layout(v, inner)}" for k, v in value.items()]
    else:
        ends, parts = "[]", [_layout(item, inner) for item in value]
    lines = parts[:1]
    for part in parts[1:]:
        joined = f"{lines[-1]}, {part}"
        if len(joined) <= WIDTH and "\n" not in joined:
            lines[-1] = joined
        else:
            lines.append(part)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + ends[1]
