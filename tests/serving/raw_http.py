"""HTTP spelled out byte by byte, for what a client library would not send."""

import http.client
import json
import socket

from tests.core.support import PATIENCE
from tests.serving.support import infer_body


def post(model, body=None, *headers, **inputs):
    body = json.dumps(infer_body(**inputs)).encode() if body is None else body
    return head(model, f"Content-Length: {len(body)}", *headers) + body


def head(model, *headers):
    return "\r\n".join([f"POST /v2/models/{model}/infer HTTP/1.1", "Host: here", *headers, "", ""]).encode()


class Wire:
    def __init__(self, server, first=b"", tls=None):
        self.socket = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall
        self.send(first)

    def reply(self, has_body=True):
        """The status, and the body as JSON."""
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        body = self.file.read(int(self.headers.get("content-length", 0))) if has_body else b""
        return status, json.loads(body) if body else None

    def data(self):
        status, content = self.reply()
        assert status == 200, content
        return content["outputs"][0]["data"]

    def refusal(self):
        status, content = self.reply()
        return status, content["error"]

    def has_ended(self):
        return self.file.read(1) == b""

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
