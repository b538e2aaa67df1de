"""JSON in which tensors go straight into arrays.

The libraries make an object of every number, which takes three times as long and four times the memory, and most of
them refuse the bare NaN and Infinity that the protocols allow.
"""

import sys

import orjson

from dagserve_ext.yielding import let_others_run

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.math cimport INFINITY, NAN, isinf
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy, strlen

from dagserve_ext.json_numbers cimport Number, read_number
from dagserve_ext.wire_limits cimport MAX_RANK

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* container)

cnp.import_array()

cdef enum:
    MAX_DEPTH = 200
    BYTES_PER_TURN = 32768
    MANY_NUMBERS = 262144  # Enough to be worth giving up the GIL for.

cdef uint64_t[28] _POWERS_OF_FIVE = [5 ** <object>power for power in range(28)]


def read_json(text, tensor_keys=(), Py_ssize_t most_containers=sys.maxsize):
    """Anywhere under one of `tensor_keys`, nested lists of numbers that make an array come as float64 or int64.

    Raises `ValueError`, also for a repeated key and for nesting past 200 levels. Raises `OverflowError` past
    `most_containers` lists and objects, of which an array is one. Other threads run meanwhile.
    """
    cdef Reader reader = Reader.__new__(Reader)
    cdef Py_buffer view
    PyObject_GetBuffer(text, &view, PyBUF_SIMPLE)
    try:
        reader.at = reader.start = reader.turn_start = <const char*>view.buf
        reader.end, reader.tensor_keys = reader.start + view.len, tensor_keys
        reader.containers_left = most_containers
        reader.takes(b"\xef\xbb\xbf")
        value = reader.value(0, False, False)
        reader.peek()
        if reader.at != reader.end:
            raise reader.error("expected nothing more")
        return value
    finally:
        PyMem_Free(reader.numbers)
        PyBuffer_Release(&view)


