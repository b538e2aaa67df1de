cimport numpy as cnp

cpdef cnp.dtype dtype_of(name, datatype)
cpdef str datatype_of(name, cnp.dtype dtype)
cpdef object count_elements(name, shape)
cpdef cnp.ndarray from_bytes(name, data, cnp.dtype dtype, shape)
cpdef object to_bytes(cnp.ndarray tensor)
