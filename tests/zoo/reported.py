"""Batchers after faults and designs in public bug reports. They were model-written."""

import asyncio
import hashlib
import time

import numpy as np


def encode(texts):
    seeds = [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:8] for text in texts]
    rows = np.array(
        [np.random.default_rng(int.from_bytes(seed)).standard_normal(32) for seed in seeds]
    )
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def batching(run):
    """A correct batcher of up to 32 texts around `run`. An error goes to the whole batch."""
    waiting, tasks = [], set()

    async def work():
        while waiting:
            await asyncio.sleep(0.003)
            batch, waiting[:] = waiting[:32], waiting[32:]
            try:
                rows = run([text for text, _ in batch])
            except Exception as error:
                rows = [error] * len(batch)
            for (_, answer), row in zip(batch, rows, strict=False):
                if not answer.done():
                    (answer.set_exception if isinstance(row, Exception) else answer.set_result)(row)
        tasks.clear()

    async def embed(texts):
        answers = [asyncio.get_running_loop().create_future() for _ in texts]
        waiting.extend(zip(texts, answers, strict=False))
        if not tasks:
            tasks.add(asyncio.create_task(work()))
        return np.array(await asyncio.gather(*answers))

    return embed


async def model(texts):
    await asyncio.sleep(0.003)
    return encode(texts)


def _like_a_tokenizer(texts):
    if any(0xD800 <= ord(each) <= 0xDFFF for text in texts for each in text):
        raise TypeError("input must be a string")
    return encode(texts)


def _halves_in_the_wrong_order(texts):
    if len(texts) > 1 and sum(min(len(text.split()), 512) for text in texts) > 4096:
        half = len(texts) // 2
        return np.concatenate([encode(texts[half:]), encode(texts[:half])])
    return encode(texts)


poisoned = batching(_like_a_tokenizer)
token_budget = batching(_halves_in_the_wrong_order)
accident = batching(lambda texts: texts.finished if len(texts) > 4 else encode(texts))


def _caching_calls(key):
    store = {}

    async def embed(texts):
        if key(texts) not in store:
            store[key(texts)] = await model(texts)
        return store[key(texts)].copy()

    return embed


def _caching_texts(key, hand_out=np.copy):
    store = {}

    async def embed(texts):
        if new := [text for text in texts if key(text) not in store]:
            for text, row in zip(new, await model(new), strict=False):
                store.setdefault(key(text), row)
        return [hand_out(store[key(text)]) for text in texts]

    return embed


joined_key = _caching_calls(" ".join)
sorted_key = _caching_calls(lambda texts: tuple(sorted(texts)))
ascii_key = _caching_texts(lambda text: text.encode("ascii", "ignore"))
shared_vector = _caching_texts(lambda text: text, hand_out=lambda row: row)

_permits = asyncio.Semaphore(64)


async def leaking_permit(texts):
    await _permits.acquire()
    await asyncio.sleep(0.0005)
    try:
        return await model(texts)
    finally:
        _permits.release()


_loading, _window = [], [0, 0]


async def slow_to_load(texts):
    _loading[:] = _loading or [asyncio.ensure_future(asyncio.sleep(15))]
    await asyncio.shield(_loading[0])
    return await model(texts)


async def iterator(texts):
    return iter((await model(texts)).tolist())


class RateLimited(Exception):
    pass


async def rate_limited(texts):
    if (now := int(time.monotonic() // 10)) != _window[0]:
        _window[:] = now, 0
    _window[1] += 1
    if _window[1] > 300:
        raise RateLimited("300 calls in 10 s")
    return await model(texts)


FAULTY = (
    *("poisoned", "accident", "token_budget", "joined_key", "sorted_key", "ascii_key"),
    *("shared_vector", "leaking_permit"),
)
CORRECT = ("slow_to_load", "iterator", "rate_limited")
REFUSALS = {"rate_limited": ["RateLimited"]}
