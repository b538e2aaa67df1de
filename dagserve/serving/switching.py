"""How often threads take turns at the GIL while a server runs.

Under load the event loop never gives the GIL up, so at Python's default of 5 ms a model idles until every request has
been decoded, and the loop then idles while the model runs. Beside an op that computes in Python, each of a request's
several turns would wait those 5 ms too.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

SWITCH_INTERVAL = 0.0005

_lock = threading.Lock()
_servers = 0
_before = 0.0


@contextlib.contextmanager
def shorter_turns() -> Iterator[None]:
    """The last server to end restores the interval, unless the program has set another meanwhile."""
    global _servers, _before
    with _lock:
        if not _servers:
            _before = sys.getswitchinterval()
            if _before > SWITCH_INTERVAL:
                sys.setswitchinterval(SWITCH_INTERVAL)
        _servers += 1
    try:
        yield
    finally:
        with _lock:
            _servers -= 1
            if not _servers and _before > SWITCH_INTERVAL == sys.getswitchinterval():
                sys.setswitchinterval(_before)
