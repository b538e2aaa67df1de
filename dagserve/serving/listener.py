"""Taking a port, and the file descriptors for its connections."""

import contextlib
import resource
import socket

import attrs

from dagserve.errors import Error
from dagserve.serving.limits import Limits


def bind(host: str, port: int) -> socket.socket:
    if not host:
        raise ValueError("host is empty; give '0.0.0.0' to listen on every interface")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as cause:
        reason = str(cause.strerror).partition(" (while attempting")[0]  # The rest repeats the address.
        raise Error(f"cannot listen on {host} port {port}: {reason}") from None


def within_open_files(limits: Limits, ports: int) -> Limits:
    """Raise the process's soft limit on open files as needed. Where that is not enough, allow fewer connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return limits
    wanted = 2 * ports * limits.max_connections  # Those that are being refused have one too.
    allowed = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
    with contextlib.suppress(ValueError, OSError, OverflowError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    return attrs.evolve(limits, max_connections=min(limits.max_connections, soft * 3 // 4 // ports))
