"""A user's file of engines. None needs a model."""

import hashlib
import os
import sys
import threading
import time

import numpy as np

import harness

THREADS_AT_IMPORT = int(os.environ.get("OMP_NUM_THREADS", "0"))


def encode(texts):
    digests = [hashlib.sha256(text.encode()).digest() for text in texts]
    return np.array([list(digest) for digest in digests], np.float64) - 100


def talks(texts):
    print("a line on standard output")
    return encode(texts)


def sleeps(texts):
    time.sleep(0.005)
    return encode(texts)


def computes(texts):
    hashlib.sha256(bytes(5_000_000)).digest()  # It lets go of the interpreter's lock.
    return encode(texts)


def starts_threads(texts):
    if not _TEAM:
        from concurrent.futures import ThreadPoolExecutor

        _TEAM.append(ThreadPoolExecutor(3))
    together = threading.Barrier(3)
    list(_TEAM[0].map(lambda _: (together.wait(), computes(texts)), range(3)))
    return encode(texts)


_TEAM = []


def limit(texts):
    return [[THREADS_AT_IMPORT]] * len(texts)


def sorts(texts):
    return encode(sorted(texts))


def misbehaves(texts):
    for text in texts:
        if "raise" in text:
            raise ValueError(text)
        if text == "exit":
            sys.exit()
        if text == "die":
            os._exit(0)
        if text == "hang":
            time.sleep(60)
    return encode(texts)[1:] if "short" in texts else encode(texts)


class Sums(harness.Engine):
    def run(self, inputs, layout):
        return [[ids.sum(), len(ids)] for ids in inputs]
