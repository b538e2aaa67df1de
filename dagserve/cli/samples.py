"""Sample inputs from NumPy's files."""

from pathlib import Path
from typing import Any

import numpy as np

from dagserve.errors import Error


def read_sample(path: str | Path) -> Any:
    """An array from an .npy, or arrays by name from an .npz."""
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as cause:
        raise Error(f"cannot read {path}: {cause.strerror}") from cause
    except Exception as cause:  # NumPy calls any other file a pickle, and advises loading it unsafely.
        raise Error(f"{path} is not a whole .npy or .npz file of numbers or strings (dtype S or U)") from cause
