cimport numpy as cnp

cpdef object to_json(name, cnp.ndarray tensor)
