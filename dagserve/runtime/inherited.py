"""Telling an executor that was made before a fork. In the child it never answers, or takes another child's replies."""

import os
import sys
import weakref
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

_dask_clients: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_inherited(executor: Executor) -> bool:
    if isinstance(executor, ThreadPoolExecutor):
        has_ended = executor._shutdown or executor._broken
        return not has_ended and not all(thread.is_alive() for thread in list(executor._threads))
    if is_dask(executor):
        return _is_inherited_client(executor._client)  # type: ignore[attr-defined]
    return getattr(getattr(executor, "_call_queue", None), "_opid", None) not in (None, os.getpid())


def is_dask(executor: Executor) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed.cfexecutor"), "ClientExecutor", ()))


def _is_inherited_client(client: Any) -> bool:
    """If the fork came before dagserve was imported, only the thread of its loop, or of its cluster's, can tell."""
    threads = [owner._loop_runner._loop_thread for owner in (client, client.cluster) if hasattr(owner, "_loop_runner")]
    return client in _dask_clients or any(each is not None and not each._thread.is_alive() for each in threads)


def _after_fork() -> None:
    if (client := getattr(sys.modules.get("distributed.client"), "Client", None)) is not None:
        _dask_clients.update(getattr(client, "_instances", ()))


os.register_at_fork(after_in_child=_after_fork)
