"""A webhook on a free loopback port, which answers with `status` and keeps what it accepted."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Webhook(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/secret"
        self.status = 200
        self.attempts = 0
        self.accepted = []
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def issues(self):
        return [issue for message in self.accepted for issue in message["issues"]]

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self._thread.join()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (status := self.server.status) == 200:
            self.server.accepted.append(message)
        self.server.attempts += 1
        self.send_response(status)
        self.end_headers()

    def log_message(self, *arguments):
        pass
