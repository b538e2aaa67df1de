"""TensorFlow's data types: their numbers, their dtypes, and the field of a TensorProto that holds their values."""

from typing import Any, NamedTuple

import numpy as np

from dagserve_ext.wire_tensors import dtype_of


class DataType(NamedTuple):
    name: str
    number: int
    dtype_name: str
    field: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.name, "BF16") if self.dtype_name == "bfloat16" else np.dtype(self.dtype_name)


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
_QUANTISED = (
    DataType("DT_QINT8", 11, "int8", "int_val"),
    DataType("DT_QUINT8", 12, "uint8", "int_val"),
    DataType("DT_QINT32", 13, "int32", "int_val"),
    DataType("DT_QINT16", 15, "int16", "int_val"),
    DataType("DT_QUINT16", 16, "uint16", "int_val"),
)
UNKNOWN = "DT_INVALID"
BY_NUMBER = {each.number: each for each in _PLAIN + _QUANTISED}
BY_DTYPE_NAME = {each.dtype_name: each for each in _PLAIN}
