"""What each dense layer's input looks like in float32, on a fixed sample of texts.

The sample is part of the contract of `int8-calibrated`: another sample would give other vectors.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from harness.model.architectures.network import Network
from harness.model.manifest import Manifest
from harness.model.pooling import Floats, Rows
from harness.model.tokenizer import Tokenizer

TEXTS_FILE = Path(__file__).with_name("calibration.txt")
_LONGEST = 256
_RANDOM_LENGTHS = (1,) * 32 + (2,) * 16 + (4,) * 8 + (8, 32, 64)
"""Attention averages least over the shortest rows, so those give its largest outputs."""


class Channels(NamedTuple):
    """Of one value in the graph: each channel's largest magnitude, and its mean."""

    peak: Floats
    mean: Floats
    in_steps: bool = False
    """The value has been scaled for rounding already."""

    @classmethod
    def of(cls, rows: Floats) -> "Channels":
        return cls(np.abs(rows).max(axis=0), rows.mean(axis=0))


class LayerInputs(NamedTuple):
    """The inputs of a layer's dense layers, in the order in which they run."""

    attention: Channels
    context: Channels
    feed_forward: Channels
    inner: Channels


Calibration = Sequence[LayerInputs]


def sample_rows(manifest: Manifest, network: Network) -> Rows:
    """The texts, and some rows of random tokens, which stand for text that is unlike them.

    Of the manifest only the tokenizer counts, so that manifests with other prompts share graphs.
    """
    longest, vocabulary = min(network.max_length, _LONGEST), len(network.words)
    plain = replace(
        manifest,
        prefix="",
        prompts={},
        lowercase=False,
        split_whitespace=False,
        added_tokens=(),
        max_length=longest,
        overlong="truncate",
        truncation_side="right",
    )
    texts = Tokenizer(plain).encode(TEXTS_FILE.read_text(encoding="utf-8").splitlines())
    # NumPy promises that this generator's numbers never change.
    draw = np.random.RandomState(1).randint
    rows = [draw(vocabulary, size=min(n, longest), dtype=np.int32) for n in _RANDOM_LENGTHS]
    return rows + [text.ids % np.int32(vocabulary) for text in texts if not text.refusal]
