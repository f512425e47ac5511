"""The server's memory is bounded over all its clients, and the greedy shut nobody out."""

import gzip
import json
import select
import socket
from contextlib import ExitStack

import psutil
import pytest

from tests.serving.test_batcher import until
from tests.serving.test_connections import HEAD, reply_on
from tests.serving.test_serve import HELD, refusal, serving

SHARED_BYTES = 64_000_000
LARGE = {"input": ["a" + " " * 4000] * 100}


@pytest.fixture(scope="module")
def server(tmp_path_factory, miniature):
    flags = ("--policy", "mine.py:Mine", "--client-timeout-ms", 600_000)
    with serving(tmp_path_factory.mktemp("serve"), *flags, model=miniature) as server:
        server.front = psutil.Process(server.process.pid).children()[0]
        server.rss_at_start = server.front.memory_info().rss
        yield server


@pytest.fixture
def send(server):
    """Sends a gzipped body, or the start of a plain one, and leaves the reply unread."""

    def send(fields=None, route=b"/v1/embeddings"):
        client = stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", server.port))
        if fields is None:
            rest = b"Content-Length: 2000000\r\n\r\n" + b" " * 1_900_000
        else:
            body = gzip.compress(json.dumps(fields).encode(), 1)
            rest = b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        client.sendall(HEAD.replace(b"/v1/embeddings", route) + rest)
        return client

    with ExitStack() as stack:
        yield send
        assert server.metric("held_bytes") <= SHARED_BYTES
        assert server.front.memory_info().rss < server.rss_at_start + 3 * SHARED_BYTES
        assert server.ask(path="/health")[0] == 200
    until(lambda: server.metric("connections") == 1)
    assert server.metric("held_bytes") == 0


def test_the_oldest_unfinished_bodies_make_room_for_a_new_call(server, send):
    oldest, *_, newest = [send() for _ in range(150)]
    assert refusal(reply_on(oldest)) == (429, "queue_full")
    assert server.ask(LARGE)[0] == 200
    newest.sendall(b'{"input": "a"}'.ljust(100_000))
    assert reply_on(newest)[0] == 200


def test_unread_tokens_are_written_only_as_they_are_read(server, send):
    for client in [send({"inputs": ["!" * 30_000] * 60}, b"/tokenize") for _ in range(3)]:
        assert client.recv(12) == b"HTTP/1.1 200"
    status, [tokens] = server.ask({"inputs": "é! " * 1000}, "/tokenize")
    assert status == 200 and [each["text"] for each in tokens[1:-1]] == ["é", "!"] * 1000
    assert (tokens[-2]["start"], tokens[-2]["stop"]) == (3998, 3999)


def test_an_unread_reply_holds_only_its_vectors_and_is_whole_when_read(server, send):
    client = send({"input": [""] * 2000})
    client.recv(1, socket.MSG_PEEK)
    vector = server.ask({"input": ""})[1]["data"][0]["embedding"]
    assert server.metric("held_bytes") < 2000 * len(vector) * 4 + 500_000
    rows = reply_on(client)[1]["data"]
    assert [row["index"] for row in rows] == list(range(2000))
    assert rows[-1]["embedding"] == pytest.approx(vector, abs=1e-5)


def test_inflated_calls_in_the_queue_are_counted_and_leave_room_for_small_ones(server, send):
    fields = {"input": [HELD, "word " * 390_000 + "😀"], "truncate": True}  # 4 bytes a character
    clients = [send(fields) for _ in range(12)]
    until(lambda: len(select.select(clients, [], [], 0)[0]) >= 7)
    for refused in select.select(clients, [], [], 0)[0]:
        assert refusal(reply_on(refused)) == (429, "queue_full")
    server.await_queue(10)
    assert server.metric("held_bytes") > SHARED_BYTES / 2
    send({"input": "a"})
    server.await_queue(11)
