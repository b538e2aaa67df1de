cimport cython


@cython.final
cdef class Address:
    cdef readonly object number, signature
    cdef readonly bint checks_shapes


cdef inline Address address_of(tuple args):
    return <Address>args[0] if len(args) == 2 and type(args[0]) is Address else None
