"""The policy that `tune` chose, around the same model. Start it with: uvicorn after:app"""

from encoder import encode
from fastapi import FastAPI, HTTPException

from harness import BadInput, Batcher, NotServed

app = FastAPI()
batcher = Batcher.from_result("choice", engine=encode)


@app.post("/embed")
async def embed(texts: list[str]) -> list[list[float]]:
    try:
        # The library cuts a long text, where the manifest would refuse it.
        return (await batcher.embed(texts, truncate=True)).tolist()
    except (BadInput, NotServed) as error:
        raise HTTPException(422 if isinstance(error, BadInput) else 429, str(error)) from error
