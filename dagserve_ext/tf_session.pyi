from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Session:
    def __init__(self, graph_def: bytes, config: bytes) -> None: ...
    def close(self) -> None: ...
    def data_type(self, tensor: tuple[str, int]) -> int: ...
    def shape(self, tensor: tuple[str, int]) -> tuple[int | None, ...] | None: ...

class SessionCall:
    def __init__(
        self,
        session: Session,
        feeds: Sequence[tuple[tuple[str, int], np.dtype[Any]]],
        fetches: Sequence[tuple[tuple[str, int], np.dtype[Any]]],
        targets: Sequence[str],
        inline: bytes,
        threads: int,
        cores: int,
    ) -> None: ...
    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]: ...
