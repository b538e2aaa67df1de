cdef enum:
    MAX_RANK = 32  # The most axes of a tensor in a request.
