"""Jobs and vectors between a pool and its own worker, one message at a time.

The encoder leaves the caches cold, so each line of Python between two batches is dear. A
`Connection` and pickle run many more than this does.
"""

import marshal
import os
from typing import Any

_HEADER = 4
_CHUNK = 1 << 16


def send(descriptor: int, message: tuple[Any, ...]) -> None:
    body = marshal.dumps(message)
    data = len(body).to_bytes(_HEADER) + body
    sent = os.write(descriptor, data)
    while sent < len(data):
        sent += os.write(descriptor, memoryview(data)[sent:])


def receive(descriptor: int) -> Any:
    data = bytearray()
    while len(data) < _HEADER + int.from_bytes(data[:_HEADER]):
        if not (chunk := os.read(descriptor, _CHUNK)):
            raise EOFError
        data += chunk
    return marshal.loads(data[_HEADER:])
