from typing import Any

import numpy as np
from numpy.typing import NDArray

def from_json(name: str, nested: object, dtype: np.dtype[Any] | None) -> NDArray[Any]: ...
