"""HTTP as clients speak it, slow clients, few open files, health, and the drain."""

import gzip
import http.client
import json
import re
import select
import socket
from contextlib import ExitStack, closing, suppress
from random import Random

import psutil
import pytest

from harness.serving.server import lifecycle
from harness.system.errors import MachineError
from tests.serving.test_batcher import until
from tests.serving.test_serve import HELD, KEY, answer, refusal, serving
from tests.system.test_mutations import mutate

HEAD = f"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n".encode()
HALF_BODY = HEAD + b'Content-Length: 99\r\n\r\n{"input": '


def whole(fields):
    body = json.dumps(fields).encode()
    return HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    connection.sendall(sent)
    return connection


def rest(connection):
    """All that comes until the server closes it."""
    received = b""
    with connection, suppress(ConnectionResetError):
        while more := connection.recv(1 << 20):
            received += more
    return received


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, miniature):
    flags = ("--client-timeout-ms", 500, "--keep-alive-ms", 700, "--max-body-bytes", 20_000)
    policy = "mine.py:Mine:hold_ms=1200"
    with serving(
        tmp_path_factory.mktemp("serve"), "--policy", policy, *flags, model=miniature
    ) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, miniature):
    folder = tmp_path_factory.mktemp("serve")
    with serving(
        folder, "--policy", "mine.py:Mine:hold_ms=1000", open_files=256, model=miniature
    ) as server:
        yield server


def test_every_wait_for_a_client_ends_and_a_wait_for_the_server_does_not(impatient):
    sent = (b"", HEAD, HALF_BODY, whole({"input": "a"}), whole({"input": HELD}))
    silent, half_headers, half_body, idle, held = (connect(impatient, each) for each in sent)
    with connect(impatient, HEAD + b"X-Slow: ") as trickling, suppress(ConnectionError):
        until(lambda: trickling.send(b"a") and select.select([trickling], [], [], 0)[0])
    assert rest(silent) == rest(half_headers) == b""
    with half_body:
        timed_out = half_body.recv(1000)
    assert timed_out.startswith(b"HTTP/1.1 408") and b"Connection: close" in timed_out
    assert rest(idle).startswith(b"HTTP/1.1 200") and rest(held).startswith(b"HTTP/1.1 200")


def test_a_client_that_never_reads_its_replies_is_dropped(impatient):
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", impatient.port))
        deaf.sendall(whole({"input": [""] * 1000}))
        until(lambda: impatient.metric("connections") == 2)
        until(lambda: impatient.metric("connections") == 1)


@pytest.mark.parametrize("size", [10**5, 10**7, 10**8])
def test_the_call_after_a_413_for_gzip_is_served(impatient, size):
    client = http.client.HTTPConnection("127.0.0.1", impatient.port, timeout=5)
    key, zipped = {"Authorization": f"Bearer {KEY}"}, {"Content-Encoding": "gzip"}
    client.request("POST", "/v1/embeddings", gzip.compress(b" " * size, 4), key | zipped)
    reply = client.getresponse()
    assert refusal((reply.status, json.loads(reply.read()))) == (413, "body_too_large")
    client.request("POST", "/v1/embeddings", b'{"input": "a"}', key)
    assert answer(client)[0] == 200


@pytest.mark.parametrize("sent", [b"", HEAD, HALF_BODY], ids=["idle", "headers", "body"])
def test_slow_clients_beyond_the_open_files_shut_nobody_out(cramped, sent):
    with ExitStack() as stack:
        held = stack.enter_context(closing(cramped.send({"input": HELD})))
        for _ in range(300):
            stack.enter_context(connect(cramped, sent))
        real = cramped.send({"input": "a"})
        real.sock.settimeout(15)  # Half of what the others may take.
        assert answer(real)[0] == answer(held)[0] == 200
    assert (cramped.folder / "log").read_text().count("ulimit -n") == 1


def test_more_real_calls_than_open_files_all_get_an_answer(cramped):
    calls = [cramped.send({"input": "a"}) for _ in range(300)]
    assert {answer(call)[0] for call in calls} <= {200, 429}


def test_health_needs_a_ready_worker_which_is_replaced_even_at_the_limit_of_files(cramped):
    def health():
        return cramped.ask(path="/health", key="")

    [worker] = cramped.workers()
    worker.suspend()
    until(lambda: health()[0] == 503)
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(cramped))
        assert health()[0] == 503
        worker.kill()
        until(lambda: cramped.metric("worker_restarts_total") == 1 and cramped.workers())
    [loading] = cramped.workers()
    loading.suspend()
    try:
        waiting = cramped.send({"input": "a"})
        assert refusal(health()) == (503, "no_worker") and cramped.metric("ready_workers") == 0
        assert cramped.ask(path="/live", key="") == (200, {"status": "ok"})
    finally:
        loading.resume()
    assert answer(waiting)[0] == health()[0] == 200


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1.[01] (\d+) ", received)]


BODY, LAST = b'{"input": "a"}', b"GET /live HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
SIZED = b"Content-Length: 14\r\n\r\n" + BODY
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
SPOKEN = {
    "pipelined": (whole({}) + whole({"input": "a"}) * 2 + whole({}), [400, 200, 200, 400, 200]),
    "chunked": (HEAD + CHUNKED + b"e\r\n" + BODY + b"\r\n0\r\nTrailer: x\r\n\r\n", [200, 200]),
    "a query": (HEAD.replace(b" HTTP", b"?api-version=1 HTTP") + SIZED, [200, 200]),
    "a whole URL": (HEAD.replace(b" /v1", b" http://x/v1") + SIZED, [200, 200]),
    "an unread body": (HEAD.replace(b"v1", b"v2") + SIZED, None),
    "two lengths": (HEAD + b"Content-Length: 3\r\n" + SIZED, [400]),
    "a length and chunks": (HEAD + b"Content-Length: 3\r\n" + CHUNKED, [400]),
    "CONNECT": (b"CONNECT / HTTP/1.1\r\n\r\n", [400]),
}


