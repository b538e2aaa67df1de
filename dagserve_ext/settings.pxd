cdef object setting_key(value)
cdef object common_setting(ours, list others)
