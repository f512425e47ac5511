"""Correct micro-batchers of four different designs."""

import asyncio
import queue
import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import Future

import numpy as np

from .encoder import DIM, MAX_CHARS, encode


class EmbeddingError(Exception):
    """The model rejected one of this call's texts."""


def snapshot(texts):
    texts = list(texts)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("texts must be strings")
    return texts


def encode_each(texts):
    """Return a vector or an exception for each text, bisecting a batch that fails."""
    try:
        return list(encode(texts))
    except Exception as exc:
        if len(texts) <= 1:
            return [exc] * len(texts)
    middle = len(texts) // 2
    return encode_each(texts[:middle]) + encode_each(texts[middle:])


class LingeringQueue:
    """One worker thread behind a bounded queue, retrying a failed batch call by call.

    A lone call waits 80 ms for company, a full queue blocks, the first batch pays a 0.7 s
    warm-up, and results are read-only views of an array that is never reused.
    """

    max_batch = 96
    max_wait = 0.08

    def __init__(self):
        self.queue = queue.Queue(maxsize=16)
        threading.Thread(target=self.worker, daemon=True).start()

    def embed(self, texts):
        future = Future()
        self.queue.put((snapshot(texts), future))
        return future.result()

    def worker(self):
        batch = self.collect()
        time.sleep(0.7)  # Stands in for loading the model on first use.
        while True:
            self.run(batch)
            batch = self.collect()

    def collect(self):
        batch = [self.queue.get()]
        size = len(batch[0][0])
        deadline = time.monotonic() + self.max_wait
        while size < self.max_batch and (left := deadline - time.monotonic()) > 0:
            try:
                batch.append(self.queue.get(timeout=left))
            except queue.Empty:
                break
            size += len(batch[-1][0])
        return batch

    def run(self, batch):
        try:
            vectors = encode([text for texts, _ in batch for text in texts])
        except Exception as exc:
            if len(batch) == 1:
                batch[0][1].set_exception(exc)
            else:
                for request in batch:
                    self.run([request])
            return
        vectors.flags.writeable = False
        offset = 0
        for texts, future in batch:
            future.set_result(vectors[offset : offset + len(texts)])
            offset += len(texts)


class LeaderFollower:
    """No background thread: a waiting caller runs the batch for everyone.

    Results are lists of Python floats, duplicates reach the model once, and model errors
    are wrapped in EmbeddingError.
    """

    def __init__(self):
        self.changed = threading.Condition()
        self.pending = []
        self.busy = False

    def embed(self, texts):
        texts, future = snapshot(texts), Future()
        if not texts:
            return []
        batch = None
        with self.changed:
            self.pending.append((texts, future))
            self.changed.wait_for(lambda: future.done() or not self.busy)
            if not future.done():
                self.busy = True
                batch, self.pending = self.pending, []
        if batch:
            self.lead(batch)
        rows = future.result()
        for i, row in enumerate(rows):
            if isinstance(row, Exception):
                raise EmbeddingError(f"text {i}: {row}") from row
        return [row.tolist() for row in rows]

    def lead(self, batch):
        try:
            unique = list(dict.fromkeys(text for texts, _ in batch for text in texts))
            outcomes = dict(zip(unique, encode_each(unique), strict=False))
            for texts, future in batch:
                future.set_result([outcomes[text] for text in texts])
        finally:
            with self.changed:
                # If the leader was interrupted, the next one takes over its followers.
                self.pending.extend(request for request in batch if not request[1].done())
                self.busy = False
                self.changed.notify_all()


class SingleFlightCache:
    """An exact-text LRU cache in which concurrent callers of a text share one computation.

    Hits return without yielding, an overlong text is refused before queueing, the flush task
    exits when idle, and results are lists of separate one-dimensional arrays.
    """

    capacity = 256
    max_batch = 64

    def __init__(self):
        self.cache = OrderedDict()
        self.in_flight = {}
        self.task = None

    async def embed(self, texts):
        texts = snapshot(texts)
        if any(len(text) > MAX_CHARS for text in texts):
            raise ValueError(f"texts are limited to {MAX_CHARS} characters")
        loop = asyncio.get_running_loop()
        found, waiting = {}, {}
        for text in texts:
            if text in self.cache:
                self.cache.move_to_end(text)
                found[text] = self.cache[text]
                continue
            if text not in self.in_flight or self.in_flight[text].get_loop() is not loop:
                self.in_flight[text] = loop.create_future()
            waiting[text] = self.in_flight[text]
        if waiting and (self.task is None or self.task.done()):
            self.task = loop.create_task(self.flush())
        for text, future in waiting.items():
            # The shield keeps one caller's cancellation away from the shared future.
            found[text] = await asyncio.shield(future)
            if isinstance(found[text], Exception):
                raise found[text]
        return [found[text].copy() for text in texts]

    async def flush(self):
        await asyncio.sleep(0.003)
        while self.in_flight:
            texts = list(self.in_flight)[: self.max_batch]
            for text, outcome in zip(
                texts, await asyncio.to_thread(encode_each, texts), strict=False
            ):
                self.in_flight.pop(text).set_result(outcome)
                if not isinstance(outcome, Exception):
                    self.cache[text] = outcome.copy()
            while len(self.cache) > self.capacity:
                self.cache.popitem(last=False)


class LengthLanes:
    """Texts are routed by length to three lanes that run in parallel.

    A call is spread over several batches, later calls overtake earlier ones, and results are
    float64 arrays in column-major order.
    """

    # Batch size and linger in seconds for short, medium and long texts.
    settings = ((64, 0.001), (32, 0.008), (16, 0.03))

    def __init__(self):
        self.lanes = [deque() for _ in self.settings]
        self.tasks = [None] * len(self.settings)

    async def embed(self, texts):
        loop = asyncio.get_running_loop()
        futures = []
        for text in snapshot(texts):
            lane = (len(text) > 32) + (len(text) > 256)
            futures.append(loop.create_future())
            self.lanes[lane].append((text, futures[-1]))
            if self.tasks[lane] is None or self.tasks[lane].done():
                self.tasks[lane] = loop.create_task(self.drain(lane))
        out = np.empty((len(futures), DIM), dtype=np.float64, order="F")
        for i, outcome in enumerate(await asyncio.gather(*futures)):
            if isinstance(outcome, Exception):
                raise outcome
            out[i] = outcome
        return out

    async def drain(self, lane):
        items = self.lanes[lane]
        size, linger = self.settings[lane]
        while items:
            if len(items) < size:
                await asyncio.sleep(linger)
            batch = [items.popleft() for _ in range(min(size, len(items)))]
            outcomes = await asyncio.to_thread(encode_each, [text for text, _ in batch])
            for (_, future), outcome in zip(batch, outcomes, strict=False):
                if not future.done():
                    future.set_result(outcome)


BATCHERS = {
    "lingering_queue": LingeringQueue,
    "leader_follower": LeaderFollower,
    "single_flight_cache": SingleFlightCache,
    "length_lanes": LengthLanes,
}
