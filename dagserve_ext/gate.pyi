from collections.abc import Callable, Iterable
from typing import Any

from dagserve_ext.calls import Runner
from dagserve_ext.counters import Counters
from dagserve_ext.pool import WorkerPool

class Gate(Runner):
    def __init__(
        self,
        name: str,
        replicas: Iterable[Callable[..., Any]],
        own_pool: WorkerPool,
        pool: WorkerPool | None = None,
        launcher: object = None,
        prepare: Callable[[tuple[Any, ...], dict[str, Any] | None], tuple[Any, ...]] | None = None,
    ) -> None: ...
    def report_to(self, usage: Counters) -> None: ...
    def widen(self, count: int, function: Callable[..., Any]) -> None: ...
    def retire(self, on_return: Callable[[Any], object]) -> None: ...
