"""python with_mosec.py PORT in-batch|in-front: where an overlong text is refused."""

import sys
from pathlib import Path

import model
from mosec import Server, ValidationError, Worker


def checked(request):
    try:
        return model.check(request["text"])
    except ValueError as error:
        raise ValidationError(str(error)) from None


class Check(Worker):
    def forward(self, request):
        return {"text": checked(request)}


class Embed(Worker):
    def forward(self, requests):
        return [{"vector": row} for row in model.encode([checked(each) for each in requests])]


if __name__ == "__main__":
    _, port, where = sys.argv
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--path", str(Path.cwd() / "sockets")]
    server = Server()
    if where == "in-front":
        server.append_worker(Check)
    server.append_worker(Embed, max_batch_size=8, max_wait_time=4)
    server.run()
