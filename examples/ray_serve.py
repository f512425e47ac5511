"""A Batcher in each replica of a Ray Serve deployment. Ray routes, scales and restarts them.

On a cluster, deploy `Embeddings` as any other deployment. Run as a script, this starts a Ray of
its own. That listens on every interface, so it starts only where loopback is the only one:

    unshare --map-root-user --net sh -c 'ip link set lo up && python examples/ray_serve.py'
"""

import argparse
import os
import signal
import socket
import sys
import threading
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Before Ray is imported.

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from harness import BadInput, Batcher, HarnessError, NotServed

ROUTE = "/v1/embeddings"
MAX_QUEUE = 256
KEYS = ("input", "model", "encoding_format", "user")


def refusal(status: int, code: str, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "code": code}}, status)


# A policy can choose only among the calls that its replica holds, and Ray's default is 5.
@serve.deployment(max_ongoing_requests=2 * MAX_QUEUE, ray_actor_options={"num_cpus": 1})
class Embeddings:
    def __init__(self, policy: str | None, manifest: str, result: str | None = None) -> None:
        if result:
            self.batcher = Batcher.from_result(result)
        else:
            self.batcher = Batcher(policy, manifest, max_queue=MAX_QUEUE)
        self.batcher.start()

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
            given = body["input"]
        except (ValueError, KeyError, TypeError):
            return refusal(400, "invalid_request", 'Send {"input": ["a text", "another"]}.')
        if body.keys() - KEYS:  # One that is ignored, such as `dimensions`, gives a wrong vector.
            return refusal(400, "invalid_request", f"Send only these keys: {', '.join(KEYS)}.")
        try:
            # When a client disconnects, Ray cancels this await, and with it the texts.
            vectors = await self.batcher.embed(given if isinstance(given, list) else [given])
        except BadInput as error:
            return refusal(400, error.reason, str(error))
        except NotServed as error:
            return refusal(429 if error.reason == "queue_full" else 503, error.reason, str(error))
        data = [{"index": index, "embedding": row} for index, row in enumerate(vectors.tolist())]
        replica = serve.get_replica_context().replica_id.unique_id
        return JSONResponse({"model": self.batcher.model, "data": data}, 200, {"Replica": replica})

    async def check_health(self) -> None:
        await self.batcher.embed([])  # Raises after a breakdown, and Ray replaces the replica.

    async def __del__(self) -> None:
        await self.batcher.aclose()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve replicas of a Batcher on a local Ray.")
    parser.add_argument("--from", dest="result", help="serve what this result's verdict names")
    parser.add_argument("--policy", help="default: continuous")
    parser.add_argument("--manifest", help="default: minilm")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    if args.result and (args.policy or args.manifest):
        parser.error("--from serves what was measured, so leave out --policy and --manifest")
    result = args.result and str(Path(args.result).resolve())
    try:  # A result that cannot be served is refused before Ray starts.
        cpus = Batcher.from_result(result).cpus if result else 1
    except HarnessError as error:
        sys.exit(f"error: {error}")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"error: this is not a namespace with only loopback.\n\n{__doc__}")

    ray.init(
        address="local",
        num_cpus=args.replicas * cpus,
        include_dashboard=False,
        object_store_memory=100_000_000,
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": args.port})
        replicas = Embeddings.options(
            num_replicas=args.replicas,
            ray_actor_options={"num_cpus": cpus},
            logging_config={"enable_access_log": False},
        )
        bound = replicas.bind(args.policy, args.manifest or "minilm", result)
        serve.run(bound, route_prefix=ROUTE)
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        print(f"Serving at http://127.0.0.1:{args.port}{ROUTE}", flush=True)
        stop.wait()
    finally:
        serve.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main()
