"""Steps that someone else pickles, as `client.map(step, ...)` does with each task. A worker still builds each once."""

import hashlib
import os
import threading
from typing import Any

from dagserve.runtime.workers.pickling import Parcel, is_importable, pack_code, unpack

_KEPT = 8  # Nobody says when a visitor is done with, so a process keeps the latest few.

_visitors: dict[bytes, Any] = {}  # The latest used is last.
_guard = threading.RLock()


def reduce_step(step: Any) -> str | tuple[Any, ...]:
    if is_importable(step):
        return str(step.__qualname__)
    parcel = pack_code(step).parcel
    digest = hashlib.sha256(parcel.pickled)
    for buffer in parcel.buffers:
        digest.update(buffer.data)
    return _visit, (digest.digest(), parcel)


def _visit(digest: bytes, parcel: Parcel) -> Any:
    with _guard:
        step = _visitors.pop(digest, None)
        if step is not None:
            _visitors[digest] = step
            return step
    step = unpack(parcel).value  # Unlocked, as it may import modules.
    with _guard:
        step = _visitors.setdefault(digest, step)
        while len(_visitors) > _KEPT:
            del _visitors[next(iter(_visitors))]
        return step


def _after_fork() -> None:
    global _guard
    _guard = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
