cdef inline int pace(Py_ssize_t index) except -1:
    """Call it for each item of a loop whose length a client decides."""
    if index & 4095 == 4095:
        from dagserve_ext.yielding import let_others_run

        let_others_run()
