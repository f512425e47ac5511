"""Serves a function with a home-made API on loopback, and prints its URL.

python -m benchmarks.batchers.server FILE.py:NAME [REFUSAL ...]
"""

import asyncio
import inspect
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from aiohttp import web

from harness.system.users_code import load_named

API = {"request": '{"texts": "$texts"}', "response": "vectors"}


def application(embed, refusals):
    """Answer as a hurried service does: 503 for load, and 500 for every other error."""
    threads = ThreadPoolExecutor(256)

    async def handle(request):
        texts = (await request.json())["texts"]
        try:
            if inspect.iscoroutinefunction(embed):
                rows = embed(texts)
            else:
                rows = await asyncio.wrap_future(threads.submit(embed, texts))
            rows = asyncio.wrap_future(rows) if isinstance(rows, Future) else rows
            rows = await rows if inspect.isawaitable(rows) else rows
            return web.json_response({"vectors": [np.asarray(row).tolist() for row in rows]})
        except Exception as error:
            busy = {"Full", "QueueFull", *refusals} & {k.__name__ for k in type(error).__mro__}
            return web.Response(status=503 if busy else 500)

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/vectorise", handle)
    return app


async def serve(address, *refusals):
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    embed = load_named(*address.rsplit(":", 1), own_process=True)
    runner = web.AppRunner(application(embed, refusals), handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/vectorise", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
