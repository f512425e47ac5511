"""One call of the model for each request. Start it with: uvicorn before:app"""

from encoder import encode
from fastapi import FastAPI

app = FastAPI()


@app.post("/embed")
def embed(texts: list[str]) -> list[list[float]]:
    return encode(texts).tolist()
