"""TensorFlow's data types and shapes in NumPy's terms."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dagserve.backends.predictor import Shape, as_shape
from dagserve.backends.tensorflow.protos import Message, data_type_name
from dagserve.errors import ModelError, import_extra


class DataType(NamedTuple):
    name: str
    number: int
    dtype_name: str
    field: str
    """The one that holds its values in a TensorProto."""

    @property
    def dtype(self) -> np.dtype[Any]:
        scalar: type | str = _ml_dtypes().bfloat16 if self.dtype_name == "bfloat16" else self.dtype_name
        return np.dtype(scalar)


_PLAIN = (
    DataType("DT_FLOAT", 1, "float32", "float_val"),
    DataType("DT_DOUBLE", 2, "float64", "double_val"),
    DataType("DT_INT32", 3, "int32", "int_val"),
    DataType("DT_UINT8", 4, "uint8", "int_val"),
    DataType("DT_INT16", 5, "int16", "int_val"),
    DataType("DT_INT8", 6, "int8", "int_val"),
    DataType("DT_STRING", 7, "object", "string_val"),
    DataType("DT_COMPLEX64", 8, "complex64", "scomplex_val"),
    DataType("DT_INT64", 9, "int64", "int64_val"),
    DataType("DT_BOOL", 10, "bool", "bool_val"),
    DataType("DT_BFLOAT16", 14, "bfloat16", "half_val"),
    DataType("DT_UINT16", 17, "uint16", "int_val"),
    DataType("DT_COMPLEX128", 18, "complex128", "dcomplex_val"),
    DataType("DT_HALF", 19, "float16", "half_val"),
    DataType("DT_UINT32", 22, "uint32", "uint32_val"),
    DataType("DT_UINT64", 23, "uint64", "uint64_val"),
)
_QUANTISED = (  # They are their stored integers.
    DataType("DT_QINT8", 11, "int8", "int_val"),
    DataType("DT_QUINT8", 12, "uint8", "int_val"),
    DataType("DT_QINT32", 13, "int32", "int_val"),
    DataType("DT_QINT16", 15, "int16", "int_val"),
    DataType("DT_QUINT16", 16, "uint16", "int_val"),
)
UNKNOWN = "DT_INVALID"
BY_NUMBER = {each.number: each for each in _PLAIN + _QUANTISED}
BY_DTYPE_NAME = {each.dtype_name: each for each in _PLAIN}


def numpy_dtype(data_type: int, tensor_name: str) -> np.dtype[Any]:
    """The dtype of arrays for a DataType number."""
    if data_type in BY_NUMBER:
        return BY_NUMBER[data_type].dtype
    name = data_type_name(data_type).removeprefix("DT_").lower()
    scalar: type | None = getattr(_ml_dtypes(), name, None)  # Those of 8 bits and fewer.
    if scalar is None:
        raise ModelError(
            f"{tensor_name!r} is a {name} tensor, which no array can hold; choose others with inputs= and outputs="
        )
    return np.dtype(scalar)


def shape_of(shape: Message) -> Shape:
    """A TensorShapeProto as a tuple, with None for what is unknown."""
    return None if shape.unknown_rank else as_shape(dim.size for dim in shape.dim)


def _ml_dtypes() -> ModuleType:
    return import_extra("ml_dtypes", "tensorflow", ModelError)
