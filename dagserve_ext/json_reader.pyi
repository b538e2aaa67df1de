from collections.abc import Collection
from typing import Any

def read_json(text: bytes | memoryview, tensor_keys: Collection[str] = (), most_containers: int = ...) -> Any: ...
