from cpython.dict cimport PyDict_Update


cdef inline dict copy_of(dict shared):
    """For a dict that another thread may change. `copy()` allocates between taking the items and counting them."""
    cdef dict held = shared, copy = {}
    PyDict_Update(copy, held)
    return copy
