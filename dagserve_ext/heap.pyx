"""The one priority queue behind pools, batches, timers and the entrance.

Unlike `heapq` it removes any entry at once, so cancelled work leaves nothing behind, and it runs no Python code.
"""

cimport cython
from cpython.object cimport PyObject


cdef extern from "Python.h":
    PyObject **PySequence_Fast_ITEMS(object sequence)


cdef inline bint _precedes(Entry a, Entry b) noexcept:
    if a.depth != b.depth:
        return a.depth > b.depth
    if a.priority != b.priority:
        return a.priority > b.priority
    if a.order != b.order:
        return a.order < b.order
    return a.arrival < b.arrival


cdef class Entry:
    cdef int leave_heap(self) except -1:
        if self.heap is not None:
            self.heap.remove(self)


@cython.final
cdef class Heap:
    def __cinit__(self):
        self.entries = []

    cdef Entry top(self):
        return <Entry>self.entries[0] if self.size else None

    cdef int push(self, Entry entry) except -1:
        self.entries.append(entry)
        self.size += 1
        self.pushes += 1
        entry.heap = self
        entry.arrival = self.pushes
        self._sift(entry, self.size - 1)

    cdef int remove(self, Entry entry) except -1:
        cdef Entry last = <Entry>self.entries.pop()
        self.size -= 1
        if last is not entry:
            self.entries[entry.position] = last
            self._sift(last, entry.position)
        entry.heap = None

    cdef int _sift(self, Entry entry, Py_ssize_t position) except -1:
        """Move `entry` from `position` to as far above or below as it belongs. No reference count changes."""
        cdef PyObject **entries = PySequence_Fast_ITEMS(self.entries)
        cdef Py_ssize_t other
        while position and _precedes(entry, <Entry>entries[(position - 1) >> 1]):
            other = (position - 1) >> 1
            entries[position] = entries[other]
            (<Entry>entries[position]).position = position
            position = other
        while 2 * position + 1 < self.size:
            other = 2 * position + 1
            if other + 1 < self.size and _precedes(<Entry>entries[other + 1], <Entry>entries[other]):
                other += 1
            if not _precedes(<Entry>entries[other], entry):
                break
            entries[position] = entries[other]
            (<Entry>entries[position]).position = position
            position = other
        entries[position] = <PyObject *>entry
        entry.position = position
