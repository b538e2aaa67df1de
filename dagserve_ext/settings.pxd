cdef object setting_key(value)
cdef bint stay_equal(ours, theirs) except -1
