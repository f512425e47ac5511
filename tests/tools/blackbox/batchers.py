"""Small batchers, each with one fault or none. They were written knowing how `verify` works.

tests/zoo/ has those that were not.
"""

import asyncio
import contextlib
import hashlib
import os
import threading
import time

import numpy as np

BATCH_S, WINDOW_S, MAX_BATCH, MOST_WORDS = 0.005, 0.003, 16, 400


def vector_of(text):
    if len(text.split()) > MOST_WORDS:
        raise ValueError("the text is too long")
    seed = hashlib.shake_128(text.encode(errors="replace")).digest(24)
    vector = np.frombuffer(seed, np.uint8).astype(np.float32) - 127.5
    return vector / np.linalg.norm(vector)


def alone(texts):
    return [vector_of(text) for text in texts]


class Sound:
    """A size-or-timeout batcher on asyncio. Each fault below replaces one of its steps."""

    def __init__(self):
        self.waiting, self.worker = [], None

    async def embed(self, texts):
        self.check(texts)
        self.waiting.append((texts, answer := asyncio.get_running_loop().create_future()))
        if self.worker is None:
            self.worker = asyncio.create_task(self.work())
        return await answer

    def check(self, texts):
        alone(texts)

    async def work(self):
        while self.waiting:
            await self.gather()
            calls, self.waiting = self.waiting[:MAX_BATCH], self.waiting[MAX_BATCH:]
            try:
                rows = await self.encode([text for texts, _ in calls for text in texts])
            except ValueError as error:
                for _, answer in calls:
                    if not answer.done():
                        answer.set_exception(error)
            else:
                self.deliver(calls, rows)
        self.worker = None

    async def gather(self):
        await asyncio.sleep(WINDOW_S)

    async def encode(self, texts):
        await asyncio.sleep(BATCH_S)
        return np.array(alone(texts))

    def deliver(self, calls, rows):
        for texts, answer in calls:
            if not answer.done():
                answer.set_result(rows[: len(texts)])
            rows = rows[len(texts) :]


class RoundsInBatches(Sound):
    async def encode(self, texts):
        rows = await super().encode(texts)
        return rows.astype(np.float16) if len(texts) > 1 else rows


class Overloaded(RuntimeError):
    pass


class ShedsLoad(Sound):
    def check(self, texts):
        if len(self.waiting) >= 2 or len(texts) > 32:
            raise Overloaded
        super().check(texts)


class CutsLongTexts(Sound):
    def check(self, texts):
        pass

    async def encode(self, texts):
        return await super().encode([" ".join(text.split()[:128]) for text in texts])


class Cached(Sound):
    key = staticmethod(str)

    def __init__(self):
        super().__init__()
        self.cache = {}

    async def embed(self, texts):
        if new := {self.key(t): t for t in reversed(texts) if self.key(t) not in self.cache}:
            self.cache |= zip(new, await super().embed(list(new.values())), strict=True)
        return [self.cache[self.key(text)].copy() for text in texts]


class DropsLeaversButNotTheirRows(Sound):
    def deliver(self, calls, rows):
        super().deliver([call for call in calls if not call[1].cancelled()], rows)


class DiesWhenACallerLeaves(Sound):
    """As in Ray's issue 41057."""

    def deliver(self, calls, rows):
        for texts, answer in calls:
            answer.set_result(rows[: len(texts)])
            rows = rows[len(texts) :]


class LeaksASlotWhenACallerLeaves(Sound):
    open = 0

    async def embed(self, texts):
        self.check(texts)
        if self.open >= 200:
            raise asyncio.QueueFull
        self.open += 1
        rows = await super().embed(texts)
        self.open -= 1
        return rows


class SharesAFutureBetweenEqualTexts(Sound):
    def __init__(self):
        super().__init__()
        self.running = {}

    async def embed(self, texts):
        if (key := tuple(texts)) not in self.running:
            self.running[key] = asyncio.ensure_future(super().embed(texts))
            self.running[key].add_done_callback(lambda _: self.running.pop(key))
        return await self.running[key]


class SharesAnError(Sound):
    """As in LitServe's issue 340."""

    def check(self, texts):
        pass


class DoesNotSortBack(Sound):
    """As in KServe's issue 5565."""

    async def encode(self, texts):
        return await super().encode(sorted(texts, key=len))


class LosesTheEndOfALargeCall(Sound):
    """As in BentoML's issue 1593."""

    async def encode(self, texts):
        return await super().encode(texts[:256])


class ReusesItsBuffer(Sound):
    buffer = np.zeros((1024, 24), np.float32)

    async def encode(self, texts):
        self.buffer[: len(texts)] = await super().encode(texts)
        return self.buffer


class HasNoTimer(Sound):
    async def gather(self):
        while len(self.waiting) < 8:
            await asyncio.sleep(0.005)


class ScalesByTheBatch(Sound):
    """Dynamic int8 quantisation."""

    async def encode(self, texts):
        rows = await super().encode(texts)
        step = np.abs(rows).max() / 127
        return np.round(rows / step) * step


class CachesByLowerCase(Cached):
    key = staticmethod(str.lower)


class CachesItsSwaps(Cached, DoesNotSortBack):
    pass


class BlocksItsLoopOnAnEmptyText(Sound):
    def check(self, texts):
        if "" in texts:
            threading.Event().wait()
        super().check(texts)


class EndsTheProcessOnANul(Sound):
    def check(self, texts):
        if any("\x00" in text for text in texts):
            os._exit(1)
        super().check(texts)


class SleepsForGoodWhenIdle(Sound):
    last_s = None

    async def gather(self):
        if self.last_s is not None and time.monotonic() - self.last_s > 2:
            await asyncio.Event().wait()
        await super().gather()
        self.last_s = time.monotonic()


class Locked:
    """No batching, on threads."""

    def __init__(self):
        self.lock = threading.Lock()

    def embed(self, texts):
        with self.lock:
            self.texts = texts
            time.sleep(BATCH_S / 2)
            return alone(self.texts)


class ForgetsItsLock(Locked):
    def __init__(self):
        self.lock = contextlib.nullcontext()


CORRECT = (Sound, RoundsInBatches, ShedsLoad, CutsLongTexts, Cached, Locked)
FAULTY = (
    DropsLeaversButNotTheirRows,
    DiesWhenACallerLeaves,
    LeaksASlotWhenACallerLeaves,
    SharesAFutureBetweenEqualTexts,
    SharesAnError,
    DoesNotSortBack,
    LosesTheEndOfALargeCall,
    ReusesItsBuffer,
    HasNoTimer,
    ScalesByTheBatch,
    CachesByLowerCase,
    CachesItsSwaps,
    BlocksItsLoopOnAnEmptyText,
    EndsTheProcessOnANul,
    SleepsForGoodWhenIdle,
    ForgetsItsLock,
)
