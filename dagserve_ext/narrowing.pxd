cimport numpy as cnp
from libc.math cimport isinf


cdef inline object narrow_doubles(cnp.ndarray doubles):
    """float64 to float32, the commonest cast, without NumPy's error state. None if a value overflows."""
    cdef cnp.ndarray floats = cnp.PyArray_EMPTY(doubles.ndim, doubles.shape, cnp.NPY_FLOAT32, 0)
    cdef const double* source = <const double*>doubles.data
    cdef float* target = <float*>floats.data
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(doubles)):
        target[i] = <float>source[i]
        if isinf(target[i]) and not isinf(source[i]):
            return None
    return floats
