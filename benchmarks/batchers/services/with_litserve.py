"""python with_litserve.py PORT in-batch|in-front: where an overlong text is refused."""

import sys
from importlib.metadata import version

import litserve
import model
from fastapi import HTTPException
from pydantic import BaseModel, Field

IN_FRONT = sys.argv[2] == "in-front"


class Request(BaseModel):
    text: str = Field(max_length=model.MOST_CHARACTERS if IN_FRONT else None)


class Embedder(litserve.LitAPI):
    def setup(self, device):
        pass

    def decode_request(self, request: Request):
        try:
            return model.check(request.text)
        except ValueError as error:
            raise HTTPException(413, str(error)) from None

    def predict(self, texts):
        return model.encode(texts)

    def encode_response(self, vector):
        return {"vector": vector}


if __name__ == "__main__":
    batching = {"max_batch_size": 8, "batch_timeout": 0.004}
    usual = {"port": int(sys.argv[1]), "generate_client_file": False, "log_level": "error"}
    if version("litserve") == "0.2.3":  # It takes no host, and listens on every interface.
        litserve.LitServer(Embedder(), accelerator="cpu", **batching).run(**usual)
    else:
        litserve.LitServer(Embedder(**batching), accelerator="cpu").run(host="127.0.0.1", **usual)
