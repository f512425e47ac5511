"""Micro-batchers with one bug each. The two base classes are sound."""

import asyncio
import queue
import threading
import time
from collections import OrderedDict, namedtuple
from concurrent.futures import Future

import numpy as np

from .encoder import DIM, encode

Request = namedtuple("Request", "texts future")


def flatten(batch):
    return [text for request in batch for text in request.texts]


def split(batch, vectors):
    return np.split(vectors, np.cumsum([len(request.texts) for request in batch])[:-1])


def run_isolated(model, batch):
    """Return vectors or an exception for each request, retrying singly if the batch fails."""
    try:
        return split(batch, model(flatten(batch)))
    except Exception as exc:
        if len(batch) == 1:
            return [exc]
    return [run_isolated(model, [request])[0] for request in batch]


def resolve(future, outcome):
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class ThreadBatcher:
    max_batch = 64
    max_wait = 0.004

    def __init__(self):
        self.queue = queue.Queue()
        threading.Thread(target=self.worker, daemon=True).start()

    def embed(self, texts):
        request = Request(list(texts), Future())
        self.queue.put(request)
        return request.future.result()

    def collect(self):
        batch = [self.queue.get()]
        size = len(batch[0].texts)
        deadline = time.monotonic() + self.max_wait
        while size < self.max_batch and (left := deadline - time.monotonic()) > 0:
            try:
                batch.append(self.queue.get(timeout=left))
            except queue.Empty:
                break
            size += len(batch[-1].texts)
        return batch

    def model(self, texts):
        return encode(texts)

    def process(self, batch):
        for request, outcome in zip(batch, run_isolated(self.model, batch), strict=False):
            resolve(request.future, outcome)

    def worker(self):
        while True:
            self.process(self.collect())


class AsyncBatcher:
    max_batch = 64
    max_wait = 0.004

    def __init__(self):
        self.queue = asyncio.Queue()
        self.task = None

    def start(self):
        if self.task is None:
            self.task = asyncio.create_task(self.worker())

    async def embed(self, texts):
        self.start()
        request = Request(list(texts), asyncio.get_running_loop().create_future())
        self.queue.put_nowait(request)
        return await request.future

    async def collect(self):
        batch = [await self.queue.get()]
        await asyncio.sleep(self.max_wait)
        size = len(batch[0].texts)
        while size < self.max_batch and not self.queue.empty():
            batch.append(self.queue.get_nowait())
            size += len(batch[-1].texts)
        return batch

    def model(self, texts):
        return encode(texts)

    async def process(self, batch):
        outcomes = await asyncio.to_thread(run_isolated, self.model, batch)
        for request, outcome in zip(batch, outcomes, strict=False):
            resolve(request.future, outcome)

    async def worker(self):
        while True:
            await self.process(await self.collect())


class SharedFate(AsyncBatcher):
    """One caller's bad text raises in every caller that shared its batch."""

    async def process(self, batch):
        try:
            vectors = await asyncio.to_thread(self.model, flatten(batch))
        except Exception as exc:
            for request in batch:
                resolve(request.future, exc)
            return
        offset = 0
        for request in batch:
            end = offset + len(request.texts)
            resolve(request.future, vectors[offset:end])
            offset = end


class LengthSorted(ThreadBatcher):
    """Batches over 48 texts are sorted by length, then permuted again instead of unsorted."""

    chunk_size = 48

    def model(self, texts):
        if len(texts) <= self.chunk_size:
            return encode(texts)
        # Similar lengths in a chunk mean less padding.
        order = np.argsort([len(text) for text in texts], kind="stable")
        parts = []
        for start in range(0, len(order), self.chunk_size):
            chunk = order[start : start + self.chunk_size]
            parts.append(encode([texts[i] for i in chunk]))
        return np.concatenate(parts)[order]


class CancelKillsWorker(AsyncBatcher):
    """A caller cancelled while the model runs makes set_result raise, killing the worker."""

    async def process(self, batch):
        # Spend no model time on clients that have gone away.
        live = [request for request in batch if not request.future.cancelled()]
        if not live:
            return

        outcomes = await asyncio.to_thread(run_isolated, self.model, live)
        for request, outcome in zip(live, outcomes, strict=False):
            if isinstance(outcome, Exception):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(outcome)


class PrefixDedup(AsyncBatcher):
    """Texts in one batch with equal length and the same first 128 characters share a vector."""

    @staticmethod
    def key(text):
        return len(text), text[:128]

    def model(self, texts):
        rows, unique, index = {}, [], []
        for text in texts:
            key = self.key(text)
            if key not in rows:
                rows[key] = len(unique)
                unique.append(text)
            index.append(rows[key])
        return encode(unique)[index]


