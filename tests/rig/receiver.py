"""A receiver of notifications on loopback, for Apprise's json://."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    """It answers with `status`, and hangs while that is None."""

    def __init__(self):
        self.heard, self.status, self.calls = [], 200, 0
        self._is_closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.calls += 1
                if (status := receiver.status) is None:
                    receiver._is_closed.wait(120)
                    return
                if status == 200:
                    receiver.heard.append(message | {"at": time.time()})
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()

            def log_message(self, *arguments):
                """`heard` has them."""

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"json://{self.address}/a-secret-path"

    def about(self, text):
        """The bodies of the messages whose title has this text."""
        return [each["message"] for each in self.heard if text in each["title"]]

    def close(self):
        self._is_closed.set()
        self._server.shutdown()
        self._server.server_close()
