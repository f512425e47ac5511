"""A hub of our own, with a folder as its repository example/tiny."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.model.download import sha256_of

REVISION = "2" * 40


class Hub(BaseHTTPRequestHandler):
    """Answers 429 to the first `server.refusals` requests for each path."""

    def do_HEAD(self):
        folder = self.server.folder
        self.server.asked.append(self.path)
        if self.server.asked.count(self.path) <= self.server.refusals:
            return self._answer(429, b"", {"Retry-After": "0"})
        if self.path.partition("?")[0] == "/api/models/example/tiny":
            files = (path.relative_to(folder) for path in folder.rglob("*.*"))
            siblings = [{"rfilename": str(file)} for file in files]
            info = {"id": "example/tiny", "sha": REVISION, "siblings": siblings}
            return self._answer(200, json.dumps(info).encode(), {})
        file = folder / self.path.partition(f"/resolve/{REVISION}/")[2]
        if not file.is_file():
            return self._answer(404, b"", {})
        if self.command == "GET":
            self.server.downloads.append(file.name)
        headers = {"X-Repo-Commit": REVISION, "ETag": sha256_of(file)}
        return self._answer(200, file.read_bytes(), headers)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body


@contextmanager
def serving(folder, refusals=0):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.refusals, server.asked, server.downloads = folder, refusals, [], []
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
