"""The usual batcher: a batch leaves with 32 texts, or 5 ms after its first."""

import asyncio
from contextlib import asynccontextmanager, suppress

from encoder import encode
from fastapi import FastAPI

SIZE, WAIT_S = 32, 0.005
queue = asyncio.Queue()


async def work():
    while True:
        batch = [await queue.get()]
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_S):
                while len(batch) < SIZE:
                    batch.append(await queue.get())
        vectors = await asyncio.to_thread(encode, [text for text, _ in batch])
        for (_, answer), vector in zip(batch, vectors, strict=True):
            if not answer.done():
                answer.set_result(vector.tolist())


@asynccontextmanager
async def lifespan(_app):
    worker = asyncio.create_task(work())
    yield
    worker.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed(texts: list[str]) -> list[list[float]]:
    answers = [asyncio.get_running_loop().create_future() for _ in texts]
    for pair in zip(texts, answers, strict=True):
        queue.put_nowait(pair)
    return await asyncio.gather(*answers)