@pytest.mark.parametrize("piece", [1 << 20, 7])
@pytest.mark.parametrize(("sent", "due"), SPOKEN.values(), ids=SPOKEN)
def test_requests_are_answered_in_order_however_they_are_framed(cramped, sent, due, piece):
    connection, sent = connect(cramped), sent + LAST
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(ConnectionError):
        for start in range(0, len(sent), piece):
            connection.sendall(sent[start : start + piece])
    found = statuses(rest(connection))
    assert found == due if due else found in ([404], [404, 200])


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def test_an_offer_of_http_2_is_declined_and_garbage_gets_the_usual_error(cramped):
    """Java's client makes that offer with every call."""
    offer = HEAD + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n" + SIZED
    with connect(cramped) as connection:
        for cut in (len(offer), -len(BODY), len(offer)):
            connection.sendall(offer[:cut])
            cramped.ask(path="/live")
            connection.sendall(offer[cut:])
            assert reply_on(connection)[0] == 200
        connection.sendall(b"\x16\x03\x01")
        assert refusal(reply_on(connection)) == (400, "invalid_http")


def test_a_bad_chunk_ends_its_call(impatient):
    assert statuses(rest(connect(impatient, HEAD + CHUNKED + b"many\r\n"))) in ([400], [408])


def test_a_long_reply_ends_for_a_client_of_http_1_0(cramped):
    sent = whole({"input": [""] * 40}).replace(b"1.1\r\n", b"1.0\r\nConnection: keep-alive\r\n")
    assert len(json.loads(rest(connect(cramped, sent)).partition(b"\r\n\r\n")[2])["data"]) == 40


def test_a_client_that_half_closes_gets_health_but_gives_up_a_call(cramped):
    def half_closed(sent):
        connection = connect(cramped, sent)
        connection.shutdown(socket.SHUT_WR)
        return statuses(rest(connection))

    for _ in range(20):
        assert half_closed(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n") == [200]
        assert half_closed(b"GET /health HTTP/1.0\r\n\r\n") == [200]
    completed = cramped.metric("requests_total", outcome="completed")
    assert half_closed(whole({"input": HELD})) == half_closed(HEAD) == []
    cramped.await_queue(0)
    assert cramped.metric("requests_total", outcome="completed") == completed


@pytest.mark.parametrize("is_restart", [False, True])
def test_a_port_is_taken_before_the_model_loads(is_restart):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        address = earlier.getsockname()
        if is_restart:  # Whoever closes first leaves the connection in TIME_WAIT.
            with socket.create_connection(address):
                earlier.accept()[0].close()
    with lifecycle._bind(*address) as winner:
        with pytest.raises(MachineError, match=r"already in use.*another --port"):
            lifecycle._bind(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        lifecycle._listen(winner)
        socket.create_connection(address).close()


def test_a_client_that_asks_first_is_answered_without_waiting_for_its_body(cramped):
    asking = HEAD + b"Connection: close\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    assert statuses(rest(connect(cramped, asking % 10**9))) == [100, 413]
    connection = connect(cramped, asking % len(BODY))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY)
    assert statuses(rest(connection)) == [200]


def test_head_gets_no_body_and_endless_headers_are_refused(cramped):
    assert rest(connect(cramped, LAST.replace(b"GET", b"HEAD"))).endswith(b"close\r\n\r\n")
    assert b"over 128 lines of 64 KiB" in rest(connect(cramped, HEAD + b"X: " + b"a" * 66_000))


def test_large_headers_are_not_kept_after_their_reply(cramped):
    large = b"".join(b"X-%d: %b\r\n" % (number, b"a" * 60_000) for number in range(3))
    received = rest(connect(cramped, HEAD + large + SIZED))
    assert statuses(received) == [200] and b"Connection: close" in received


def test_mutated_requests_get_no_5xx_and_leave_no_connection(cramped):
    rng = Random(0)
    for sent, _ in list(SPOKEN.values()) * 15:
        connection = connect(cramped, mutate(sent, rng))
        select.select([connection], [], [], 0.01)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        assert max(statuses(rest(connection)), default=0) < 500
    until(lambda: cramped.metric("connections") == 1)


@pytest.mark.parametrize("drain_ms", [0, 1000])
def test_each_call_that_has_reached_the_server_at_sigterm_is_answered(
    tmp_path, miniature, drain_ms
):
    flags = ("--policy", "mine.py:Mine", "--drain-ms", drain_ms)
    with serving(tmp_path, *flags, model=miniature) as server:
        unread = connect(server, whole({"input": [""] * 2000}))  # Too much for the kernel to hold.
        until(lambda: server.metric("requests_total", outcome="completed") == 2000)
        queued = [connect(server, whole({"input": HELD})) for _ in range(3)]
        uploading = connect(server, HALF_BODY)
        slow = connect(server)
        server.await_queue(3)
        front = psutil.Process(server.process.pid).children()[0]
        front.suspend()
        unaccepted = [connect(server, whole({"input": HELD})) for _ in range(477)]
        front.terminate()
        front.resume()
        for each in (*queued, uploading, *unaccepted):
            assert statuses(rest(each)) == [503]
        select.select([slow], [], [], 0.7)
        slow.sendall(whole({"input": "a"}))
        assert statuses(rest(slow)) == [503]
        assert len(reply_on(unread)[1]["data"]) == 2000
        unread.close()
        assert server.process.wait(20) == 0
