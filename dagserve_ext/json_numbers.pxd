# Reading one JSON number, rounded as `float` would. It is inline because it is the inner loop of `json_reader`.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    #define DAGSERVE_DIVIDE(a, b) ((uint64_t)(((unsigned __int128)(a) << 63) / (b)))
    """
    uint64_t divide_shifted "DAGSERVE_DIVIDE"(uint64_t dividend, uint64_t divisor)  # (dividend << 63) // divisor
    int leading_zeros "__builtin_clzll"(uint64_t bits)


cdef struct Number:
    double value
    bint is_whole  # It has no fraction and no exponent.
    bint is_exact  # Otherwise it is too long, large or small for `value`, and Python must read it.


cdef inline const char* read_digits(const char* at, const char* end, uint64_t* total) noexcept:
    cdef uint64_t eight, value = total[0]
    while end - at >= 8:
        memcpy(&eight, at, 8)
        eight -= 0x3030303030303030ULL
        if (eight | (eight + 0x7676767676767676ULL)) & 0x8080808080808080ULL:  # One of them is no digit.
            break
        eight = (eight * 10 + (eight >> 8)) & 0x00FF00FF00FF00FFULL
        eight = (eight * 100 + (eight >> 16)) & 0x0000FFFF0000FFFFULL
        value = value * 100000000 + ((eight * 10000 + (eight >> 32)) & 0xFFFFFFFFULL)
        at += 8
    while at < end and c"0" <= at[0] <= c"9":
        value = value * 10 + (at[0] - c"0")
        at += 1
    total[0] = value
    return at


cdef inline double tenths(uint64_t digits, int places, const uint64_t* powers_of_five) noexcept:
    """digits / 10**places. The quotient has ten bits to spare, and the lowest says whether anything remained."""
    cdef int up = leading_zeros(digits), down = leading_zeros(powers_of_five[places])
    cdef uint64_t dividend = digits << up, divisor = powers_of_five[places] << down
    cdef uint64_t quotient = divide_shifted(dividend, divisor)
    cdef uint64_t scale_bits = <uint64_t>(1023 - 62 - up + down - places) << 52
    cdef double scale
    memcpy(&scale, &scale_bits, 8)
    return <double><long long>(quotient >> 1 | quotient & 1 | (quotient * divisor != dividend << 63)) * scale


cdef inline const char* read_number(const char* at, const char* end, Number* number, const uint64_t* powers_of_five) noexcept:
    """Where the number ends, or NULL if there is none. `powers_of_five` holds the first 28."""
    cdef bint is_negative = at < end and at[0] == c"-", is_tiny
    cdef const char* first = at + <int>is_negative
    cdef const char* start
    cdef uint64_t digits = 0, exponent = 0
    cdef Py_ssize_t count, places = 0
    at = first + 1 if end - first > 1 and c"0" <= first[0] <= c"9" and first[1] == c"." else NULL
    if at is NULL:
        at = read_digits(first, end, &digits)
    else:
        digits = first[0] - c"0"
    count = at - first
    if not count or (first[0] == c"0" and count > 1):
        return NULL
    number.is_whole = True
    if at < end and at[0] == c".":
        start = at + 1
        at = read_digits(start, end, &digits)
        places, number.is_whole = at - start, False
        if not places:
            return NULL
        count += places
        while count > 19 and (first[0] == c"0" or first[0] == c"."):
            count -= first[0] == c"0"
            first += 1
    number.is_exact = count <= 19
    if at < end and at[0] | 32 == c"e":
        is_tiny = end - at > 1 and at[1] == c"-"
        start = at + 1 + (is_tiny or (end - at > 1 and at[1] == c"+"))
        at = read_digits(start, end, &exponent)
        if at == start:
            return NULL
        number.is_whole = False
        number.is_exact = number.is_exact and at - start <= 3
        places += <Py_ssize_t>(exponent % 1000) * (1 if is_tiny else -1)
    number.is_exact = number.is_exact and 0 <= places <= 27 and not (number.is_whole and digits >> 53)
    if number.is_exact:
        number.value = tenths(digits, places, powers_of_five) if places and digits else <double>digits
        if digits or not number.is_whole:
            number.value *= 1 - 2 * <int>is_negative
    return at
