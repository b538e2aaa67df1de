import enum
from collections.abc import Callable

SPARE_THREAD_SECONDS: float

class PoolKind(enum.IntEnum):
    STEP = 0
    GATE = 1
    DEDICATED = 2
    COURIER = 3

class WorkerPool:
    def __init__(
        self, name: str, kind: PoolKind, limit: int, initializer: Callable[[], object] | None = None
    ) -> None: ...
    def stop(self) -> None: ...
    def join(self, seconds: float) -> None: ...
    def run_soon(self, action: Callable[[BaseException | None], object], is_awaited: bool = True) -> None: ...

class Loan:
    def repay(self) -> None: ...

def lend_permit() -> Loan | None: ...
def forget_drivers() -> None: ...