@cython.final
cdef class Reader:
    cdef const char* start
    cdef const char* at
    cdef const char* end
    cdef const char* turn_start
    cdef object tensor_keys
    cdef Py_ssize_t containers_left
    # The tensor that is being read.
    cdef double* numbers
    cdef Py_ssize_t count, room
    cdef bint is_whole
    cdef int rank
    cdef cnp.npy_intp[MAX_RANK] shape

    cdef object error(self, str problem):
        return ValueError(f"{problem} at byte {self.at - self.start}")

    cdef inline int pace(self) except -1:
        if <size_t>(self.at - self.turn_start) > BYTES_PER_TURN:  # Or it has gone back, to read a tensor as lists.
            self.turn_start = self.at
            let_others_run()

    cdef inline char peek(self) noexcept:
        while self.at < self.end:
            if <unsigned char>self.at[0] > 32 or self.at[0] not in b" \n\r\t":
                return self.at[0]
            self.at += 1
        return 0

    cdef inline bint skips(self, char mark) noexcept:
        cdef bint is_there = self.peek() == mark
        self.at += is_there
        return is_there

    cdef bint takes(self, const char* word) noexcept:
        cdef Py_ssize_t size = strlen(word)
        if self.end - self.at < size or memcmp(self.at, word, size):
            return False
        self.at += size
        return True

    cdef object value(self, int depth, bint holds_tensors, bint is_item):
        cdef char mark = self.peek()
        cdef const char* first = self.at
        cdef Number number
        self.pace()
        if mark == c'"':
            return self.string()
        if mark == c"{" or mark == c"[":
            return self.container(depth + 1, holds_tensors, is_item)
        if self.number(&number):
            if not number.is_whole:
                return number.value
            return <int64_t>number.value if number.is_exact else int(first[:self.at - first])
        if self.takes(b"true") or self.takes(b"false") or self.takes(b"null"):
            return None if mark == c"n" else mark == c"t"
        raise self.error("expected a value")

    cdef object container(self, int depth, bint holds_tensors, bint is_item):
        cdef bint is_mapping = self.at[0] == c"{"
        if depth > MAX_DEPTH:
            raise self.error(f"the nesting passes {MAX_DEPTH} levels")
        if not self.containers_left:
            raise OverflowError("there are too many lists and objects")
        self.containers_left -= 1
        found = self.tensor() if holds_tensors and not is_item and not is_mapping else None
        if found is None:
            found = self.mapping(depth, holds_tensors) if is_mapping else self.sequence(depth, holds_tensors)
            PyObject_GC_UnTrack(<void*>found)  # JSON has no cycles, and looking for them would take most of the time.
        return found

    cdef dict mapping(self, int depth, bint holds_tensors):
        cdef dict found = {}
        self.at += 1
        if self.skips(c"}"):
            return found
        while True:
            if self.peek() != c'"':
                raise self.error("expected a key in double quotes")
            key = self.string()
            if key in found:
                raise self.error(f"the key {key[:50]!r} comes twice")
            if not self.skips(c":"):
                raise self.error("expected ':'")
            found[key] = self.value(depth, holds_tensors or key in self.tensor_keys, False)
            if self.skips(c"}"):
                return found
            if not self.skips(c","):
                raise self.error("expected ',' or '}'")

    cdef list sequence(self, int depth, bint holds_tensors):
        cdef list found = []
        self.at += 1
        if self.skips(c"]"):
            return found
        while True:
            found.append(self.value(depth, holds_tensors, True))
            if self.skips(c"]"):
                return found
            if not self.skips(c","):
                raise self.error("expected ',' or ']'")

    cdef str string(self):
        cdef const char* first = self.at
        cdef const char* at = first + 1
        cdef bint is_plain = True
        while at < self.end and at[0] != c'"':
            is_plain = is_plain and at[0] >= 32 and at[0] != c"\\" and at[0] < 127
            at += 2 if at[0] == c"\\" and at + 1 < self.end else 1
        if at == self.end:
            raise self.error("a string has no end")
        try:
            text = first[1:at - first].decode("ascii") if is_plain else orjson.loads(first[:at + 1 - first])
        except ValueError as cause:
            raise self.error(f"{cause.msg} in the string") from None
        self.at = at + 1
        return text

    cdef inline bint number(self, Number* number) except -1:
        """`value` is set unless it is a whole number that is not exact."""
        cdef const char* after = read_number(self.at, self.end, number, _POWERS_OF_FIVE)
        if after is NULL:
            number.is_whole = False
            number.value = NAN if self.takes(b"NaN") else INFINITY if self.takes(b"Infinity") else 0
            if not number.value and self.takes(b"-Infinity"):
                number.value = -INFINITY
            return number.value != 0
        if not number.is_exact and not number.is_whole:
            number.value = float(self.at[:after - self.at])
            if isinf(number.value):
                raise self.error("a number is too large")
        self.at = after
        return True

    cdef object tensor(self):
        """None, with nothing read, if what comes is not a regular nest of numbers."""
        cdef const char* first = self.at
        cdef cnp.ndarray array
        self.rank, self.count, self.is_whole = 0, 0, True
        while self.rank < MAX_RANK and self.skips(c"["):
            self.shape[self.rank] = -1
            self.rank += 1
        self.at = first
        if not self.axis(0):
            self.at = first
            return None
        array = cnp.PyArray_EMPTY(self.rank, self.shape, cnp.NPY_INT64 if self.is_whole else cnp.NPY_FLOAT64, 0)
        if self.count < MANY_NUMBERS:
            self.copy_numbers(cnp.PyArray_BYTES(array))
        else:
            with nogil:
                self.copy_numbers(cnp.PyArray_BYTES(array))
        return array

    cdef void copy_numbers(self, char* target) noexcept nogil:
        cdef Py_ssize_t index
        if self.is_whole:
            for index in range(self.count):
                (<int64_t*>target)[index] = <int64_t>self.numbers[index]
        else:
            memcpy(target, self.numbers, self.count * sizeof(double))

    cdef bint axis(self, int axis) except -1:
        cdef Number number
        cdef Py_ssize_t length = 0
        if not self.skips(c"["):
            return False
        while True:
            if axis + 1 < self.rank:
                if not self.axis(axis + 1):
                    return False
            else:
                self.pace()
                self.peek()
                if not self.number(&number) or (number.is_whole and not number.is_exact):
                    return False
                if self.count == self.room:
                    self.grow()
                self.numbers[self.count] = number.value
                self.count += 1
                self.is_whole = self.is_whole and number.is_whole
            length += 1
            if not self.skips(c","):
                break
        if self.shape[axis] < 0:
            self.shape[axis] = length
        return self.shape[axis] == length and self.skips(c"]")

    cdef int grow(self) except -1:
        cdef Py_ssize_t room = max(2 * self.room, 1024)
        cdef void* numbers = PyMem_Realloc(self.numbers, room * sizeof(double))
        if numbers is NULL:
            raise MemoryError
        self.numbers, self.room = <double*>numbers, room