class DroppedOverflow(ThreadBatcher):
    """A request that would exceed the batch's character budget is dequeued and forgotten."""

    max_chars = 16000

    def collect(self):
        batch = [self.queue.get()]
        used = sum(len(str(text)) for text in batch[0].texts)
        deadline = time.monotonic() + self.max_wait
        while len(flatten(batch)) < self.max_batch and (left := deadline - time.monotonic()) > 0:
            try:
                request = self.queue.get(timeout=left)
            except queue.Empty:
                break
            used += sum(len(str(text)) for text in request.texts)
            if used > self.max_chars:
                break
            batch.append(request)
        return batch


class LostWakeup(AsyncBatcher):
    """The wake-up is cleared after the batch, so a mid-batch arrival waits for another call."""

    def __init__(self):
        super().__init__()
        self.pending = []
        self.wakeup = asyncio.Event()

    async def embed(self, texts):
        self.start()
        request = Request(list(texts), asyncio.get_running_loop().create_future())
        self.pending.append(request)
        self.wakeup.set()
        return await request.future

    async def worker(self):
        while True:
            await self.wakeup.wait()
            await asyncio.sleep(self.max_wait)
            batch, self.pending = self.pending, []
            await self.process(batch)
            self.wakeup.clear()


class RingBufferViews(ThreadBatcher):
    """Results are views of a ring buffer, so vectors a caller keeps change 1,024 rows later."""

    capacity = 1024

    def __init__(self):
        self.ring = np.empty((self.capacity, DIM), dtype=np.float32)
        self.head = 0
        super().__init__()

    def model(self, texts):
        vectors = encode(texts)
        if len(vectors) > self.capacity:
            return vectors
        if self.head + len(vectors) > self.capacity:
            self.head = 0
        out = self.ring[self.head : self.head + len(vectors)]
        out[:] = vectors
        self.head += len(vectors)
        return out


class TimestampIds(ThreadBatcher):
    """Request ids are millisecond timestamps, so simultaneous callers get each other's results."""

    def __init__(self):
        self.results = OrderedDict()
        self.lock = threading.Lock()
        super().__init__()

    def embed(self, texts):
        request_id = f"req-{int(time.time() * 1000)}"
        ready = threading.Event()

        def store(future):
            with self.lock:
                self.results[request_id] = future
                if len(self.results) > 10000:
                    self.results.popitem(last=False)
            ready.set()

        request = Request(list(texts), Future())
        request.future.add_done_callback(store)
        self.queue.put(request)
        ready.wait()
        return self.results[request_id].result()


class LeakedSlots(ThreadBatcher):
    """A failed call never frees its admission slot; after 40 failures everyone is refused."""

    max_in_flight = 40
    admission_timeout = 3.0

    def __init__(self):
        self.slots = threading.Semaphore(self.max_in_flight)
        super().__init__()

    def embed(self, texts):
        if not self.slots.acquire(timeout=self.admission_timeout):
            raise RuntimeError("embedding service overloaded")
        vectors = super().embed(texts)
        self.slots.release()
        return vectors


class EvictedHit(AsyncBatcher):
    """A cache hit can be evicted while the call awaits its misses, which raises KeyError."""

    capacity = 512

    def __init__(self):
        super().__init__()
        self.cache = OrderedDict()

    async def embed(self, texts):
        texts = list(texts)
        misses = [text for text in texts if text not in self.cache]
        fresh = dict(zip(misses, await super().embed(misses), strict=False)) if misses else {}
        rows = [fresh[text] if text in fresh else self.cache[text] for text in texts]
        for text, row in zip(texts, rows, strict=False):
            self.cache[text] = row
            self.cache.move_to_end(text)
        while len(self.cache) > self.capacity:
            self.cache.popitem(last=False)
        return np.array(rows, dtype=np.float32).reshape(len(texts), DIM)


BATCHERS = {
    "shared_fate": SharedFate,
    "length_sorted": LengthSorted,
    "cancel_kills_worker": CancelKillsWorker,
    "prefix_dedup": PrefixDedup,
    "dropped_overflow": DroppedOverflow,
    "lost_wakeup": LostWakeup,
    "ring_buffer_views": RingBufferViews,
    "timestamp_ids": TimestampIds,
    "leaked_slots": LeakedSlots,
    "evicted_hit": EvictedHit,
}
