"""TensorFlow's data types and shapes in NumPy's terms."""

from typing import Any

import numpy as np

from dagserve.backends.predictor import Shape, as_shape
from dagserve.backends.tensorflow.protos import Message, data_type_name
from dagserve.errors import ModelError, import_extra

# Quantised types are their stored integers.
_IN_NUMPY = {
    **{name: name for name in ("half", "double", "bool", "complex64", "complex128")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"q{name}": name for name in ("int8", "uint8", "int16", "uint16", "int32")},
    "float": "float32",
    "string": "object",
}


def numpy_dtype(data_type: int, tensor_name: str) -> np.dtype[Any]:
    """The dtype of arrays for a DataType number."""
    name = data_type_name(data_type).removeprefix("DT_").lower()
    scalar = _IN_NUMPY.get(name) or getattr(import_extra("ml_dtypes", "tensorflow", ModelError), name, None)
    if scalar is None:
        raise ModelError(
            f"{tensor_name!r} is a {name} tensor, which no array can hold; choose others with inputs= and outputs="
        )
    return np.dtype(scalar)


def shape_of(shape: Message) -> Shape:
    """A TensorShapeProto as a tuple, with None for what is unknown."""
    return None if shape.unknown_rank else as_shape(dim.size for dim in shape.dim)
