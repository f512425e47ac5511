"""python with_bentoml.py PORT in-batch|in-front: where an overlong text is refused."""

import os
import sys
from pathlib import Path
from typing import Annotated

import bentoml
import model
from pydantic import Field

if __name__ == "__main__":
    os.environ["REFUSES"] = sys.argv[2]
    address = "--host", "127.0.0.1", "--port", sys.argv[1]
    words = "serve", "with_bentoml:Embedder", "--working-dir", str(Path(__file__).parent), *address
    os.execv(sys.executable, [sys.executable, "-m", "bentoml", *words])

MOST = model.MOST_CHARACTERS if os.environ["REFUSES"] == "in-front" else None


@bentoml.service(logging={"access": {"enabled": False}})
class Embedder:
    @bentoml.api(batchable=True, max_batch_size=32, max_latency_ms=10_000)
    def embed(self, texts: list[Annotated[str, Field(max_length=MOST)]]) -> list[list[float]]:
        try:
            return model.encode([model.check(text) for text in texts])
        except ValueError as error:
            raise bentoml.exceptions.InvalidArgument(str(error)) from None
