"""An HTTP server that says whatever a test wants, to stand for other programs and for broken ones."""

import contextlib
import http.server
import json
import select
import socket
import threading

METADATA = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}], "outputs": []}


def reply(content, status=200, *headers):
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    return b"\r\n".join([b"HTTP/1.1 %d X" % status, b"content-length: %d" % len(body), *headers, b"", body])


def echo(body):
    return reply({"outputs": json.loads(body)["inputs"]})


class Scripted(http.server.ThreadingHTTPServer):
    """`infer(body)` gives the bytes to send. After a `Last`, the connection is closed."""

    daemon_threads = False

    def __init__(self, infer=echo, metadata=METADATA, get=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.infer = infer
        self.get = get or (lambda path: reply({"extensions": []} if path == "/v2" else metadata))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.connections, self.requests, self.posts = [], [], []
        threading.Thread(target=self.serve_forever, args=[0.005]).start()

    def __exit__(self, *exception):
        self.shutdown()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        pass  # Clients hang up.


class Last(bytes):
    pass


class Stale(Last):
    """The connection is closed once the next request has come, which stays unread."""

    says_goodbye = True


class Reset(Stale):
    says_goodbye = False


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._send(self.server.get(self.path))

    def do_POST(self):
        self.server.posts.append(body := self.rfile.read(int(self.headers["content-length"])))
        self._send(self.server.infer(body))

    def _send(self, data):
        self.server.requests.append((self.path, self.headers))
        self.wfile.write(data)
        self.close_connection = isinstance(data, Last)
        if isinstance(data, Stale):
            self.connection.recv(1, socket.MSG_PEEK)
            if not data.says_goodbye:
                socket.close(self.connection.detach())


@contextlib.contextmanager
def unanswered(scheme="http", listens=False):
    """The URL of a port that refuses connections, or that accepts them and says nothing."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        yield f"{scheme}://127.0.0.1:{port.getsockname()[1]}"


@contextlib.contextmanager
def forgetful_proxy(url):
    """A URL that leads to `url`, and a function after which the connections so far carry nothing, as at a firewall."""
    peers, forgotten, stopping = {}, set(), threading.Event()

    def relay():
        while not stopping.is_set():
            for ready in select.select([listener, *peers.keys() - forgotten], [], [], 0.01)[0]:
                if ready is listener:
                    near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", int(url.split(":")[2])))
                    peers.update({near: far, far: near})
                    continue
                with contextlib.suppress(OSError):
                    if ready not in forgotten and (data := ready.recv(2**16)):
                        peers[ready].sendall(data)
                        continue
                forgotten.add(ready)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay)).start()
        try:
            yield f"{url.rpartition(':')[0]}:{listener.getsockname()[1]}", lambda: forgotten.update(list(peers))
        finally:
            stopping.set()
            thread.join()
            for each in peers:
                each.close()
