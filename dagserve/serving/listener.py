"""Taking a port."""

import socket

from dagserve.errors import Error


def bind(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("host is empty; give '0.0.0.0' to listen on every interface")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as cause:
        raise Error(f"cannot listen on {host} port {port}: {cause.strerror}") from None
