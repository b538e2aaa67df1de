"""How often threads take turns at the GIL while a server runs.

Under load the event loop never gives the GIL up, so at Python's default of 5 ms a model idles until every request has
been decoded, and the loop then idles while the model runs. Beside an op that computes in Python, each of a request's
several turns would wait those 5 ms too.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

SWITCH_INTERVAL = 0.0005

_lock = threading.Lock()
_servers = 0
_before: float | None = None  # The program's own interval, while it is replaced.


@contextlib.contextmanager
def shorter_turns() -> Iterator[None]:
    """The last server to end restores the interval, unless the program has set another meanwhile."""
    global _servers, _before
    with _lock:
        _servers += 1
        if sys.getswitchinterval() > SWITCH_INTERVAL:
            _before = sys.getswitchinterval()
            sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        yield
    finally:
        with _lock:
            _servers -= 1
            if not _servers:
                _restore()


def _restore() -> None:
    global _before
    if _before is not None and sys.getswitchinterval() == SWITCH_INTERVAL:
        sys.setswitchinterval(_before)
    _before = None


def _leave_servers_behind() -> None:
    """A forked child, such as a pool's worker, has none of their threads."""
    global _lock, _servers
    _lock, _servers = threading.Lock(), 0
    _restore()


os.register_at_fork(after_in_child=_leave_servers_behind)
