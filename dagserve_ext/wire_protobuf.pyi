from typing import Any

import numpy as np
from numpy.typing import NDArray

def pack_varints(values: NDArray[np.uint64]) -> memoryview: ...
def serialize_example(features: dict[str, Any]) -> bytes: ...
