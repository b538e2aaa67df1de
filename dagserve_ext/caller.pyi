from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from dagserve_ext.counters import Counters
from dagserve_ext.delivery import FutureRequest, LoopRequest
from dagserve_ext.entrance import Entrance

tracers: dict[int, Any]

def run_serially() -> Callable[[], None]: ...
def is_serial() -> bool: ...

class Door:
    entrance: Entrance | None
    requests: Counters

class Caller:
    _timeout: float | None
    _priority: float | None
    def _connect(self, door: Door, timeout: float | None = None, priority: float | None = None) -> None: ...
    def _submit(self, future: Future[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> FutureRequest: ...
    def _submit_from_loop(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], entrance: Entrance | None = None
    ) -> LoopRequest | None: ...
    def _refuse_in_body(self, method: str) -> None: ...
    def _map(self, calls: Iterator[tuple[Any, ...]], ordered: bool, return_exceptions: bool) -> Iterator[Any]: ...
