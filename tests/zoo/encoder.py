"""A fake embedding model: deterministic unit vectors, about 5 ms a batch."""

import hashlib
import time

import numpy as np

DIM = 32
MAX_CHARS = 2000


def encode(texts):
    """Return a (len(texts), DIM) float32 array; one overlong text fails the whole batch."""
    time.sleep(0.005)
    out = np.empty((len(texts), DIM), dtype=np.float32)
    for i, text in enumerate(texts):
        if len(text) > MAX_CHARS:
            raise ValueError(f"text has {len(text)} characters; the limit is {MAX_CHARS}")
        digest = hashlib.shake_256(text.encode("utf-8", "surrogatepass")).digest(DIM * 4)
        out[i] = np.frombuffer(digest, dtype="<i4")
    return out / np.linalg.norm(out, axis=1, keepdims=True)
