from typing import Any

SMALL_BODY: int

class Request:
    method: str
    path: str
    headers: dict[bytes, bytes]
    body: bytes | memoryview
    timeout: float | None
    def __init__(
        self,
        method: str,
        path: str,
        headers: dict[bytes, bytes],
        body: bytes | memoryview = b"",
        timeout: float | None = None,
    ) -> None: ...

class Exchange(Request):
    fault: Exception | None
    def __init__(self, routes: Any, method: str, path: str, headers: dict[bytes, bytes]) -> None: ...
    def receive(self, piece: bytes) -> int: ...
    async def respond(self) -> Any: ...
    def hold(self, what: str, size: int, beside: int = 0) -> int: ...
    def close(self) -> int: ...

def ending_aligned(size: int) -> memoryview: ...
