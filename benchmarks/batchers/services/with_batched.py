"""Functions for `verify --function`. An overlong text is refused in the batch, or in front."""

import os
import sys

import model

sys.path.append(os.environ["BATCHED_PACKAGES"])
import batched


def encode(texts):
    return model.encode([model.check(text) for text in texts])


threads_in_batch = batched.dynamically(batch_size=16, timeout_ms=4)(encode)
asyncio_in_batch = batched.aio.dynamically(batch_size=16, timeout_ms=4)(encode)


def threads_in_front(texts):
    return threads_in_batch([model.check(text) for text in texts])


async def asyncio_in_front(texts):
    return await asyncio_in_batch([model.check(text) for text in texts])
