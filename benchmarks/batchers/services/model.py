"""A stand-in for a model, which takes 5 ms a batch and refuses an overlong text."""

import hashlib
import time

MOST_CHARACTERS = 2000


def check(text):
    if len(text) > MOST_CHARACTERS:
        raise ValueError("the text is too long")
    return text


def encode(texts):
    time.sleep(0.005)
    digests = [hashlib.shake_128(text.encode(errors="replace")).digest(16) for text in texts]
    return [[byte / 128 - 1 for byte in digest] for digest in digests]
