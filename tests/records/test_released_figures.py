"""Each stored sample gives the `--json` figures that the first release gave.

released.json was made with that release. It has the keys, each under its parent's name, and for
each part of each sample a digest of their values. Keys that were added since, and sentences, are
left out.
"""

import hashlib
import json
from pathlib import Path

import pytest

from tests.support import SAMPLES

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def figures(value, keys, parent=""):
    if isinstance(value, dict):
        known = [key for key in keys.get(parent, "").split("|") if key in value]
        return {key: figures(value[key], keys, key) for key in known}
    if isinstance(value, list):
        return [figures(item, keys, parent) for item in value]
    return f"{value:.9g}" if isinstance(value, float) else value


def digests(document, keys):
    parts = figures(document, keys).items()
    return {key: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:8] for key, part in parts}


@pytest.mark.parametrize("name", RELEASED["samples"])
def test_a_sample_gives_the_released_figures(cli, name):
    document = cli("report", SAMPLES / name, "--out", "report.md", "--json").json
    released = dict(part.split("=") for part in RELEASED["samples"][name].split())
    assert digests(document, RELEASED["keys"]).items() >= released.items()
