"""Every batcher of both zoos, by name: `--function tests/tools/blackbox/zoo.py:NAME` makes a new one.

`python -m tests.tools.blackbox.zoo NAME` serves one with a home-made API, and prints its URL.
"""

import asyncio
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.tools.blackbox import batchers
from tests.zoo import correct, faulty

CORRECT = {kind.__name__: kind for kind in (*batchers.CORRECT, *correct.BATCHERS.values())}
FAULTY = {kind.__name__: kind for kind in (*batchers.FAULTY, *faulty.BATCHERS.values())}
UNSEEN = {kind.__name__ for zoo in (correct, faulty) for kind in zoo.BATCHERS.values()}
"""Written with no sight of the scenarios."""
NOT_OVER_HTTP = {"ReusesItsBuffer", "RingBufferViews"}
"""A reply is a copy."""
NEED_A_REFERENCE = {"CachesByLowerCase", "CachesItsSwaps"}
"""A server cannot be started afresh from outside, so its cache agrees with itself for ever."""
API = ("--request", '{"texts": "$texts"}', "--response", "vectors")


def __getattr__(name):
    if name not in CORRECT | FAULTY:
        raise AttributeError(name)
    return (CORRECT | FAULTY)[name]().embed


def application(embed):
    """As a hurried service is: it has a status for load, and lets every other error be a 500."""
    from aiohttp import web

    threads = ThreadPoolExecutor(256)

    async def handle(request):
        texts = (await request.json())["texts"]
        try:
            if inspect.iscoroutinefunction(embed):
                rows = await embed(texts)
            else:
                rows = await asyncio.wrap_future(threads.submit(embed, texts))
        except Exception as error:
            busy = type(error) is RuntimeError or "Overload" in type(error).__name__
            return web.Response(status=503 if busy else 500)
        return web.json_response({"vectors": [np.asarray(row).tolist() for row in rows]})

    app = web.Application()
    app.router.add_post("/vectorise", handle)
    return app


async def serve(name, announce):
    from aiohttp import web

    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    runner = web.AppRunner(application(__getattr__(name)), handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    announce(f"http://127.0.0.1:{runner.addresses[0][1]}/vectorise")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], lambda url: print(url, flush=True)))
